//! Finished traces: what `assemble` makes, and `sample` and `export` take.

use std::{borrow::Cow, sync::Arc, time::Duration};

pub use opentelemetry::trace::{SpanId, TraceId};

use crate::{
    domains::Ambiguity, event::Draw, hop::Hop, profile::Profile, time::KernelTime,
    trace_type::TraceType,
};

/// The reason in [`key::INCOMPLETE`] for work that the kernel did not report in detail.
pub const SUMMARY: &str = "summary";

/// The same, for calls that could not be read.
pub const ENCRYPTED: &str = "encrypted";

/// The names of spans that `analyze` has to know.
pub mod name {
    pub const LOOKUP: &str = "network.Lookup";
    pub const PAUSE: &str = "wait.Pause";
    pub const DRIVE_LOAD: &str = "wait.DriveLoad";
}

/// Attribute names. They are a promise to users: docs/spans.md lists them.
pub mod key {
    macro_rules! keys {
        ($($constant:ident = $name:literal,)+) => {
            $(pub const $constant: &str = $name;)+
            pub const ALL: &[&str] = &[$($name,)+];
        };
    }

    keys! {
        BUCKET = "aws.s3.bucket",
        KEY = "aws.s3.key",
        PREFIX = "aws.s3.prefix",
        COPY_SOURCE = "aws.s3.copy_source",
        UPLOAD_ID = "aws.s3.upload_id",
        PART_NUMBER = "aws.s3.part_number",
        REQUEST_ID = "aws.request_id",
        METHOD = "http.request.method",
        RANGE = "http.request.header.range",
        STATUS = "http.response.status_code",
        REQUEST_SIZE = "http.request.body.size",
        RESPONSE_SIZE = "http.response.body.size",
        ROUTE = "http.route",
        URL_SCHEME = "url.scheme",
        USER_AGENT = "user_agent.original",
        CLIENT_ADDRESS = "client.address",
        CLIENT_PORT = "client.port",
        PEER_ADDRESS = "network.peer.address",
        SERVER_ADDRESS = "server.address",
        PROTOCOL_VERSION = "network.protocol.version",
        SERVER_PORT = "server.port",
        USER = "user.id",
        ERROR = "error.type",
        FILE_PATH = "file.path",
        DEVICE = "system.device",
        RPC_SYSTEM = "rpc.system.name",
        RPC_METHOD = "rpc.method",
        RPC_STATUS = "rpc.response.status_code",
        VOLUME = "ozone.volume",
        CONTAINER = "ozone.container.id",
        BLOCK = "ozone.block.id",
        OFFSET = "ozone.chunk.offset",
        LOG_INDEX = "ozone.ratis.log_index",
        RPC_REQUEST_SIZE = "borehole.request_bytes",
        RPC_RESPONSE_SIZE = "borehole.response_bytes",
        TYPE = "borehole.type",
        LINK = "borehole.link",
        TIMING = "borehole.timing",
        INCOMPLETE = "borehole.incomplete",
        FIRST_BYTE = "borehole.time_to_first_byte_ns",
        CLIENT_WAIT = "borehole.client_wait_ns",
        UNREAD = "borehole.unread_ns",
        DESTINATION = "borehole.destination_path",
        DRIVE = "borehole.drive",
        BYTES = "borehole.bytes",
        COUNT = "borehole.count",
        BUSY = "borehole.busy_ns",
        SLOWEST = "borehole.slowest_ns",
        CLOCK_SKEW = "borehole.clock_skew_ns",
        ON_CPU = "borehole.time.cpu_ns",
        CPU_WAIT = "borehole.time.cpu_wait_ns",
        THROTTLED = "borehole.time.throttled_ns",
        ON_DISK = "borehole.time.disk_ns",
        ON_CLIENT = "borehole.time.client_ns",
        ON_SERVICE = "borehole.time.service_ns",
        BLOCKED = "borehole.time.blocked_ns",
        PAUSED = "borehole.time.pause_ns",
        QUEUED = "borehole.time.queue_ns",
        IN_SOCKET = "borehole.time.unread_ns",
        UNEXPLAINED = "borehole.time.unexplained_ns",
        FUNCTION = "code.function.name",
        THREAD = "thread.name",
        WAKER = "borehole.waker",
        QUESTION = "dns.question.name",
        ANSWERS = "borehole.dns.answers",
        ACCEPT_WAIT = "borehole.connection.accept_ns",
        HANDSHAKE = "borehole.connection.tls_handshake_ns",
        CLOSED_BY = "borehole.connection.closed_by",
        RETRANSMITS = "borehole.connection.retransmits",
        OUT_OF_ORDER = "borehole.connection.out_of_order",
        WINDOW_FULL = "borehole.connection.window_full_ns",
        DISK_QUEUE = "borehole.queue_ns",
        MOUNT_POINT = "system.filesystem.mountpoint",
        FILE_SYSTEM = "system.filesystem.type",
        DEVICE_STACK = "borehole.device_stack",
        OWNER = "borehole.owner.name",
        OWNER_KIND = "borehole.owner.kind",
        KEPT_FOR = "borehole.sampling.kept_for",
        THRESHOLD = "borehole.sampling.threshold",
        BLOCK_REQUESTS = "borehole.owner.requests",
    }

