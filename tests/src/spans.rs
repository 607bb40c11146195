//! Spans as a back end received them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

#[derive(Clone, Debug, Default)]
pub struct Span {
    pub trace: String,
    pub id: String,
    /// Empty for a root.
    pub parent: String,
    pub name: String,
    /// The trace and span that each of its links points at.
    pub links: Vec<[String; 2]>,
    /// Its `tracestate`.
    pub state: String,
    pub served: bool,
    pub outgoing: bool,
    pub failed: bool,
    /// Nanoseconds since the Unix epoch.
    pub start: u64,
    pub end: u64,
    /// With those of its resource, all as text.
    pub attributes: Arc<BTreeMap<String, String>>,
}

impl Span {
    /// An attribute, or the empty string.
    pub fn get(&self, name: &str) -> &str {
        self.attributes.get(name).map_or("", String::as_str)
    }

    pub fn is(&self, trace_type: &str) -> bool {
        self.get("borehole.type") == trace_type
    }

    /// A request to another server. A lookup or a connect goes out too, and has no callee's span.
    pub fn is_call(&self) -> bool {
        self.outgoing && !self.is("Network")
    }

    /// How many calls it stands for.
    pub fn count(&self) -> u64 {
        self.get("borehole.count").parse().unwrap_or(1)
    }

    /// An attribute, or 0.
    pub fn number(&self, name: &str) -> u64 {
        self.get(name).parse().unwrap_or(0)
    }

    pub fn milliseconds(&self) -> u64 {
        (self.end - self.start) / 1_000_000
    }

    /// Its name and those of these attributes that it has.
    pub fn line(&self, names: &[&str]) -> String {
        let values = names.iter().map(|name| self.get(name)).filter(|value| !value.is_empty());
        values.fold(self.name.clone(), |line, value| format!("{line} {value}"))
    }
}

pub struct Spans {
    /// In order of their starts.
    pub all: Vec<Span>,
    by_id: HashMap<String, usize>,
}

impl Spans {
    pub fn new(mut all: Vec<Span>) -> Self {
        all.sort_by_key(|span| span.start);
        Self {
            by_id: all.iter().enumerate().map(|(index, span)| (span.id.clone(), index)).collect(),
            all,
        }
    }

    pub fn of_type<'a>(&'a self, trace_type: &'a str) -> impl Iterator<Item = &'a Span> {
        self.all.iter().filter(move |span| span.is(trace_type))
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Span> {
        self.all.iter().filter(move |span| span.name == name)
    }

    /// The S3 span of this name for this key.
    pub fn request(&self, name: &str, key: &str) -> Option<&Span> {
        self.all.iter().find(|span| span.name == name && span.get("aws.s3.key") == key)
    }

    pub fn parent(&self, span: &Span) -> Option<&Span> {
        self.by_id
            .get(&span.parent)
            .map(|index| &self.all[*index])
            .filter(|parent| parent.trace == span.trace)
    }

    pub fn linked(&self, [trace, id]: &[String; 2]) -> Option<&Span> {
        self.by_id.get(id).map(|index| &self.all[*index]).filter(|span| span.trace == *trace)
    }

    /// The span, then its ancestors.
    pub fn upwards<'a>(&'a self, span: &'a Span) -> impl Iterator<Item = &'a Span> {
        std::iter::successors(Some(span), |span| self.parent(span))
    }

    pub fn root<'a>(&'a self, span: &'a Span) -> &'a Span {
        self.upwards(span).last().unwrap_or(span)
    }

    pub fn below<'a>(&'a self, above: &'a Span) -> impl Iterator<Item = &'a Span> {
        let in_trace = self.all.iter().filter(|span| span.trace == above.trace);
        in_trace.filter(|span| self.upwards(span).skip(1).any(|ancestor| ancestor.id == above.id))
    }

    /// The names from the root down to the span, as `a > b > c`.
    pub fn lineage(&self, span: &Span) -> String {
        let mut names: Vec<_> = self.upwards(span).map(|span| span.name.as_str()).collect();
        names.reverse();
        names.join(" > ")
    }

    /// Panics unless some span has each of these as its [`lineage`](Self::lineage).
    pub fn assert_has(&self, expected: &[&str]) {
        let lineages: BTreeSet<_> = self.all.iter().map(|span| self.lineage(span)).collect();
        let missing: Vec<_> = expected.iter().filter(|it| !lineages.contains(**it)).collect();
        assert!(missing.is_empty(), "{missing:#?} are not in {lineages:#?}");
    }

    pub fn dangling(&self) -> usize {
        self.all
            .iter()
            .filter(|span| !span.parent.is_empty() && self.parent(span).is_none())
            .count()
    }
}

/// The share of these requests' time that is in some parts of their budgets. It fails unless each
/// budget adds up, and nine tenths of their time is explained.
pub fn budget_share<'a>(requests: impl IntoIterator<Item = &'a Span>, parts: &[&str]) -> f64 {
    let (mut sums, mut whole) = (BTreeMap::<_, u64>::new(), 0);
    for request in requests {
        let own = request.attributes.iter().filter_map(|(name, value)| {
            Some((
                name.strip_prefix("borehole.time.")?.strip_suffix("_ns")?,
                value.parse::<u64>().ok()?,
            ))
        });
        let sum: u64 = own
            .inspect(|(part, time)| *sums.entry(*part).or_default() += time)
            .map(|it| it.1)
            .sum();
        assert_eq!(sum, request.end - request.start, "{request:?}");
        whole += sum;
    }
    let shares: BTreeMap<_, _> =
        sums.into_iter().map(|(part, time)| (part, time as f64 / whole as f64)).collect();
    println!("of {} ms: {shares:.3?}", whole / 1_000_000);
    assert!(shares["unexplained"] <= 0.1, "{shares:?}");
    parts.iter().filter_map(|part| shares.get(part)).sum()
}
