//! A certificate for loopback, and a proxy that lets any client speak HTTP/2.

use std::{
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use anyhow::{Result, ensure};

use crate::process::{Running, free_port, output};

/// Makes `public.crt` and `private.key` in `dir`.
pub fn certify(dir: &Path) -> Result<()> {
    certify_as(dir, "IP:127.0.0.1")
}

/// `names` are as OpenSSL lists them.
pub fn certify_as(dir: &Path, names: &str) -> Result<()> {
    std::fs::create_dir_all(dir)?;
    let arguments = format!(
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName={names} -keyout private.key -out public.crt"
    );
    output(Command::new("openssl").args(arguments.split(' ')).current_dir(dir)).map(drop)
}

/// nghttpx. It takes plain HTTP/1.1, and sends all requests on as streams over TLS.
pub struct Http2Proxy {
    pub url: String,
    server: String,
    _process: Running,
}

impl Http2Proxy {
    pub fn start(server: &str) -> Result<Self> {
        let port = free_port()?;
        let mut command = Command::new("nghttpx");
        command.args(["--conf=/dev/null", "--single-process", "--insecure", "--no-ocsp"]);
        command.arg(format!("--frontend=127.0.0.1,{port};no-tls"));
        command.arg(format!("--backend={};;proto=h2;tls", server.replace(':', ",")));
        let mut process = Running::start(&mut command)?;
        process
            .wait_until("nghttpx was ready", |_| TcpStream::connect(("127.0.0.1", port)).is_ok())?;
        Ok(Self {
            url: format!("http://127.0.0.1:{port}"),
            server: server.into(),
            _process: process,
        })
    }

    /// The local port of the one open connection to the server, as the kernel lists it.
    pub fn port_to_server(&self) -> Result<String> {
        let server = format!(":{:04X}", self.server.parse::<SocketAddr>()?.port());
        let table = std::fs::read_to_string("/proc/thread-self/net/tcp")?;
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let open: Vec<_> = rows.filter(|row| row[2].ends_with(&server) && row[3] == "01").collect();
        ensure!(open.len() == 1, "there are {} connections", open.len());
        Ok(u16::from_str_radix(&open[0][1][9..], 16)?.to_string())
    }
}
