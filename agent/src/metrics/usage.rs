//! The running usage of each user, bucket, prefix, client and job. It keeps the real names, so that
//! a change of redaction or of tenants holds for all that was counted.

use std::{collections::BTreeMap, hash::BuildHasher, net::IpAddr};

use borehole_engine::sample::{Network, Redaction, client_of};
use borehole_model::{
    domains::Ambiguity,
    sampling,
    span::{Attr, Span, SpanKind, Trace},
    stats::prefix_of,
    time::MINUTE,
    trace_type::TraceType,
    usage::{self, OTHER_NODES, OTHERS, Tenants, Usage, UsageBy, UsageRow},
};
use foldhash::HashMap;

use super::{
    Request,
    family::{Family, Labels, Series, Unit},
};

/// Of each kind.
const MAX_NAMES: usize = 100;
const MAX_NAME_LENGTH: usize = 128;
/// In a full table, a name that has been idle for this long makes way for a new one.
const IDLE: u64 = 10 * MINUTE;
const KINDS: [UsageBy; 5] =
    [UsageBy::User, UsageBy::Bucket, UsageBy::Prefix, UsageBy::Client, UsageBy::Job];

#[derive(Clone, Copy, Hash)]
enum Name<'a> {
    Text(&'a str),
    /// With its bucket.
    Prefix(&'a str, &'a str),
    Address(Option<IpAddr>),
}

struct Entry {
    name: String,
    prefix: String,
    ambiguity: Ambiguity,
    usage: Usage,
    last_used: u64,
}

/// Names are found by a hash, so that counting a request copies no text.
#[derive(Default)]
struct Names {
    entries: HashMap<u64, Entry>,
    others: Usage,
    next_sweep: u64,
}

impl Names {
    /// A name that is not `proven` gets no entry, since anyone can send any name.
    fn add(&mut self, name: Name, usage: Usage, trace: &Trace, is_proven: bool) {
        let (hash, now) = (self.entries.hasher().hash_one(name), trace.spans[0].end);
        if let Some(entry) = self.entries.get_mut(&hash) {
            (entry.ambiguity, entry.last_used) = (entry.ambiguity.min(trace.origin.ambiguity), now);
            return entry.usage += usage;
        }
        if is_proven && self.entries.len() >= MAX_NAMES && now >= self.next_sweep {
            self.next_sweep = now + MINUTE;
            self.entries.retain(|_, entry| entry.last_used + IDLE > now);
        }
        let (name, prefix) = match name {
            _ if !is_proven || self.entries.len() >= MAX_NAMES => return self.others += usage,
            Name::Text(text) => (text.into(), ""),
            Name::Prefix(bucket, prefix) => (bucket.into(), prefix),
            Name::Address(address) => (address.map(|it| it.to_string()).unwrap_or_default(), ""),
        };
        if name.len().max(prefix.len()) > MAX_NAME_LENGTH {
            return self.others += usage;
        }
        let ambiguity = trace.origin.ambiguity;
        self.entries
            .insert(hash, Entry { name, prefix: prefix.into(), ambiguity, usage, last_used: now });
    }
}

/// For each of `KINDS`.
#[derive(Default)]
pub struct UsageTable([Names; KINDS.len()]);

fn is_drive_call(span: &&Span) -> bool {
    let is_virtual =
        |path: &str| ["/proc/", "/sys/", "/dev/"].iter().any(|it| path.starts_with(it));
    span.trace_type == TraceType::Os
        && !span.is_total()
        && !span.attributes.text(Attr::FilePath).is_some_and(is_virtual)
}

impl UsageTable {
    fn add(&mut self, trace: &Trace, request: &Request, trusted: &[Network], usage: Usage) {
        let text = |attr| request.root.attributes.text(attr);
        let prefix = prefix_of(text(Attr::Key).or(text(Attr::Prefix)).unwrap_or_default());
        let (bucket, user) = (request.bucket(), text(Attr::User).unwrap_or_default());
        let is_proven = request.proves_its_bucket();
        let names = [
            (Name::Text(user), is_proven || user.is_empty()),
            (Name::Text(bucket), is_proven || bucket.is_empty()),
            (Name::Prefix(bucket, prefix), (200..400).contains(&request.status())),
            (Name::Address(client_of(trusted, trace)), true),
        ];
        for (names, (name, is_proven)) in self.0.iter_mut().zip(names) {
            names.add(name, usage, trace, is_proven);
        }
    }

    pub fn count(&mut self, trace: &Trace, request: &Request, trusted: &[Network]) {
        let number = |attr| request.root.attributes.number(attr).unwrap_or(0);
        let usage = Usage {
            requests: 1,
            errors: (request.root.failed || request.status() >= 400).into(),
            request_bytes: number(Attr::RequestSize),
            response_bytes: number(Attr::ResponseSize),
            ..Usage::default()
        };
        self.add(trace, request, trusted, usage);
    }

