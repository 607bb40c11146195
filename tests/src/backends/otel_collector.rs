//! The real OpenTelemetry Collector, with one pipeline that ends in its file exporter.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    process::{Running, Signal, free_port},
    tools,
};

pub struct OtelCollector {
    process: Running,
    _settings: NamedTempFile,
}

impl OtelCollector {
    /// Reads a recording as docs/recordings.md shows, and writes its spans to `to`.
    pub fn reading(recording: &Path, to: &Path) -> Result<Self> {
        Self::start(json!({
            "receivers": { "file_log": { "include": [recording], "compression": "gzip", "start_at": "beginning" } },
            "connectors": { "otlp_json": {} },
            "exporters": { "file": { "path": to } },
            "service": { "pipelines": {
                "logs": { "receivers": ["file_log"], "exporters": ["otlp_json"] },
                "traces": { "receivers": ["otlp_json"], "exporters": ["file"] },
            } },
        }))
    }

    /// Takes OTLP/HTTP at the address that it returns, and has a file exporter for each of `files`.
    pub fn receiving(files: &[Value]) -> Result<(Self, String)> {
        let address = format!("127.0.0.1:{}", free_port()?);
        let named =
            files.iter().enumerate().map(|(index, file)| (format!("file/{index}"), file.clone()));
        let exporters: serde_json::Map<_, _> = named.collect();
        let collector = Self::start(json!({
            "receivers": { "otlp": { "protocols": { "http": { "endpoint": address } } } },
            "service": { "pipelines": {
                "traces": { "receivers": ["otlp"], "exporters": exporters.keys().collect::<Vec<_>>() },
            } },
            "exporters": exporters,
        }))?;
        Ok((collector, format!("http://{address}")))
    }

    /// Writes the metrics that it gets to a file. Returns its URLs for HTTP and for gRPC.
    pub fn receiving_metrics(to: &Path) -> Result<(Self, [String; 2])> {
        let [http, grpc] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
        let collector = Self::start(json!({
            "receivers": { "otlp": { "protocols": { "http": { "endpoint": http }, "grpc": { "endpoint": grpc } } } },
            "exporters": { "file": { "path": to }, "file/spans": { "path": to.with_extension("spans") } },
            "service": { "pipelines": {
                "metrics": { "receivers": ["otlp"], "exporters": ["file"] },
                "traces": { "receivers": ["otlp"], "exporters": ["file/spans"] },
            } },
        }))?;
        Ok((collector, [http, grpc].map(|address| format!("http://{address}"))))
    }

    /// Runs deploy/collector.yaml before these back ends. Returns its URL for gRPC.
    pub fn of_fleet(traces: &str, metrics: &str) -> Result<(Self, String)> {
        let [http, grpc] = [free_port()?, free_port()?].map(|port| format!("127.0.0.1:{port}"));
        let mut command = Command::new(tools::otel_collector()?);
        command.arg("--config").arg(crate::workspace().join("deploy/collector.yaml"));
        command.envs([("LISTEN_HTTP", &http), ("LISTEN_GRPC", &grpc)]);
        command.envs([("TRACES_ENDPOINT", traces), ("METRICS_ENDPOINT", metrics)]);
        Ok((Self::start_as(command, json!({}))?, format!("http://{grpc}")))
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    fn start(settings: Value) -> Result<Self> {
        Self::start_as(Command::new(tools::otel_collector()?), settings)
    }

    fn start_as(mut command: Command, mut settings: Value) -> Result<Self> {
        settings["service"]["telemetry"] = json!({ "metrics": { "level": "none" } });
        let file = NamedTempFile::new()?;
        fs::write(&file, settings.to_string())?;
        let mut process = Running::start(command.arg("--config").arg(file.path()))?;
        process.wait_until("the Collector was ready", |it| {
            it.stderr().contains("Everything is ready")
        })?;
        Ok(Self { process, _settings: file })
    }

    /// Flushes its files, and returns its log.
    pub fn stop(mut self) -> Result<String> {
        self.process.signal(Signal::TERM)?;
        self.process.wait()?;
        Ok(self.process.stderr())
    }
}
