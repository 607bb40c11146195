//! A client that sends exactly the bytes that it is given, and reports what came back.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    time::Duration,
};

use anyhow::{Context, Result};

pub struct RawClient(pub BufReader<TcpStream>);

pub struct Reply {
    pub status: u16,
    pub head: String,
    pub length: u64,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        let pairs = self.head.lines().filter_map(|line| line.split_once(": "));
        pairs.filter(|(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value).next()
    }
}

/// `line` is a method and a path; each of `headers` ends with its line break.
pub fn head(line: &str, headers: &str) -> String {
    format!("{line} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n")
}

impl RawClient {
    pub fn connect(address: &str) -> Result<Self> {
        Self::on(TcpStream::connect(address)?)
    }

    pub fn on(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn send(&mut self, text: &str) -> Result<&mut Self> {
        self.0.get_mut().write_all(text.as_bytes())?;
        Ok(self)
    }

    pub fn read_head(&mut self) -> Result<Reply> {
        let mut head = String::new();
        while self.0.read_line(&mut head)? > 2 {}
        let status = head.split(' ').nth(1).context("the connection closed")?.parse()?;
        let mut reply = Reply { status, head, length: 0 };
        reply.length = reply.header("content-length").map_or(Ok(0), str::parse)?;
        Ok(reply)
    }

    pub fn skip(&mut self, bytes: u64) -> Result<()> {
        std::io::copy(&mut (&mut self.0).take(bytes), &mut std::io::sink())?;
        Ok(())
    }

    pub fn read(&mut self) -> Result<Reply> {
        let reply = self.read_head()?;
        self.skip(reply.length)?;
        Ok(reply)
    }

    pub fn ask(&mut self, line: &str, headers: &str) -> Result<Reply> {
        self.send(&head(line, headers))?.read()
    }

    pub fn put(&mut self, path: &str, body: &str) -> Result<Reply> {
        self.send(&head(&format!("PUT {path}"), &format!("Content-Length: {}\r\n", body.len())))?
            .send(body)?
            .read()
    }
}