    /// Takes a target's copy of a trace. Only one that a rate has kept stands for others.
    pub fn count_drive_calls(&mut self, kept: &Trace) -> Option<()> {
        let (root, weight) = (&kept.spans[0], sampling::weight(kept)?);
        let calls = || kept.spans.iter().filter(is_drive_call);
        let count = calls().map(|call| call.attributes.number(Attr::Count).unwrap_or(1)).sum();
        let usage = Usage::of_calls(count, calls().map(Span::busy).sum(), weight);
        let job = match Request::of(kept) {
            _ if count == 0 => return None,
            Some(request) => {
                self.add(kept, &request, &[], usage);
                return Some(());
            }
            None if root.kind == SpanKind::Server && root.trace_type == TraceType::Internal => {
                OTHER_NODES
            }
            None => &root.name,
        };
        self.0[KINDS.len() - 1].add(Name::Text(job), usage, kept, true);
        Some(())
    }

    /// Each row, with the tenant of a user.
    fn shown(
        &self,
        redaction: &Redaction,
        tenants: &Tenants,
    ) -> impl Iterator<Item = (UsageRow, String)> {
        KINDS.into_iter().zip(&self.0).flat_map(move |(by, names)| {
            let named = names.entries.values().map(
                move |Entry { name, prefix, ambiguity, usage, .. }| {
                    let bucket = || redaction.bucket(name, *ambiguity);
                    let shown = match by {
                        _ if name.is_empty() => None,
                        UsageBy::Tenant | UsageBy::User => redaction.user(name),
                        UsageBy::Bucket => bucket(),
                        UsageBy::Prefix => bucket().map(|bucket| {
                            let prefix =
                                redaction.prefix(prefix, *ambiguity).filter(|_| !prefix.is_empty());
                            usage::prefix_name(&bucket, &prefix.unwrap_or_default())
                        }),
                        UsageBy::Client => redaction.client(name),
                        UsageBy::Job => Some(name.clone()),
                    };
                    let tenant = tenants
                        .of(name)
                        .filter(|_| by == UsageBy::User)
                        .and_then(|it| redaction.user(it));
                    (
                        UsageRow { by, name: shown.unwrap_or_default(), usage: *usage },
                        tenant.unwrap_or_default(),
                    )
                },
            );
            let others = UsageRow { by, name: OTHERS.into(), usage: names.others };
            named.chain((names.others != Usage::default()).then_some((others, String::new())))
        })
    }

    pub fn rows(&self, redaction: &Redaction, tenants: &Tenants) -> Vec<UsageRow> {
        usage::sum_up(self.shown(redaction, tenants).flat_map(|(row, tenant)| {
            let has_tenant = row.by == UsageBy::User && !tenants.0.is_empty();
            let of_tenant = has_tenant.then_some(UsageRow {
                by: UsageBy::Tenant,
                name: tenant,
                usage: row.usage,
            });
            [row].into_iter().chain(of_tenant)
        }))
    }

    pub fn families(&self, redaction: &Redaction, tenants: &Tenants) -> Vec<Family> {
        let rows: Vec<_> = self.shown(redaction, tenants).collect();
        let of_kind = |(by, names): (UsageBy, [&'static str; 5])| {
            let measures =
                names.into_iter().zip(MEASURES).skip(if by == UsageBy::Job { 3 } else { 0 });
            let rows = &rows;
            measures.map(move |(name, (unit, help, value))| {
                let mut series = BTreeMap::<Labels, f64>::new();
                for (row, tenant) in rows.iter().filter(|(row, _)| row.by == by) {
                    // Prometheus keeps the label `job` for itself.
                    let label = if by == UsageBy::Job { "work" } else { by.name() };
                    let labels = vec![(label, row.name.clone()), ("tenant", tenant.clone())];
                    *series.entry(labels).or_default() += value(&row.usage);
                }
                Family { name, unit, help, series: Series::Counters(series) }
            })
        };
        KINDS.into_iter().zip(FAMILY_NAMES).flat_map(of_kind).collect()
    }
}

type Measure = (Unit, &'static str, fn(&Usage) -> f64);

const MEASURES: [Measure; 5] = [
    (Unit::None, "Every request, whatever the sample rate.", |it| it.requests as f64),
    (Unit::Bytes, "The bodies of all requests.", |it| it.request_bytes as f64),
    (Unit::Bytes, "The bodies of all responses.", |it| it.response_bytes as f64),
    (
        Unit::Seconds,
        "The time in file calls on this node, estimated from the sampled traces.",
        |it| it.drive_ns as f64 / 1e9,
    ),
    (Unit::None, "The file calls on this node, estimated from the sampled traces.", |it| {
        it.drive_calls as f64
    }),
];

macro_rules! family_names {
    ($($kind:literal)+) => {
        [$([
            concat!($kind, ".requests"),
            concat!($kind, ".received"),
            concat!($kind, ".sent"),
            concat!($kind, ".drive.time"),
            concat!($kind, ".drive.calls"),
        ],)+]
    };
}

/// For each of `KINDS`, and each of `MEASURES`.
const FAMILY_NAMES: [[&str; 5]; 5] = family_names!("user" "bucket" "prefix" "client" "job");
