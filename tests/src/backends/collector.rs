//! An OTLP/HTTP sink that keeps what it gets, and can be told to answer badly.

use std::{
    collections::VecDeque,
    io::Read,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
    },
    common::v1::{AnyValue, KeyValue, any_value::Value},
    trace::v1::{span::SpanKind, status::StatusCode},
};
use prost::Message;
use tiny_http::{Header, Request, Response, Server};

use crate::{
    agent::Agent,
    process::wait_for,
    spans::{Span, Spans},
};

#[derive(Clone, Copy)]
pub enum Answer {
    Accept,
    Late(Duration),
    Refuse { status: u16, retry_after: Option<u32> },
    Reject { spans: i64 },
}

pub struct Post {
    pub at: Instant,
    pub path: String,
    /// As `name: value` lines in lower case.
    pub headers: String,
    /// Decompressed.
    pub body: Vec<u8>,
    pub sent_bytes: usize,
    pub accepted: bool,
    /// Of the spans of an accepted request.
    pub rejected: usize,
    /// Its spans, once they have been asked for.
    decoded: OnceLock<Vec<Span>>,
}

#[derive(Default)]
pub struct Log {
    /// The next answers; after them, everything is accepted.
    pub script: VecDeque<Answer>,
    pub posts: Vec<Post>,
}

pub struct Collector {
    pub url: String,
    server: Arc<Server>,
    log: Arc<Mutex<Log>>,
}

impl Collector {
    pub fn start() -> Result<Self> {
        Self::start_on(0)
    }

    pub fn start_on(port: u16) -> Result<Self> {
        Self::start_at("127.0.0.1", port)
    }

    pub fn start_at(host: &str, port: u16) -> Result<Self> {
        let server = Arc::new(Server::http((host, port)).map_err(|error| anyhow!(error))?);
        let collector =
            Self { url: format!("http://{}", server.server_addr()), server, log: Arc::default() };
        let (server, log) = (collector.server.clone(), collector.log.clone());
        std::thread::spawn(move || {
            server.incoming_requests().for_each(|request| _ = serve(request, &log))
        });
        Ok(collector)
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn spans(&self) -> Spans {
        Spans::new(
            self.log()
                .posts
                .iter()
                .filter(|post| post.accepted)
                .flat_map(|post| post.decoded.get_or_init(|| decode(&post.body)))
                .cloned()
                .collect(),
        )
    }

    /// How many spans it has accepted, without decoding them.
    pub fn count(&self) -> usize {
        #[derive(Message)]
        struct Fields {
            #[prost(bytes = "vec", repeated, tag = "1")]
            first: Vec<Vec<u8>>,
            #[prost(bytes = "vec", repeated, tag = "2")]
            second: Vec<Vec<u8>>,
        }
        let fields = |bytes: Vec<u8>| Fields::decode(&*bytes).expect("an OTLP request");
        let spans = |post: &Post| {
            let scopes =
                fields(post.body.clone()).first.into_iter().flat_map(|it| fields(it).second);
            scopes.map(|scope| fields(scope).second.len()).sum::<usize>() - post.rejected
        };
        self.log().posts.iter().filter(|post| post.accepted).map(spans).sum()
    }

    /// Waits for the S3 span of this name for this key.
    pub fn await_request(&self, name: &str, key: &str) -> Result<Spans> {
        wait_for(&format!("{name} of {key}"), || {
            Ok(Some(self.spans()).filter(|spans| spans.request(name, key).is_some()))
        })
    }

    /// The spans of this request and of all before it. A trace that waits for a block request
    /// arrives after later ones, so the agent is stopped, which flushes it.
    pub fn through(&self, name: &str, key: &str, agent: &mut Agent) -> Result<Spans> {
        self.await_request(name, key)?;
        agent.stop()?;
        Ok(self.spans())
    }

    /// Whether any byte that it was sent spells `text`.
    pub fn has_seen(&self, text: &str) -> bool {
        self.log().posts.iter().any(|post| String::from_utf8_lossy(&post.body).contains(text))
    }
}

/// Accepts everything and keeps nothing, so that a benchmark pays little for it.
pub struct Sink {
    pub url: String,
}

impl Sink {
    pub fn start_at(host: &str) -> Result<Self> {
        let server = Server::http((host, 0)).map_err(|error| anyhow!(error))?;
        let url = format!("http://{}", server.server_addr());
        std::thread::spawn(move || {
            for mut request in server.incoming_requests() {
                let _ = std::io::copy(request.as_reader(), &mut std::io::sink());
                let _ = request.respond(Response::from_data([]));
            }
        });
        Ok(Self { url })
    }
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.server.unblock();
    }
}