    /// The parts of a request's time, which add up to its length.
    pub const TIME_BUDGET: [&str; 11] = [
        ON_CPU,
        CPU_WAIT,
        THROTTLED,
        ON_DISK,
        ON_CLIENT,
        ON_SERVICE,
        BLOCKED,
        PAUSED,
        QUEUED,
        IN_SOCKET,
        UNEXPLAINED,
    ];

    /// The conventions make every header a list.
    pub fn is_list(name: &str) -> bool {
        name == RANGE
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(Cow<'static, str>),
    Number(u64),
    Signed(i64),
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

impl From<Cow<'static, str>> for Value {
    fn from(text: Cow<'static, str>) -> Self {
        Self::Text(text)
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
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    /// Adds to a number, which starts at 0.
    pub fn add(&mut self, key: &'static str, amount: u64) {
        match self.0.iter_mut().find(|(name, _)| *name == key) {
            Some((_, Value::Number(sum))) => *sum = sum.saturating_add(amount),
            None if amount > 0 => self.set(key, amount),
            _ => {}
        }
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

    /// Without its sign, if it has one.
    pub fn number(&self, key: &str) -> Option<u64> {
        self.0.iter().find_map(|(name, value)| match value {
            Value::Number(number) if *name == key => Some(*number),
            Value::Signed(number) if *name == key => Some(number.unsigned_abs()),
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
    pub kind: SpanKind,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    pub end: u64,
    pub failed: bool,
    pub attributes: Attributes,
    pub links: Vec<Link>,
    /// How many bytes at the start of its path name the drive.
    pub drive_length: Option<usize>,
    /// The call between processes that it makes, or as a root serves.
    pub hop: Option<Hop>,
}

/// Points at the root of another trace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub trace: TraceId,
    pub span: SpanId,
    pub trace_type: TraceType,
}

/// With OTLP's numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanKind {
    Internal = 1,
    Server = 2,
    Client = 3,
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

impl Trace {
    /// The calls that it makes to other processes, each with its span.
    pub fn calls(&self) -> impl Iterator<Item = (Hop, &Span)> {
        let made = self.spans.iter().filter(|span| span.kind == SpanKind::Client);
        made.filter_map(|span| Some((span.hop?, span)))
    }

    /// About how many bytes it has allocated.
    pub fn memory(&self) -> usize {
        let text = |(_, value): &(_, Value)| match value {
            Value::Text(Cow::Owned(text)) => text.capacity(),
            _ => 0,
        };
        let of_span = |Span { attributes: Attributes(all), links, .. }: &Span| {
            all.capacity() * size_of::<(&str, Value)>()
                + all.iter().map(text).sum::<usize>()
                + size_of_val(&links[..])
        };
        self.spans.capacity() * size_of::<Span>() + self.spans.iter().map(of_span).sum::<usize>()
    }
}

/// The trace context that a request came with.
#[derive(Clone, Debug, PartialEq)]
pub struct Caller {
    pub trace: TraceId,
    pub span: SpanId,
    /// B3 lets a caller leave the decision open.
    pub sampled: Option<bool>,
    pub state: String,
}

/// What sampling needs to know of a trace, and no back end gets.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub began: KernelTime,
    pub draw: Draw,
    pub caller: Option<Caller>,
    /// Where the root had no caller: its calls that had one, each with the span that it names.
    pub traced_calls: Vec<(SpanId, SpanId)>,
    /// The addresses that its request claims to have come through, the nearest first.
    pub forwarded_for: Vec<std::net::IpAddr>,
    /// What the buckets and keys of its requests could really be.
    pub ambiguity: Ambiguity,
    /// A heartbeat, or the like, that brought no news.
    pub is_routine: bool,
    /// Set on the report of a request that has made no progress for this long.
    pub stuck_for: Option<Duration>,
    pub profile: Option<&'static Profile>,
}
