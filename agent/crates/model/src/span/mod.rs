//! Finished traces: what `assemble` makes, and `sample` and `export` take.

mod attr;
mod attributes;
mod dropped;

use std::{borrow::Cow, sync::Arc, time::Duration};

pub use attr::{Attr, Evidence, Incomplete, Privacy};
pub use attributes::{Attributes, Resource, Scalar, Value};
pub use dropped::DroppedSpans;
pub use opentelemetry::trace::{SpanId, TraceId};

use crate::{
    domains::Ambiguity,
    event::{Pid, SamplingDecision},
    hop::Hop,
    profile::Profile,
    time::KernelTime,
    trace_type::TraceType,
};

/// The names of spans that `analyze` has to know.
pub mod name {
    pub const LOOKUP: &str = "network.Lookup";
    pub const PAUSE: &str = "wait.Pause";
    pub const DRIVE_LOAD: &str = "wait.DriveLoad";
    pub const LOCK: &str = "wait.Lock";
    pub const RETRIED_CALL: &str = "client.RetriedCall";
    pub const RECONSTRUCTION: &str = "datanode.Reconstruction";
    pub const REPLICATION: &str = "datanode.ReplicateContainer";
    pub const ELECTION: &str = "ratis.Election";
    /// The status of an election that its candidate has won.
    pub const ELECTED: &str = "ELECTED";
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

impl Span {
    /// Whether it adds up calls whose times are not known.
    pub fn is_total(&self) -> bool {
        self.attributes.text(Attr::Timing).is_some() && self.attributes.number(Attr::Busy).is_some()
    }

    /// The time in its calls, which for a fold or a total is less than its length.
    pub fn busy(&self) -> u64 {
        self.attributes.number(Attr::Busy).unwrap_or(self.end.saturating_sub(self.start))
    }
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
    pub resource: Arc<Resource>,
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

    /// Whether it is a client's HTTP request. A call between nodes is none, and neither is the report
    /// of a request that is still going on.
    pub fn is_request(&self) -> bool {
        self.spans.first().is_some_and(|root| {
            root.kind == SpanKind::Server
                && root.attributes.text(Attr::Method).is_some()
                && root.attributes.text(Attr::RpcSystem).is_none()
                && self.origin.stuck_for.is_none()
        })
    }

    /// Whether it is a remote call that its process has answered for a client.
    pub fn is_served_call(&self) -> bool {
        self.origin.is_served_call && self.origin.stuck_for.is_none()
    }

    /// A copy that has only this span, and no `tracestate`.
    pub fn with_only(&self, root: Span) -> Self {
        Self {
            id: self.id,
            resource: self.resource.clone(),
            spans: vec![root],
            state: String::new(),
            origin: self.origin.clone(),
        }
    }

    /// About how many bytes it has allocated.
    pub fn memory(&self) -> usize {
        let text = |(_, value): &(_, Value)| match value {
            Value::Text(Cow::Owned(text)) => text.capacity(),
            _ => 0,
        };
        let of_span = |Span { attributes: Attributes(all), links, .. }: &Span| {
            all.capacity() * size_of::<(Attr, Value)>()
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
    pub pid: Pid,
    pub began: KernelTime,
    pub sampling: SamplingDecision,
    pub caller: Option<Caller>,
    /// Where the root had no caller: its calls that had one, each with the span that it names.
    pub traced_calls: Vec<(SpanId, SpanId)>,
    /// The addresses that its request claims to have come through, the nearest first.
    pub forwarded_for: Vec<std::net::IpAddr>,
    /// What the buckets and keys of its requests could really be.
    pub ambiguity: Ambiguity,
    /// No rate keeps it. It is a heartbeat that brought no news, or a piece of an unknown request.
    pub is_routine: bool,
    /// Its root is a served remote call, and no heartbeat, replicated log entry or endless stream.
    pub is_served_call: bool,
    /// Set on the report of a request that has made no progress for this long.
    pub stuck_for: Option<Duration>,
    pub profile: Option<&'static Profile>,
    /// How many samples of the CPU found its request running.
    pub cpu_samples: u32,
}
