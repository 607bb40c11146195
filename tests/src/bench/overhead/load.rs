//! wrk, reading or writing objects of one size.

use std::{fmt, fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::{
    clients::s3_client::S3Client, process::output, servers::minio::BUCKET, tools, workspace,
};

/// So that requests seldom queue on one key.
const KEYS: usize = 64;
const LARGE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Workload {
    pub method: &'static str,
    pub bytes: usize,
    pub tls: bool,
}

pub struct Outcome {
    pub requests: u64,
    pub seconds: f64,
    pub p99: f64,
}

pub struct Load {
    script: NamedTempFile,
    url: String,
    pub connections: usize,
}

impl Workload {
    pub const SMALL_GET: Self = Self { method: "GET", bytes: 4 << 10, tls: false };
    pub const SMALL_PUT: Self = Self { method: "PUT", ..Self::SMALL_GET };

    pub fn is_large(self) -> bool {
        self.bytes >= LARGE
    }

    /// They are named by their numbers, from 1.
    pub fn keys(self) -> usize {
        if self.is_large() { KEYS / 8 } else { KEYS }
    }

    /// For a server that checks signatures. Each lasts for 15 minutes.
    pub fn signed_for(self, s3: &S3Client) -> Result<Load> {
        let mut python = Command::new(tools::python()?);
        python.envs(s3.environment()).arg(workspace().join("tests/clients/sign.py"));
        let tables = output(python.args([self.method, BUCKET, &self.keys().to_string()]))?;
        self.with_headers(s3.endpoint.clone(), &format!("({{{tables}}})[key]"))
    }

    /// For a server that takes anonymous requests.
    pub fn against(self, url: String) -> Result<Load> {
        self.with_headers(url, "{}")
    }

    /// `headers` is a Lua expression, which can use `key`.
    fn with_headers(self, url: String, headers: &str) -> Result<Load> {
        let (keys, method, script) = (self.keys(), self.method, NamedTempFile::new()?);
        let body =
            if method == "PUT" { format!("string.rep('x', {})", self.bytes) } else { "nil".into() };
        let text = format!(
            "local all, sent = {{}}, 0
            function init()
              for key = 1, {keys} do all[key] = wrk.format('{method}', '/{BUCKET}/' .. key, {headers}, {body}) end
            end
            function request() sent = sent + 1 return all[sent % #all + 1] end
            function done(sum, latency)
              local errors = sum.errors.status + sum.errors.read + sum.errors.write + sum.errors.connect
              print('outcome', sum.requests, sum.duration, latency:percentile(99), errors)
            end"
        );
        fs::write(&script, text)?;
        Ok(Load { script, url, connections: if self.is_large() { 2 } else { 16 } })
    }
}

impl Load {
    pub fn run(&self, length: Duration) -> Result<Outcome> {
        let (connections, seconds, url) = (self.connections, length.as_secs(), &self.url);
        let flags = format!("-t1 -c{connections} -d{seconds} --timeout 30 {url} -s");
        let said = output(Command::new("wrk").args(flags.split(' ')).arg(self.script.path()))?;
        let line = said
            .lines()
            .find_map(|line| line.strip_prefix("outcome"))
            .context("wrk gave no outcome")?;
        let numbers = line.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        ensure!(numbers[0] > 0.0 && numbers[3] == 0.0, "requests failed:\n{said}");
        Ok(Outcome { requests: numbers[0] as u64, seconds: numbers[1] / 1e6, p99: numbers[2] })
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = if self.is_large() {
            format!("{}m", self.bytes >> 20)
        } else {
            format!("{}k", self.bytes >> 10)
        };
        write!(out, "{}-{size}{}", self.method.to_lowercase(), if self.tls { "-tls" } else { "" })
    }
}
