//! Finished traces: what `assemble` makes, and `sample` and `export` take.

use std::{borrow::Cow, sync::Arc, time::Duration};

pub use opentelemetry::trace::{SpanId, TraceId};

use crate::{
    capture::{KernelTime, event::Draw},
    profile::Profile,
    protocol::caller::Caller,
    trace_type::TraceType,
};

/// The reason in [`key::INCOMPLETE`] for work that the kernel did not report in detail.
pub const SUMMARY: &str = "summary";

/// Attribute names. They are a promise to users: docs/spans.md lists them.
pub mod key {
    pub const BUCKET: &str = "aws.s3.bucket";
    pub const KEY: &str = "aws.s3.key";
    pub const PREFIX: &str = "aws.s3.prefix";
    pub const COPY_SOURCE: &str = "aws.s3.copy_source";
    pub const UPLOAD_ID: &str = "aws.s3.upload_id";
    pub const PART_NUMBER: &str = "aws.s3.part_number";
    pub const REQUEST_ID: &str = "aws.request_id";
    pub const METHOD: &str = "http.request.method";
    pub const RANGE: &str = "http.request.header.range";
    pub const STATUS: &str = "http.response.status_code";
    pub const REQUEST_SIZE: &str = "http.request.body.size";
    pub const RESPONSE_SIZE: &str = "http.response.body.size";
    pub const ROUTE: &str = "http.route";
    pub const URL_SCHEME: &str = "url.scheme";
    pub const USER_AGENT: &str = "user_agent.original";
    pub const CLIENT_ADDRESS: &str = "client.address";
    pub const CLIENT_PORT: &str = "client.port";
    pub const SERVER_PORT: &str = "server.port";
    pub const USER: &str = "user.id";
    pub const ERROR: &str = "error.type";
    pub const FILE_PATH: &str = "file.path";
    pub const DEVICE: &str = "system.device";
    pub const TYPE: &str = "borehole.type";
    pub const LINK: &str = "borehole.link";
    pub const TIMING: &str = "borehole.timing";
    pub const INCOMPLETE: &str = "borehole.incomplete";
    pub const FIRST_BYTE: &str = "borehole.time_to_first_byte_ns";
    pub const CLIENT_WAIT: &str = "borehole.client_wait_ns";
    pub const DESTINATION: &str = "borehole.destination_path";
    pub const DRIVE: &str = "borehole.drive";
    pub const BYTES: &str = "borehole.bytes";
    pub const COUNT: &str = "borehole.count";
    pub const BUSY: &str = "borehole.busy_ns";
    pub const SLOWEST: &str = "borehole.slowest_ns";

    /// The conventions make every header a list.
    pub fn is_list(name: &str) -> bool {
        name == RANGE
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(Cow<'static, str>),
    Number(u64),
}

impl From<&'static str> for Value {
    fn from(text: &'static str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes(pub Vec<(&'static str, Value)>);

impl Attributes {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push((key, value.into()));
    }

    pub fn set_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| (key, value.into())));
    }

    /// Changes an attribute that is text, or removes it.
    pub fn rewrite(&mut self, key: &str, change: impl Fn(&str) -> Option<String>) {
        self.0.retain_mut(|(name, value)| match value {
            Value::Text(text) if *name == key => {
                change(text).map(|new| *text = new.into()).is_some()
            }
            _ => true,
        });
    }

    /// These and the `added` ones, of which a later replaces an earlier of the same name.
    pub fn overridden_by<'a>(&self, added: &'a [(String, String)]) -> Vec<(&'a str, Value)> {
        let mut all: Vec<(&str, _)> = self.0.clone();
        for (name, value) in added {
            all.retain(|(known, _)| known != name);
            all.push((name, value.clone().into()));
        }
        all
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| *name != key);
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|(name, value)| match value {
            Value::Text(text) if *name == key => Some(&**text),
            _ => None,
        })
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.0.iter().find_map(|(name, value)| match value {
            Value::Number(number) if *name == key => Some(*number),
            _ => None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Span {
    pub id: SpanId,
    pub parent: Option<SpanId>,
    pub name: Cow<'static, str>,
    pub trace_type: TraceType,
    /// Whether this is a call that the server answered.
    pub served: bool,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    pub end: u64,
    pub failed: bool,
    pub attributes: Attributes,
    /// How many bytes at the start of its path name the drive.
    pub drive_length: Option<usize>,
}

impl Span {
    /// OTLP's number for SERVER or INTERNAL.
    pub fn otlp_kind(&self) -> i32 {
        if self.served { 2 } else { 1 }
    }
}

#[derive(Clone, Debug)]
pub struct Trace {
    pub id: TraceId,
    /// The process that did the work.
    pub resource: Arc<Attributes>,
    /// Each parent comes before its children.
    pub spans: Vec<Span>,
    /// The W3C `tracestate` of its spans.
    pub state: String,
    pub origin: Origin,
}

/// What sampling needs to know of a trace, and no back end gets.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub began: KernelTime,
    pub draw: Draw,
    pub caller: Option<Caller>,
    /// Set on the report of a request that has made no progress for this long.
    pub stuck_for: Option<Duration>,
    pub profile: Option<&'static Profile>,
}

#[cfg(test)]
impl Trace {
    /// Spans of these types, each the parent of the next, with ids from 1.
    pub fn chain(types: &[TraceType]) -> Self {
        let span = |(id, trace_type): (u64, &TraceType)| Span {
            id: id.into(),
            parent: (id > 1).then(|| (id - 1).into()),
            name: trace_type.name().into(),
            trace_type: *trace_type,
            served: id == 1,
            start: 0,
            end: 1,
            failed: false,
            attributes: Attributes::default(),
            drive_length: None,
        };
        Self {
            id: 1.into(),
            resource: Arc::default(),
            spans: (1..).zip(types).map(span).collect(),
            state: String::new(),
            origin: Origin::default(),
        }
    }
}
