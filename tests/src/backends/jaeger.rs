//! A real Jaeger on loopback, read through its query API.

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    process::{Running, free_port, wait_for},
    spans::{Span, Spans},
    tools,
};

pub struct Jaeger {
    pub query_url: String,
    pub http_url: String,
    pub grpc_url: String,
    storage_address: String,
    processes: Vec<Running>,
    _dir: TempDir,
}

impl Jaeger {
    /// With a directory that holds `server.pem`, `server.key` and `ca.pem`, OTLP needs mutual TLS.
    pub fn start(tls: Option<&Path>) -> Result<Self> {
        Self::start_at("127.0.0.1", tls)
    }

    /// Takes OTLP over HTTP at this address of the calling thread's network.
    pub fn start_at(host: &str, tls: Option<&Path>) -> Result<Self> {
        let storage_address = address()?;
        let (query, http, grpc) = (address()?, format!("{host}:{}", free_port()?), address()?);
        let receiver = |endpoint: &str| match tls {
            None => json!({ "endpoint": endpoint }),
            Some(dir) => json!({ "endpoint": endpoint, "tls": {
                "cert_file": dir.join("server.pem"),
                "key_file": dir.join("server.key"),
                "client_ca_file": dir.join("ca.pem"),
            }}),
        };
        let settings = json!({
            "service": {
                "extensions": ["jaeger_storage", "jaeger_query", "remote_storage"],
                "pipelines": { "traces": { "receivers": ["otlp"], "exporters": ["jaeger_storage_exporter"] } },
                "telemetry": { "metrics": { "level": "none" } },
            },
            "extensions": {
                "jaeger_storage": { "backends": { "memory": { "memory": { "max_traces": 100_000 } } } },
                "remote_storage": { "storage": "memory", "endpoint": storage_address },
                "jaeger_query": {
                    "storage": { "traces": "memory" },
                    "http": { "endpoint": query },
                    "grpc": { "endpoint": address()? },
                },
            },
            "receivers": { "otlp": { "protocols": { "http": receiver(&http), "grpc": receiver(&grpc) } } },
            "exporters": { "jaeger_storage_exporter": { "trace_storage": "memory" } },
        });
        let dir = tempfile::tempdir()?;
        let file = dir.path().join("jaeger.yaml");
        fs::write(&file, settings.to_string())?;
        let mut command = Command::new(tools::jaeger()?);
        // Jaeger would otherwise trace its own queries, to a port that is not ours.
        let mut process = Running::start(
            command.arg("--config").arg(file).env("OTEL_TRACES_SAMPLER", "always_off"),
        )?;
        process.wait_until("Jaeger was ready", |jaeger| {
            jaeger.stderr().contains("Everything is ready")
        })?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        Ok(Self {
            query_url: format!("http://{query}"),
            http_url: format!("{scheme}://{http}"),
            grpc_url: format!("{scheme}://{grpc}"),
            storage_address,
            processes: vec![process],
            _dir: dir,
        })
    }

    /// The address of a web interface for its traces, if there can be one. A Jaeger built from
    /// source has only a placeholder page, so an older release's interface is put on its storage.
    pub fn interface(&mut self) -> Result<Option<String>> {
        if !ureq::get(&self.query_url)
            .call()?
            .body_mut()
            .read_to_string()?
            .contains("not the Jaeger UI")
        {
            return Ok(Some(self.query_url.clone()));
        }
        let Some(program) = tools::jaeger_interface()? else { return Ok(None) };
        let web = address()?;
        let mut command = Command::new(program);
        command.envs([("SPAN_STORAGE_TYPE", "grpc-plugin"), ("JAEGER_DISABLED", "true")]);
        command.args([
            "--grpc-storage.server",
            &self.storage_address,
            "--query.http-server.host-port",
            &web,
        ]);
        command.args([
            "--query.grpc-server.host-port",
            &address()?,
            "--admin.http.host-port",
            &address()?,
        ]);
        let url = format!("http://{web}");
        let process = self.processes.push_mut(Running::start(&mut command)?);
        process.wait_until("Jaeger's interface was ready", |_| ureq::get(&url).call().is_ok())?;
        Ok(Some(url))
    }

    /// Every span of the traces in which a service took part.
    pub fn spans(&self, service: &str) -> Result<Spans> {
        self.traces_with(service, "")
    }

    /// The same, where it had a span of this name.
    pub fn traces_with(&self, service: &str, name: &str) -> Result<Spans> {
        let query = format!("service={service}&operation={name}&limit=100000");
        let mut response = ureq::get(format!("{}/api/traces?{query}", self.query_url)).call()?;
        let found: Value =
            serde_json::from_reader(std::io::BufReader::new(response.body_mut().as_reader()))?;
        let spans = list(&found["data"]).flat_map(|trace| {
            list(&trace["spans"]).map(|span| read_span(span, &trace["processes"]))
        });
        Ok(Spans::new(spans.collect()))
    }

    pub fn await_request(&self, name: &str, key: &str) -> Result<Spans> {
        wait_for(&format!("{name} of {key} in Jaeger"), || {
            Ok(Some(self.spans("minio")?).filter(|spans| spans.request(name, key).is_some()))
        })
    }
}

fn address() -> Result<String> {
    Ok(format!("127.0.0.1:{}", free_port()?))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn read_span(span: &Value, processes: &Value) -> Span {
    let tags = list(&processes[text(&span["processID"])]["tags"]).chain(list(&span["tags"]));
    let [start, duration] =
        ["startTime", "duration"].map(|name| span[name].as_u64().unwrap_or(0) * 1000);
    let mut read = Span {
        trace: text(&span["traceID"]),
        id: text(&span["spanID"]),
        parent: list(&span["references"])
            .filter(|reference| reference["refType"] == "CHILD_OF")
            .map(|reference| text(&reference["spanID"]))
            .next()
            .unwrap_or_default(),
        name: text(&span["operationName"]),
        start,
        end: start + duration,
        attributes: std::sync::Arc::new(
            tags.map(|tag| (text(&tag["key"]), text(&tag["value"]))).collect(),
        ),
        ..Span::default()
    };
    (read.served, read.failed) = (read.get("span.kind") == "server", read.get("error") == "true");
    std::sync::Arc::make_mut(&mut read.attributes)
        .insert("service.name".into(), text(&processes[text(&span["processID"])]["serviceName"]));
    read.outgoing = read.get("span.kind") == "client";
    read
}
