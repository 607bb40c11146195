//! An object server that does all its I/O through io_uring, one request at a time. It takes a port
//! and a directory. The bucket picks the operations: `plain`, `vectors`, `registered` or `multishot`.

use std::{
    ffi::CString,
    fs,
    net::TcpListener,
    os::fd::{IntoRawFd, RawFd},
};

use anyhow::{Context, Result, bail};
use io_uring::{
    IoUring, opcode,
    squeue::{Entry, Flags},
    types::{Fd, Fixed},
};

const BUFFER: usize = 64 << 10;

struct Ring(IoUring);

impl Ring {
    /// Runs the operations in order, and returns the last one's result.
    ///
    /// # Safety
    /// What they point to must be alive, and is not touched once this has returned.
    unsafe fn run(&mut self, operations: &[Entry]) -> Result<usize> {
        for (index, operation) in operations.iter().enumerate() {
            let link = if index + 1 < operations.len() { Flags::IO_LINK } else { Flags::empty() };
            // SAFETY: as the caller promises.
            unsafe { self.0.submission().push(&operation.clone().flags(link)) }?;
        }
        self.0.submit_and_wait(operations.len())?;
        Ok(self.0.completion().last().context("no completion")?.result().try_into()?)
    }

    fn receive(&mut self, socket: RawFd, way: &str) -> Result<Vec<u8>> {
        let mut bytes = vec![0; BUFFER];
        let (start, length) = (bytes.as_mut_ptr(), BUFFER as u32);
        let vector = libc::iovec { iov_base: start.cast(), iov_len: BUFFER };
        let operation = match way {
            "vectors" => opcode::Readv::new(Fd(socket), &vector, 1).build(),
            "registered" => opcode::Recv::new(Fixed(0), start, length).build(),
            _ => opcode::Recv::new(Fd(socket), start, length).build(),
        };
        // SAFETY: the buffer and its vector outlive the call.
        let length = unsafe { self.run(&[operation]) }?;
        bytes.truncate(length);
        Ok(bytes)
    }

    /// The head and the body go as two operations in one submission.
    fn answer(&mut self, socket: RawFd, way: &str, body: &[u8]) -> Result<()> {
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        let parts = [head.as_bytes(), body];
        let vectors =
            parts.map(|part| libc::iovec { iov_base: part.as_ptr() as _, iov_len: part.len() });
        let send = |part: &[u8]| match way {
            "registered" => opcode::Send::new(Fixed(0), part.as_ptr(), part.len() as u32).build(),
            _ => opcode::Send::new(Fd(socket), part.as_ptr(), part.len() as u32).build(),
        };
        let operations = match way {
            "vectors" => vec![opcode::Writev::new(Fd(socket), vectors.as_ptr(), 2).build()],
            _ => parts.map(send).into(),
        };
        // SAFETY: the parts and their vectors outlive the call.
        unsafe { self.run(&operations) }.map(drop)
    }

    /// Stores `body`, if there is one, and returns what the file holds.
    fn store(&mut self, path: &str, body: &[u8]) -> Result<Vec<u8>> {
        let (name, mut held) = (CString::new(path)?, vec![0; BUFFER]);
        let open = opcode::OpenAt::new(Fd(libc::AT_FDCWD), name.as_ptr())
            .flags(libc::O_RDWR | libc::O_CREAT)
            .mode(0o600);
        // SAFETY: the name, the body and the buffer outlive the calls.
        let length = unsafe {
            let file = Fd(self.run(&[open.build()])? as RawFd);
            let length = match body.len() as u32 {
                0 => {
                    self.run(&[opcode::Read::new(file, held.as_mut_ptr(), BUFFER as u32).build()])?
                }
                length => self.run(&[
                    opcode::Write::new(file, body.as_ptr(), length).build(),
                    opcode::Fsync::new(file).build(),
                ])?,
            };
            self.run(&[opcode::Close::new(file).build()])?;
            length
        };
        held.truncate(length);
        Ok(held)
    }

    fn serve(&mut self, socket: RawFd, dir: &str) -> Result<()> {
        self.0.submitter().register_files_update(0, &[socket])?;
        let mut way = String::new();
        loop {
            let request = String::from_utf8(self.receive(socket, &way)?)?;
            let Some((head, body)) = request.split_once("\r\n\r\n") else { return Ok(()) };
            let path = head.split(' ').nth(1).context("no path")?;
            way = path.split('/').nth(1).context("no bucket")?.into();
            if way == "hang-up" {
                return Ok(());
            }
            if way == "multishot" {
                // SAFETY: it points to nothing. With no buffers provided, it ends at once.
                let _ = unsafe { self.run(&[opcode::RecvMulti::new(Fd(socket), 9).build()]) };
            }
            fs::create_dir_all(format!("{dir}/{way}"))?;
            let held = self.store(&format!("{dir}{path}"), body.as_bytes())?;
            self.answer(socket, &way, &held)?;
        }
    }
}

fn main() -> Result<()> {
    let [_, port, dir] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("usage: uring_server PORT DIR")
    };
    let (listener, mut ring) =
        (TcpListener::bind(format!("127.0.0.1:{port}"))?, Ring(IoUring::new(8)?));
    ring.0.submitter().register_files_sparse(1)?;
    println!("ready");
    for stream in listener.incoming() {
        let socket = stream?.into_raw_fd();
        ring.serve(socket, dir)?;
        ring.0.submitter().register_files_update(0, &[-1])?;
        // SAFETY: it points to nothing, and the descriptor has no other owner.
        unsafe { ring.run(&[opcode::Close::new(Fd(socket)).build()]) }?;
    }
    Ok(())
}
