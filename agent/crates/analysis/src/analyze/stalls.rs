//! A process's pauses, its slow lookups, the elections that it has won, and the file calls that
//! blocked while the deep tier was off. They hold up requests in other traces than their own, so they are gathered before any trace
//! is read.

use borehole_model::span::{Attr, Incomplete, name};

use super::store::Span;

const MAX_STALLS: usize = 1 << 20;
const MIN_LENGTH: u64 = 10_000_000;
const MIN_HANG: u64 = 10_000_000_000;
/// A recorder reports a call that goes on hanging more often than this.
const MAX_REPORT_AGE: u64 = 15_000_000_000;
/// Of those that end within one span.
const MAX_LOOKED_AT: usize = 1000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Stall {
    resource: u32,
    end: u64,
    start: u64,
    kind: Kind,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Pause,
    Lookup { name: Box<str>, server: Box<str> },
    FileCall { path: Box<str>, has_returned: bool },
}

impl Kind {
    fn of(span: &Span) -> Option<Self> {
        let text = |name| span.text(name).unwrap_or_default().into();
        if span.name == name::LOOKUP {
            return Some(Self::Lookup {
                name: text(Attr::Question),
                server: text(Attr::ServerAddress),
            });
        }
        // A pause below a request is a part of one that also has a trace of its own.
        (span.parent == [0; 8]).then_some(())?;
        if span.name == name::PAUSE {
            return Some(Self::Pause);
        }
        let has_returned = span.is_marked(Incomplete::ParentUnseen);
        (has_returned || span.is_marked(Incomplete::Stuck)).then_some(())?;
        Some(Self::FileCall { path: span.text(Attr::FilePath)?.into(), has_returned })
    }
}

impl Stall {
    fn file_call(&self, returned: bool) -> Option<&str> {
        match &self.kind {
            Kind::FileCall { path, has_returned } if *has_returned == returned => Some(path),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Election {
    /// When its group had no leader.
    pub times: [u64; 2],
    /// The resource that has won.
    pub winner: u32,
}

#[derive(Default)]
pub struct Stalls {
    all: Vec<Stall>,
    elections: Vec<Election>,
}

impl Stalls {
    pub fn note(&mut self, span: &Span) {
        if span.name == name::ELECTION
            && span.text(Attr::RpcStatus) == Some(name::ELECTED)
            && self.elections.len() < MAX_LOOKED_AT
        {
            self.elections
                .push(Election { times: [span.start, span.end()], winner: span.resource });
        }
        if span.took >= MIN_LENGTH
            && self.all.len() < MAX_STALLS
            && let Some(kind) = Kind::of(span)
        {
            self.all.push(Stall {
                resource: span.resource,
                end: span.end(),
                start: span.start,
                kind,
            });
        }
    }

    pub fn join(&mut self, mut other: Self) {
        self.all.append(&mut other.all);
        self.all.truncate(MAX_STALLS);
        self.all.sort_unstable();
        self.elections.append(&mut other.elections);
        self.elections.sort_unstable();
        self.elections.truncate(MAX_LOOKED_AT);
    }

    /// The elections that overlap this time.
    pub fn elections(&self, [start, end]: [u64; 2]) -> impl Iterator<Item = &Election> {
        self.elections.iter().filter(move |it| it.times[0] < end && start < it.times[1])
    }

    /// The resource and the path of each file call that a scan has found blocked.
    pub fn blocked_paths(&self) -> impl Iterator<Item = (u32, &str)> {
        self.all
            .iter()
            .filter_map(|it| Some((it.resource, it.file_call(true).or(it.file_call(false))?)))
    }

    /// The latest first.
    fn ending_within(&self, resource: u32, [start, end]: [u64; 2]) -> impl Iterator<Item = &Stall> {
        let after = |time| self.all.partition_point(|it| (it.resource, it.end) <= (resource, time));
        self.all[after(start)..after(end.max(start))].iter().rev().take(MAX_LOOKED_AT)
    }

    /// For how much of this time a process was paused, in pauses that ended within it.
    pub fn paused(&self, resource: u32, times: [u64; 2]) -> u64 {
        covered(self.ending_within(resource, times).filter(|it| it.kind == Kind::Pause), times[0])
    }

    /// How long a call waited for its host's address, and for which name server. Calls that begin
    /// together share one lookup, and a resolver may add a domain to the name.
    pub fn looking_up(&self, call: &Span) -> Option<(u64, &str)> {
        let host = call.text(Attr::ServerAddress)?.trim_end_matches('.');
        let is_for_host = |it: &&Stall| {
            let Kind::Lookup { name, .. } = &it.kind else { return false };
            name.strip_prefix(host).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let lookups =
            || self.ending_within(call.resource, [call.start, call.end()]).filter(is_for_host);
        let Kind::Lookup { server, .. } = &lookups().max_by_key(|it| it.end - it.start)?.kind
        else {
            return None;
        };
        Some((covered(lookups(), call.start), server))
    }

    fn inside<'a>(&'a self, request: &Span) -> impl Iterator<Item = &'a Stall> + use<'a> {
        let start = request.start;
        self.ending_within(request.resource, [start, request.end()])
            .filter(move |it| it.start >= start)
    }

    /// The length and the path of a file call that began and returned during a request, and that
    /// took up most of `unexplained`. No probe has seen whose call it was.
    pub fn blocked_during(&self, request: &Span, unexplained: u64) -> Option<(u64, &str)> {
        let calls =
            self.inside(request).filter_map(|it| Some((it.end - it.start, it.file_call(true)?)));
        calls.max().filter(|(length, _)| *length >= unexplained / 2)
    }

    /// The paths of the file calls that began during a request, and that never returned.
    pub fn hung_during<'a>(&'a self, request: &Span) -> impl Iterator<Item = &'a str> + use<'a> {
        self.inside(request).filter_map(|it| {
            it.file_call(false).filter(|path| !self.returns(it.resource, it.end, path))
        })
    }

    /// The resource, the path and the times of each file call that had hung for long when the recording ended.
    pub fn hanging_at(&self, end: u64) -> impl Iterator<Item = (u32, &str, [u64; 2])> {
        let is_late =
            move |it: &&Stall| it.end - it.start >= MIN_HANG && it.end + MAX_REPORT_AGE >= end;
        self.all.iter().filter(is_late).filter_map(|it| {
            let path =
                it.file_call(false).filter(|path| !self.returns(it.resource, it.end, path))?;
            Some((it.resource, path, [it.start, it.end]))
        })
    }

    /// Whether a call that was reported as stuck at `time` has a later report of its whole length.
    pub fn returns(&self, resource: u32, time: u64, path: &str) -> bool {
        let first = self.all.partition_point(|it| {
            (it.resource, it.end.saturating_add(MIN_LENGTH)) < (resource, time)
        });
        let mut later =
            self.all[first..].iter().take(MAX_LOOKED_AT).take_while(|it| it.resource == resource);
        later.any(|it| it.start < time && it.file_call(true) == Some(path))
    }
}

/// The time from `floor` on that any of them covers.
fn covered<'a>(latest_first: impl Iterator<Item = &'a Stall>, floor: u64) -> u64 {
    let mut cursor = u64::MAX;
    let each = latest_first.map(|stall| {
        let (start, end) = (stall.start.max(floor), stall.end.min(cursor));
        cursor = cursor.min(start);
        end.saturating_sub(start)
    });
    each.sum()
}
