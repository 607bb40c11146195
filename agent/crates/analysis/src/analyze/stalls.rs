//! A process's pauses and slow lookups. They hold up requests in other traces than their own, so
//! they are gathered before any trace is read.

use borehole_model::span::{Attr, name};

use super::store::Span;

const MAX_STALLS: usize = 1 << 20;
const MIN_LENGTH: u64 = 10_000_000;
/// Of those that end within one span.
const MAX_LOOKED_AT: usize = 1000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Stall {
    resource: u32,
    end: u64,
    start: u64,
    /// The name that was looked up, and the name server. A pause has neither.
    lookup: Option<[Box<str>; 2]>,
}

#[derive(Default)]
pub struct Stalls(Vec<Stall>);

impl Stalls {
    /// A pause below a request is a part of one that also has a trace of its own.
    pub fn note(&mut self, span: &Span) {
        let is_stall =
            span.name == name::LOOKUP || span.name == name::PAUSE && span.parent == [0; 8];
        if is_stall && span.took >= MIN_LENGTH && self.0.len() < MAX_STALLS {
            let texts = || {
                [Attr::Question, Attr::ServerAddress]
                    .map(|it| span.text(it).unwrap_or_default().into())
            };
            let lookup = (span.name == name::LOOKUP).then(texts);
            self.0.push(Stall {
                resource: span.resource,
                end: span.end(),
                start: span.start,
                lookup,
            });
        }
    }

    pub fn join(&mut self, mut other: Self) {
        self.0.append(&mut other.0);
        self.0.truncate(MAX_STALLS);
        self.0.sort_unstable();
    }

    /// The latest first.
    fn ending_within(&self, resource: u32, [start, end]: [u64; 2]) -> impl Iterator<Item = &Stall> {
        let after = |time| self.0.partition_point(|it| (it.resource, it.end) <= (resource, time));
        self.0[after(start)..after(end.max(start))].iter().rev().take(MAX_LOOKED_AT)
    }

    /// For how much of this time a process was paused, in pauses that ended within it.
    pub fn paused(&self, resource: u32, times: [u64; 2]) -> u64 {
        covered(self.ending_within(resource, times).filter(|it| it.lookup.is_none()), times[0])
    }

    /// How long a call waited for its host's address, and for which name server. Calls that begin
    /// together share one lookup, and a resolver may add a domain to the name.
    pub fn looking_up(&self, call: &Span) -> Option<(u64, &str)> {
        let host = call.text(Attr::ServerAddress)?.trim_end_matches('.');
        let is_for_host = |it: &&Stall| {
            let rest = it.lookup.as_ref().and_then(|[name, _]| name.strip_prefix(host));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let lookups =
            || self.ending_within(call.resource, [call.start, call.end()]).filter(is_for_host);
        let [_, server] = lookups().max_by_key(|it| it.end - it.start)?.lookup.as_ref()?;
        Some((covered(lookups(), call.start), server))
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
