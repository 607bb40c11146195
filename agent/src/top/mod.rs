//! One moment of the traced servers, as `top` shows it. It does no I/O. `Frame` is also `top --json`.

mod view;

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use borehole_engine::{assemble::Unanswered, sample::Redaction};
use borehole_model::{
    event::{BlockRequest, Pid, Tick},
    humanize,
    span::Attr,
    time::KernelTime,
};
use borehole_probe::discover::Blocked;
use borehole_protocol::credentials;
use serde::Serialize;
pub use view::lines;

use crate::metrics::RateSummary;

/// A request that has moved no byte for this long is waiting for something.
const STALLED: Duration = Duration::from_millis(200);
const MAX_NEIGHBOURS: usize = 8;
const MAX_ROWS: usize = 1000;

/// What capture and assembly know.
pub struct InFlight {
    pub tick: Tick,
    pub requests: Vec<Unanswered>,
    pub request_count: usize,
    pub blocks: Vec<BlockRequest>,
}

#[derive(Serialize)]
pub struct Frame {
    pub time: String,
    pub request_count: usize,
    pub requests: Vec<Request>,
    pub calls: Vec<Call>,
    pub blocks: Vec<Block>,
    pub operations: Vec<RateSummary>,
    pub drives: Vec<RateSummary>,
    pub losses: BTreeMap<&'static str, u64>,
}

#[derive(Serialize)]
pub struct Request {
    #[serde(flatten)]
    pub summary: Summary,
    /// `unread`, `file_call`, `same_key`, `receiving`, `sending` or `working`.
    pub state: &'static str,
    pub silent_ns: u64,
    /// Its oldest.
    pub call: Option<Call>,
    pub same_key: Vec<Summary>,
}

#[derive(Clone, Serialize)]
pub struct Summary {
    pub age_ns: u64,
    pub pid: Pid,
    pub operation: String,
    pub bucket: Option<String>,
    pub key: Option<String>,
    pub client: Option<String>,
}

#[derive(Clone, Serialize)]
pub struct Call {
    pub age_ns: u64,
    /// No probe saw it begin, so it is at least that old.
    pub began_earlier: bool,
    pub pid: Pid,
    pub name: &'static str,
    pub path: Option<String>,
    pub kernel_function: Option<String>,
}

#[derive(Serialize)]
pub struct Block {
    pub age_ns: u64,
    pub name: &'static str,
    pub device: String,
    pub bytes: u32,
}

impl InFlight {
    fn age(&self, since: KernelTime) -> u64 {
        self.tick.now.kernel.since(since).as_nanos() as u64
    }

    /// Those of the tick first, in its order.
    fn calls(&self, mut blocked: Vec<Blocked>) -> Vec<Call> {
        let mut calls = Vec::new();
        for call in &self.tick.in_flight {
            let is_same = |it: &Blocked| {
                (it.pid, it.name, it.arguments) == (call.pid, call.span_name, call.arguments)
            };
            let seen = blocked.iter().position(is_same).map(|at| blocked.swap_remove(at));
            let (path, kernel_function) =
                seen.map(|it| (it.path, it.kernel_function)).unwrap_or_default();
            calls.push(Call {
                age_ns: self.age(call.start),
                began_earlier: false,
                pid: call.pid,
                name: call.span_name,
                path: call.path.clone().or(path),
                kernel_function,
            });
        }
        // Any other has returned since it was looked at.
        blocked.retain(|it| it.is_inherited);
        calls.extend(blocked.into_iter().map(
            |Blocked { pid, name, path, kernel_function, since, .. }| Call {
                age_ns: since.elapsed().as_nanos() as u64,
                began_earlier: true,
                pid,
                name,
                path,
                kernel_function,
            },
        ));
        calls
    }

    /// The others on its key, if it or one of them writes.
    fn neighbours(&self, index: usize) -> Vec<usize> {
        let text = |at: usize, name| self.requests[at].report.spans[0].attributes.text(name);
        let object = |at| text(at, Attr::Bucket).zip(text(at, Attr::Key));
        let writes = |at| text(at, Attr::Method).is_some_and(|it| !matches!(it, "GET" | "HEAD"));
        let Some(own) = object(index) else { return Vec::new() };
        let others: Vec<_> = (0..self.requests.len())
            .filter(|at| *at != index && object(*at) == Some(own))
            .collect();
        let has_writer = writes(index) || others.iter().any(|at| writes(*at));
        others.into_iter().take(if has_writer { MAX_NEIGHBOURS } else { 0 }).collect()
    }

    pub fn frame(
        &self,
        blocked: Vec<Blocked>,
        [operations, drives]: [Vec<RateSummary>; 2],
        redaction: &Redaction,
    ) -> Frame {
        let mut calls = self.calls(blocked);
        for call in &mut calls {
            let path = call.path.take().filter(|_| !redaction.hides_any());
            call.path = path.map(|path| credentials::scrub(&path).into());
        }
        let summaries: Vec<_> = self.requests.iter().map(|it| Summary::of(it, redaction)).collect();
        let request = |(index, it): (usize, &Unanswered)| {
            let call = it.calls.iter().map(|at| calls[*at].clone()).max_by_key(|call| call.age_ns);
            let is_silent = self.tick.now.kernel.since(it.moved) >= STALLED;
            let may_queue = is_silent && call.is_none() && !it.is_answering;
            let others = if may_queue { self.neighbours(index) } else { Vec::new() };
            let state = match () {
                _ if it.is_unread => "unread",
                _ if call.is_some() => "file_call",
                _ if it.is_answering => "sending",
                // A lock need not be fair, so a younger request may have it.
                _ if others.iter().any(|at| it.is_received || *at < index) => "same_key",
                _ if !it.is_received => "receiving",
                _ => "working",
            };
            let same_key = others.into_iter().map(|at| summaries[at].clone()).collect();
            Request {
                summary: summaries[index].clone(),
                state,
                silent_ns: self.age(it.moved),
                call,
                same_key,
            }
        };
        let requests = self.requests.iter().enumerate().map(request).collect();
        // One whose call has returned is more likely a missed completion than a late one.
        let starts: foldhash::HashSet<_> =
            self.tick.in_flight.iter().map(|call| call.start).collect();
        let block = |it: &BlockRequest| Block {
            age_ns: self.age(it.queued),
            name: it.span_name,
            device: it.device.clone(),
            bytes: it.bytes,
        };
        let mut blocks: Vec<_> =
            self.blocks.iter().filter(|it| starts.contains(&it.call.start)).map(block).collect();
        blocks.sort_by_key(|block| Reverse(block.age_ns));
        calls.sort_by_key(|call| Reverse((call.began_earlier, call.age_ns)));
        blocks.truncate(MAX_ROWS);
        calls.truncate(MAX_ROWS);
        let time = humanize::moment(self.tick.now.unix_nanos);
        Frame {
            time,
            request_count: self.request_count,
            requests,
            calls,
            blocks,
            operations,
            drives,
            losses: BTreeMap::new(),
        }
    }
}

impl Summary {
    fn of(request: &Unanswered, redaction: &Redaction) -> Self {
        let mut report = request.report.clone();
        redaction.apply(&mut report);
        let root = &report.spans[0];
        let text = |name| Some(root.attributes.get(name)?.to_text()?.into_owned());
        Self {
            age_ns: root.end.saturating_sub(root.start),
            pid: request.pid,
            operation: root.name.to_string(),
            bucket: text(Attr::Bucket),
            key: text(Attr::Key),
            client: text(Attr::ClientAddress),
        }
    }
}
