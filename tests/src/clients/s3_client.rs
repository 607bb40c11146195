//! boto3, for any S3 server.

use std::{process::Command, thread, time::Duration};

use anyhow::{Context, Result};

use crate::{
    process::{output, wait_for},
    servers::minio::{BUCKET, Logged, PASSWORD, USER},
    tools, workspace,
};

#[derive(Clone)]
pub struct S3Client {
    pub endpoint: String,
    pub access_key: String,
    pub secret: String,
}

/// Runs a script of `tests/clients` with `python`. It prints a line of JSON for each request.
pub fn run_script(mut python: Command, script: &str, arguments: &str) -> Result<Vec<Logged>> {
    python.arg(workspace().join("tests/clients").join(script)).args(arguments.split_whitespace());
    output(&mut python)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

impl S3Client {
    pub fn new(endpoint: &str) -> Self {
        Self { endpoint: endpoint.into(), access_key: USER.into(), secret: PASSWORD.into() }
    }

    pub fn environment(&self) -> [(&str, &str); 6] {
        [
            ("S3_ENDPOINT_URL", &self.endpoint),
            ("AWS_ACCESS_KEY_ID", &self.access_key),
            ("AWS_SECRET_ACCESS_KEY", &self.secret),
            ("AWS_REGION", "us-east-1"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("PYTHONDONTWRITEBYTECODE", "1"),
        ]
    }

    pub fn boto3(&self, script: &str, arguments: &str) -> Result<Vec<Logged>> {
        let mut python = Command::new(tools::python()?);
        python.envs(self.environment());
        run_script(python, script, arguments)
    }

    /// Writes and reads five keys a second, from 6 s before `fault` until 3 s after it.
    pub fn with_steady_load(&self, fault: impl FnOnce() -> Result<()>) -> Result<()> {
        let dir = tempfile::tempdir()?;
        let flag = dir.path().join("running");
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                self.boto3("key_load.py", &format!("steady {BUCKET} {}", flag.display()))
            });
            wait_for("the load", || Ok((flag.exists() || load.is_finished()).then_some(())))?;
            thread::sleep(Duration::from_secs(6));
            let outcome = fault().inspect(|()| thread::sleep(Duration::from_secs(3)));
            drop(dir);
            load.join().expect("the load has panicked").and(outcome)
        })
    }

    /// Tries until the server has made the bucket, and stored a key in it.
    pub fn await_bucket(&self, bucket: &str) -> Result<()> {
        let mut refusal = String::new();
        let attempt = || self.boto3("marked_load.py", &format!("prepare {bucket}"));
        wait_for("the first key", || {
            Ok(attempt().inspect_err(|error| refusal = error.to_string()).ok())
        })
        .map(drop)
        .context(refusal)
    }
}
