//! Both ends of a capture over the control socket. Each chunk follows its length.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use super::{
    ControlError, Request,
    socket::{connect, send},
};
use crate::tap::{CaptureRequest, Chunk, RemoteCapture};

const MAX_CHUNK_SIZE: usize = 64 << 20;

pub(super) fn serve(
    mut stream: UnixStream,
    opening: CaptureRequest,
    open: impl Fn(RemoteCapture),
) -> io::Result<()> {
    stream.set_read_timeout(None).and(stream.set_write_timeout(None))?;
    let ((chunks, mut sent), is_over) =
        (tokio::sync::mpsc::channel(2), Arc::<AtomicBool>::default());
    let tap = RemoteCapture {
        opening,
        from: "a command on this node".into(),
        is_over: is_over.clone(),
        chunks,
    };
    let mut command = stream.try_clone()?;
    if let Some((tap, place)) = tap.admit() {
        open(tap);
        thread::spawn(move || {
            let _ended_or_broke = command.read(&mut [0]);
            is_over.store(true, Relaxed);
            drop(place);
        });
    }
    thread::spawn(move || -> io::Result<()> {
        while let Some(chunk) = sent.blocking_recv() {
            let chunk = chunk.map_err(|refusal| refusal.message().to_owned());
            let bytes = postcard::to_stdvec(&chunk).map_err(io::Error::other)?;
            stream.write_all(&[&(bytes.len() as u32).to_le_bytes()[..], &bytes].concat())?;
        }
        stream.shutdown(Shutdown::Both)
    });
    Ok(())
}

/// The command's end.
pub struct LocalCapture(UnixStream);

impl LocalCapture {
    pub fn open(path: &Path, opening: CaptureRequest) -> Result<Self, ControlError> {
        let stream = connect(path)?;
        send(&stream, &Request::Capture(opening)).map_err(ControlError::Silent)?;
        Ok(Self(stream))
    }

    /// The chunks go on for a moment after this.
    pub fn end(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }

    /// Waits for the next chunk. It gives nothing once the agent has sent the last.
    pub fn next(&self) -> Result<Option<Chunk>, String> {
        const OTHER_VERSION: &str =
            "it runs another version of borehole; restart it after an upgrade";
        let (mut stream, mut length) = (&self.0, [0; 4]);
        if stream.read_exact(&mut length).is_err() {
            return Ok(None);
        }
        let length = Some(u32::from_le_bytes(length) as usize).filter(|it| *it <= MAX_CHUNK_SIZE);
        let mut bytes = vec![0; length.ok_or(OTHER_VERSION)?];
        stream.read_exact(&mut bytes).map_err(|_| "it has stopped")?;
        postcard::from_bytes::<Result<Chunk, String>>(&bytes).map_err(|_| OTHER_VERSION)?.map(Some)
    }
}
