//! Turns what is in flight on one node into a frame of `top`. It does no I/O.

mod frame;
mod view;

use std::{
    borrow::Cow,
    cmp::Reverse,
    time::{Duration, Instant},
};

use borehole_engine::{assemble::Unanswered, sample::see_through};
use borehole_model::{
    event::{BlockRequest, Pid, Tick},
    humanize,
    span::Attr,
    time::KernelTime,
};
use borehole_probe::discover::Blocked;
use borehole_protocol::credentials;
pub use frame::Frame;
use frame::{Block, Call, Callee, MAX_ROWS, Request, State, Summary};
pub use view::{Sort, View};

use crate::config::Target;

/// A request that has moved no byte for this long is waiting for something.
const STALLED: Duration = Duration::from_millis(200);
const MAX_NEIGHBOURS: usize = 8;
/// A call is first seen among the blocked threads up to this long after it began.
const SCAN_DELAY: Duration = Duration::from_secs(1);

/// What capture and assembly know.
pub struct InFlight {
    pub tick: Tick,
    pub requests: Vec<Unanswered>,
    pub request_count: usize,
    pub blocks: Vec<BlockRequest>,
    pub blocked: Vec<Blocked>,
}

impl InFlight {
    fn age(&self, since: KernelTime) -> u64 {
        self.tick.now.kernel.since(since).as_nanos() as u64
    }

    /// Those of the tick first, in its order.
    fn calls(&self, node: &str, watched_since: Instant) -> Vec<Call> {
        let (mut calls, mut blocked) = (Vec::new(), self.blocked.clone());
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
                node: node.into(),
                pid: call.pid,
                name: call.span_name.into(),
                drive: None,
                path: call.path.clone().or(path),
                kernel_function,
            });
        }
        // Any other has returned since it was looked at.
        blocked.retain(|it| it.is_inherited || it.since < watched_since + SCAN_DELAY);
        calls.extend(blocked.into_iter().map(
            |Blocked { pid, name, path, kernel_function, since, .. }| Call {
                age_ns: since.elapsed().as_nanos() as u64,
                began_earlier: true,
                node: node.into(),
                pid,
                name: name.into(),
                drive: None,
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

    /// The probes have followed every call from `watched_since`. `drive_of` names a path's drive.
    pub fn frame(
        &self,
        node: &str,
        watched_since: Instant,
        mut drive_of: impl FnMut(Pid, &str) -> Option<String>,
        target: &Target,
    ) -> Frame {
        let redaction = &target.redaction;
        let mut calls = self.calls(node, watched_since);
        for call in &mut calls {
            call.drive = call.path.as_ref().and_then(|path| drive_of(call.pid, path));
            let path = call.path.take().filter(|_| !redaction.hides_any());
            call.path = path.map(|path| credentials::scrub(&path).into());
        }
        let summaries: Vec<_> =
            self.requests.iter().map(|it| Summary::of(it, node, target)).collect();
        let request = |(index, it): (usize, &Unanswered)| {
            let call = it.calls.iter().map(|at| calls[*at].clone()).max_by_key(|call| call.age_ns);
            let is_silent = self.tick.now.kernel.since(it.moved) >= STALLED;
            let may_queue = is_silent && call.is_none() && !it.is_answering;
            let others = if may_queue { self.neighbours(index) } else { Vec::new() };
            let state = match () {
                _ if it.is_unread => State::Unread,
                _ if call.is_some() => State::FileCall,
                _ if it.is_answering => State::Sending,
                // A lock need not be fair, so a younger request may have it.
                _ if others.iter().any(|at| it.is_received || *at < index) => State::SameKey,
                _ if !it.is_received => State::Receiving,
                _ => State::Working,
            };
            let same_key = others.into_iter().map(|at| summaries[at].clone()).collect();
            let late = it
                .awaited
                .iter()
                .filter(|call| is_silent && self.tick.now.kernel.since(call.start) >= STALLED);
            let callees = late.map(|call| Callee {
                node: redaction.peer(&call.host).unwrap_or_default(),
                drive: None,
                hop: Some(call.hop.key.0),
            });
            Request {
                waiting_for: callees.collect(),
                hop: it.report.spans[0].hop.map(|hop| hop.key.0),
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
            node: node.into(),
            name: it.span_name.into(),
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
            nodes: vec![node.into()],
            request_count: self.request_count,
            requests,
            calls,
            blocks,
            ..Frame::default()
        }
    }
}

impl Summary {
    fn of(request: &Unanswered, node: &str, target: &Target) -> Self {
        let report = see_through(&target.sampler.trusted_proxies, Cow::Borrowed(&request.report));
        let mut report = report.into_owned();
        target.redaction.apply(&mut report);
        let root = &report.spans[0];
        let text = |name| Some(root.attributes.get(name)?.to_text()?.into_owned());
        Self {
            age_ns: root.end.saturating_sub(root.start),
            node: node.into(),
            pid: request.pid,
            user: text(Attr::User),
            operation: root.name.to_string(),
            bucket: text(Attr::Bucket),
            key: text(Attr::Key),
            client: text(Attr::ClientAddress),
        }
    }
}
