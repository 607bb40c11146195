//! wrk, reading or writing objects of one size.

use std::{fmt, fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::{
    minio::{BUCKET, Minio},
    process::output,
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

impl Workload {
    pub fn is_large(self) -> bool {
        self.bytes >= LARGE
    }

    fn keys(self) -> usize {
        if self.is_large() { KEYS / 8 } else { KEYS }
    }

    pub fn prepare(self, minio: &Minio) -> Result<()> {
        minio.local_file("object", self.bytes)?;
        let url = format!("{}/{BUCKET}/[1-{}]", minio.url(), self.keys());
        output(&mut minio.curl("--fail --upload-file object", &url))?;
        let body = if self.method == "PUT" {
            format!("string.rep('x', {})", self.bytes)
        } else {
            "nil".into()
        };
        let script = format!(
            "local all, sent = {{}}, 0
            function init() for key = 1, {} do all[key] = wrk.format('{}', '/{BUCKET}/' .. key, nil, {body}) end end
            function request() sent = sent + 1 return all[sent % #all + 1] end
            function done(sum, latency)
              local errors = sum.errors.status + sum.errors.read + sum.errors.write + sum.errors.connect
              print('outcome', sum.requests, sum.duration, latency:percentile(99), errors)
            end",
            self.keys(),
            self.method
        );
        fs::write(minio.folder.path().join("load.lua"), script)?;
        self.run(minio, Duration::from_secs(2)).map(drop)
    }

    pub fn run(self, minio: &Minio, length: Duration) -> Result<Outcome> {
        let connections = if self.is_large() { 2 } else { 16 };
        let flags = format!(
            "-t1 -c{connections} -d{} --timeout 30 -s load.lua {}",
            length.as_secs(),
            minio.url()
        );
        let said = output(Command::new("wrk").args(flags.split(' ')).current_dir(&minio.folder))?;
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