fn serve(mut request: Request, log: &Mutex<Log>) -> std::io::Result<()> {
    let mut body = Vec::new();
    flate2::read::GzDecoder::new(request.as_reader()).read_to_end(&mut body)?;
    let headers =
        request.headers().iter().map(|header| format!("{header}\n").to_lowercase()).collect();
    let mut log = log.lock().unwrap_or_else(PoisonError::into_inner);
    let answer = log.script.pop_front().unwrap_or(Answer::Accept);
    let accepted = !matches!(answer, Answer::Refuse { .. });
    log.posts.push(Post {
        at: Instant::now(),
        path: request.url().into(),
        headers,
        body,
        sent_bytes: request.body_length().unwrap_or(0),
        accepted,
        decoded: OnceLock::new(),
        rejected: if let Answer::Reject { spans } = answer { spans as usize } else { 0 },
    });
    drop(log);
    request.respond(match answer {
        Answer::Late(delay) => {
            std::thread::sleep(delay);
            Response::from_data([])
        }
        Answer::Accept => Response::from_data([]),
        Answer::Reject { spans } => {
            let partial_success = Some(ExportTracePartialSuccess {
                rejected_spans: spans,
                error_message: "too old".into(),
            });
            Response::from_data(ExportTraceServiceResponse { partial_success }.encode_to_vec())
        }
        Answer::Refuse { status, retry_after } => {
            let advice = retry_after
                .and_then(|seconds| Header::from_bytes("Retry-After", seconds.to_string()).ok());
            advice
                .into_iter()
                .fold(Response::from_data([]).with_status_code(status), Response::with_header)
        }
    })
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn text(value: &AnyValue) -> String {
    match &value.value {
        Some(Value::StringValue(text)) => text.clone(),
        Some(Value::IntValue(number)) => number.to_string(),
        Some(Value::ArrayValue(list)) => list.values.iter().map(text).collect::<Vec<_>>().join(","),
        other => format!("{other:?}"),
    }
}

pub fn decode(body: &[u8]) -> Vec<Span> {
    spans_of(ExportTraceServiceRequest::decode(body).expect("an OTLP request"))
}

pub fn spans_of(request: ExportTraceServiceRequest) -> Vec<Span> {
    let pair =
        |pair: &KeyValue| (pair.key.clone(), pair.value.as_ref().map(text).unwrap_or_default());
    let mut spans = Vec::new();
    for group in request.resource_spans {
        let resource = group.resource.unwrap_or_default().attributes;
        spans.extend(group.scope_spans.iter().flat_map(|scope| &scope.spans).map(|span| Span {
            trace: hex(&span.trace_id),
            id: hex(&span.span_id),
            parent: hex(&span.parent_span_id),
            name: span.name.clone(),
            links: span.links.iter().map(|it| [hex(&it.trace_id), hex(&it.span_id)]).collect(),
            state: span.trace_state.clone(),
            outgoing: span.kind() == SpanKind::Client,
            served: span.kind() == SpanKind::Server,
            failed: span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error),
            start: span.start_time_unix_nano,
            end: span.end_time_unix_nano,
            attributes: Arc::new(resource.iter().chain(&span.attributes).map(pair).collect()),
        }));
    }
    spans
}
