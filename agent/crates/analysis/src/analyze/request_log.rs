//! All requests, in groups. They come from a recording's exact totals where it has those, and from
//! its weighted traces where it has not.

use borehole_model::{
    stats::{RequestGroup, duration_step, size_step},
    time::MINUTE,
    trace_type::TraceType,
};
use foldhash::HashMap;

use super::{
    labels::{Label, Labels},
    time_set::SECOND,
};

/// Past this many, new rows from traces lose their names.
const MAX_NAMED_ROWS: usize = 500_000;
const MAX_BINS: u64 = 4096;

/// What requests can have in common.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Attributes {
    pub operation: Label,
    pub host: Label,
    pub bucket: Label,
    pub prefix: Label,
    pub user: Label,
    pub client: Label,
    pub user_agent: Label,
    pub error: Label,
    pub status: u16,
    /// The step of its size.
    pub size: u8,
    pub failed: bool,
}

/// Requests of one class can be expected to take about as long as each other.
pub type Class = (Label, u8);

impl Attributes {
    pub fn class(&self) -> Class {
        (self.operation, self.size)
    }

    pub fn is_error(&self) -> bool {
        self.failed || self.status >= 400
    }
}

/// Requests that are alike, and ended at about the same time. The figures are means, in nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Row {
    pub attributes: Attributes,
    pub end: u64,
    /// An estimate, unless the row is exact.
    pub count: f64,
    /// How many of them were seen.
    pub kept: u32,
    pub took: f64,
    pub client_wait: f32,
    pub unread: f32,
    pub bytes: f32,
    /// These four are for the whole row.
    pub cpu_samples: f32,
    pub request_bytes: u64,
    pub response_bytes: u64,
    /// How many came through a proxy that is not trusted.
    pub forwarded: u32,
    /// They ended at any time of the minute in which the last one did.
    pub is_per_minute: bool,
    /// It is an administrator's or a monitor's. It can hold others up, but its own time is not judged.
    pub is_service: bool,
    pub is_exact: bool,
}

impl Row {
    pub fn of_totals(group: &RequestGroup, is_per_minute: bool, labels: &mut Labels) -> Self {
        let (sums, count) = (group.sums, group.sums.count.clamp(1, u32::MAX.into()));
        let bytes = sums.request_bytes.saturating_add(sums.response_bytes) / count;
        let took = (sums.duration_ns / count).min(super::load::MAX_SPAN_DURATION);
        Self {
            attributes: Attributes {
                operation: labels.of(&group.operation),
                host: Label::NONE,
                bucket: labels.of(&group.bucket),
                prefix: labels.of_detail(&group.prefix),
                user: labels.of(&group.user),
                client: labels.of(&group.client),
                user_agent: labels.of_user_agent(&group.user_agent),
                error: labels.of_detail(&group.error),
                status: group.status,
                size: size_step(bytes),
                failed: group.failed,
            },
            end: group.end_unix_ns.min(i64::MAX as u64),
            count: count as f64,
            kept: count as u32,
            took: took as f64,
            client_wait: (sums.client_wait_ns / count).min(took) as f32,
            unread: (sums.unread_ns / count).min(took) as f32,
            bytes: bytes as f32,
            cpu_samples: sums.cpu_samples as f32,
            request_bytes: sums.request_bytes,
            response_bytes: sums.response_bytes,
            forwarded: sums.forwarded.min(count) as u32,
            is_per_minute,
            is_service: group.trace_type != TraceType::S3.name(),
            is_exact: true,
        }
    }

    pub fn times(&self) -> [u64; 2] {
        let spread = if self.is_per_minute && self.kept > 1 { self.end % MINUTE } else { 0 };
        [self.end.saturating_sub(self.took as u64 + spread), self.end]
    }

    fn merge(&mut self, other: &Self) {
        let share = other.count / (self.count + other.count);
        let mean = |own: f32, others: f32| own + (others - own) * share as f32;
        self.took += (other.took - self.took) * share;
        self.client_wait = mean(self.client_wait, other.client_wait);
        self.unread = mean(self.unread, other.unread);
        self.bytes = mean(self.bytes, other.bytes);
        (self.count, self.kept) = (self.count + other.count, self.kept + other.kept);
        self.request_bytes = self.request_bytes.saturating_add(other.request_bytes);
        self.response_bytes = self.response_bytes.saturating_add(other.response_bytes);
        self.end = self.end.max(other.end);
    }
}

#[derive(Default)]
pub struct RequestLog {
    /// In order of their ends.
    pub rows: Vec<Row>,
    /// The length of the bins into which time is cut. It is a second, unless the recording is long or
    /// has per-minute totals.
    pub bin: u64,
}

impl RequestLog {
    /// `traced` has a row for each request that the exact rows do not count.
    pub fn new(mut rows: Vec<Row>, traced: impl Iterator<Item = Row>, length: u64) -> Self {
        let least = if rows.iter().any(|row| row.is_per_minute) { MINUTE } else { SECOND as u64 };
        let (bin, mut groups) = ((length / MAX_BINS).max(least), HashMap::default());
        for mut row in traced {
            if groups.len() >= MAX_NAMED_ROWS {
                let it = &mut row.attributes;
                [it.bucket, it.prefix, it.user, it.client, it.user_agent] = [Label::NONE; 5];
            }
            let key = (row.attributes, row.end / bin, duration_step(row.took as u64));
            let index = *groups.entry(key).or_insert(rows.len());
            match rows.get_mut(index) {
                Some(known) => known.merge(&row),
                None => rows.push(row),
            }
        }
        rows.sort_by_key(|row| row.end);
        Self { rows, bin }
    }

    /// Those of the store's clients.
    pub fn requests(&self) -> impl Iterator<Item = &Row> + Clone {
        self.rows.iter().filter(|row| !row.is_service)
    }
}
