//! A thread-per-connection server that uses the system calls and answers that MinIO never does.
//! It takes a port and a file, which it opens at once and keeps open. The key picks the answer.

use std::{
    fs::File,
    io::{self, IoSlice, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
};

use rustix::{
    net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, recvmsg, sendmsg},
    pipe::{SpliceFlags, pipe, splice},
};

const BODY: usize = 60_000;

fn main() -> anyhow::Result<()> {
    let [_, port, path] = &std::env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: odd_server PORT FILE")
    };
    let mut file = File::options().read(true).write(true).create_new(true).open(path)?;
    file.write_all(&[b'x'; BODY])?;
    let (file, listener) = (Arc::new(file), TcpListener::bind(format!("127.0.0.1:{port}"))?);
    println!("ready");
    for stream in listener.incoming() {
        let (stream, file) = (stream?, file.clone());
        std::thread::spawn(move || serve(stream, &file));
    }
    Ok(())
}

fn head(length: usize) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n").into()
}

/// Peeks, and then takes as much as there is in one call with two buffers.
fn read_head(stream: &TcpStream) -> io::Result<String> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && stream.peek(&mut [0; 64])? > 0 {
        let mut bytes = vec![0; 128 * 1024];
        let (first, second) = bytes.split_at_mut(10);
        let mut buffers = [first, second].map(io::IoSliceMut::new);
        let length =
            recvmsg(stream, &mut buffers, &mut RecvAncillaryBuffer::default(), RecvFlags::empty())?
                .bytes;
        head.extend(&bytes[..length]);
    }
    Ok(String::from_utf8_lossy(&head).into())
}

fn serve(mut stream: TcpStream, file: &File) -> io::Result<()> {
    loop {
        let request = read_head(&stream)?;
        match request.split([' ', '/', '?']).nth(3) {
            None => return Ok(()),
            Some("writev") => {
                let head = head(1023 * 7);
                let buffers: Vec<_> = [&head[..]]
                    .into_iter()
                    .chain([&b"HTTP/1."[..]; 1023])
                    .map(IoSlice::new)
                    .collect();
                assert_eq!(stream.write_vectored(&buffers)?, head.len() + 1023 * 7);
            }
            Some("sendfile") => {
                stream.write_all(&head(BODY))?;
                let mut offset = 0;
                while offset < BODY as u64 {
                    rustix::fs::sendfile(&stream, file, Some(&mut offset), BODY)?;
                }
            }
            Some("splice") => {
                stream.write_all(&head(BODY))?;
                let (from_pipe, into_pipe) = pipe()?;
                let mut left =
                    splice(file, Some(&mut 0), into_pipe, None, BODY, SpliceFlags::empty())?;
                while left > 0 {
                    left -= splice(&from_pipe, None, &stream, None, left, SpliceFlags::empty())?;
                }
            }
            Some("late-error") => {
                let (error, control) = (
                    b"  <Error><Code>SlowDown</Code></Error>",
                    &mut SendAncillaryBuffer::default(),
                );
                sendmsg(
                    &stream,
                    &[IoSlice::new(&head(error.len())), IoSlice::new(error)],
                    control,
                    SendFlags::empty(),
                )?;
            }
            Some(_) => {
                file.sync_all()?;
                stream.write_all(&head(0))?;
            }
        }
    }
}
