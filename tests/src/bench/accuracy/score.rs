//! Compares the spans with the witnesses.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
};

use super::{
    keys::{Keys, object_of},
    witness::{FileCall, Record},
};
use crate::{
    servers::minio::Logged,
    spans::{Span, Spans},
};

/// How long after its response a request's work can still be going on, in nanoseconds.
const AFTERMATH: u64 = 2_000_000_000;

#[derive(Default)]
pub struct Score {
    pub requests: usize,
    /// Requests with exactly one S3 span, and that one right.
    pub exact: usize,
    pub surplus_spans: usize,
    /// File calls whose path ties them to a request: in strace's log, or else among the spans.
    pub caused: u64,
    pub right: u64,
    /// File calls under a request that their path or time contradicts.
    pub wrong: u64,
    /// File calls under a request whose path names no object, such as a bucket's directory.
    pub unwitnessed: u64,
    /// File calls left out because the scanner was at the same object at that moment.
    pub contested: u64,
    pub scanner_calls: u64,
    /// By name, for calls on the load's objects and for the others: how many MinIO reported
    /// while the load ran, and how many spans there are.
    pub storage: BTreeMap<String, [[u64; 2]; 2]>,
    pub closing_line: String,
}

/// The requests for each object, in order.
struct Timetable<'a>(HashMap<&'a str, Vec<&'a Logged>>);

impl<'a> Timetable<'a> {
    fn new(log: &'a [Logged]) -> Self {
        let mut by_object: HashMap<_, Vec<_>> = HashMap::new();
        log.iter()
            .for_each(|request| by_object.entry(object_of(request)).or_default().push(request));
        Self(by_object)
    }

    fn request_at(&self, object: &str, time: u64) -> Option<&'a Logged> {
        let latest = self
            .0
            .get(object)?
            .iter()
            .filter(|request| request.start <= time)
            .max_by_key(|request| request.start);
        latest.copied().filter(|request| time <= request.end + AFTERMATH)
    }
}

fn paths(span: &Span) -> [&str; 2] {
    [span.get("file.path"), span.get("borehole.destination_path")]
}

impl Score {
    pub fn new(
        log: &[Logged],
        spans: &Spans,
        strace: Option<&[FileCall]>,
        records: &[Record],
        closing_line: String,
    ) -> Self {
        let mut score = Self { requests: log.len(), closing_line, ..Self::default() };
        score.compare_requests(log, spans);
        let mut keys = Keys::new(log);
        match strace {
            Some(calls) => calls.iter().for_each(|call| {
                keys.learn_rename(&call.paths[0], &call.paths[call.paths.len() - 1])
            }),
            None => {
                spans.of_type("OS").map(paths).for_each(|[from, to]| keys.learn_rename(from, to))
            }
        }
        score.compare_file_calls(&keys, &Timetable::new(log), spans, strace, records);
        score.compare_storage(&keys, log, spans, records);
        score
    }

    fn compare_requests(&mut self, log: &[Logged], spans: &Spans) {
        let mut by_id: HashMap<_, Vec<_>> = HashMap::new();
        spans
            .of_type("S3")
            .for_each(|span| by_id.entry(span.get("aws.request_id")).or_default().push(span));
        let is_exact = |request: &&Logged| match by_id
            .remove(request.request_id.as_str())
            .as_deref()
        {
            Some([span]) => {
                let seen =
                    ["aws.s3.bucket", "aws.s3.key", "aws.s3.prefix", "http.response.status_code"]
                        .map(|name| span.get(name));
                span.name == format!("s3.{}", request.operation)
                    && seen
                        == [
                            &request.bucket,
                            &request.key,
                            &request.prefix,
                            &request.status.to_string(),
                        ]
            }
            _ => false,
        };
        self.exact = log.iter().filter(is_exact).count();
        self.surplus_spans = by_id.values().map(Vec::len).sum();
    }

    fn compare_file_calls(
        &mut self,
        keys: &Keys,
        timetable: &Timetable,
        spans: &Spans,
        strace: Option<&[FileCall]>,
        records: &[Record],
    ) {
        let mut scans: HashMap<&str, Vec<&Record>> = HashMap::new();
        for record in records.iter().filter(|record| record.name.starts_with("scanner.")) {
            keys.object_in([record.path.as_str()])
                .inspect(|object| scans.entry(object).or_default().push(record));
        }
        // No witness can say whose a call is while the scanner, too, is at its object.
        let is_contested = |object: &str, time: u64| {
            scans.get(object).is_some_and(|scans| {
                scans.iter().any(|scan| (scan.start..=scan.end).contains(&time))
            })
        };
        let mut linked: HashMap<(&str, &str), u64> = HashMap::new();
        for span in spans.of_type("OS") {
            let root = spans.root(span);
            self.scanner_calls += if root.is("Scanner") { span.count() } else { 0 };
            let Some(object) = keys.object_in(paths(span)) else {
                self.unwitnessed += if root.is("S3") { span.count() } else { 0 };
                continue;
            };
            let truth = timetable.request_at(object, span.start);
            let placed = truth.filter(|request| request.request_id == root.get("aws.request_id"));
            match placed {
                Some(request) => {
                    *linked.entry((&request.request_id, &span.name)).or_default() += span.count()
                }
                None if root.is("S3") => self.wrong += span.count(),
                None => {}
            }
            if strace.is_none() && truth.is_some() {
                // A fold of background calls has one path, which says nothing of the others.
                let calls = if root.is("S3") { span.count() } else { 1 };
                self.tally(calls, is_contested(object, span.start), placed.is_some());
            }
        }
        let Some(calls) = strace else { return };
        let mut caused: Vec<_> = calls
            .iter()
            .filter_map(|call| {
                let object = keys.object_in(call.paths.iter().map(String::as_str))?;
                Some((
                    is_contested(object, call.start),
                    timetable.request_at(object, call.start)?,
                    call,
                ))
            })
            .collect();
        caused.sort_by_key(|(contested, ..)| *contested);
        for (contested, request, call) in caused {
            let left = linked
                .get_mut(&(request.request_id.as_str(), call.name.as_str()))
                .filter(|left| **left > 0);
            self.tally(1, contested, left.map(|left| *left -= 1).is_some());
        }
        // What is left was put under a request although strace saw no such call.
        self.wrong += linked.values().sum::<u64>();
    }

    fn tally(&mut self, calls: u64, contested: bool, right: bool) {
        if contested {
            self.contested += calls;
        } else {
            self.caused += calls;
            self.right += if right { calls } else { 0 };
        }
    }

    fn compare_storage(&mut self, keys: &Keys, log: &[Logged], spans: &Spans, records: &[Record]) {
        let first = log.iter().map(|request| request.start).min().unwrap_or(0);
        let during = first..log.iter().map(|request| request.end + AFTERMATH).max().unwrap_or(0);
        let mut count = |name: &str, start, on_object: bool, side: usize, calls| {
            if name.starts_with("storage.") && during.contains(&start) {
                self.storage.entry(name.into()).or_default()[usize::from(!on_object)][side] +=
                    calls;
            }
        };
        for record in records {
            count(
                &record.name,
                record.start,
                keys.object_in([record.path.as_str()]).is_some(),
                0,
                1,
            );
        }
        let on_objects = spans.of_type("OS").filter(|call| keys.object_in(paths(call)).is_some());
        let on_objects: HashSet<_> = on_objects.map(|call| &call.parent).collect();
        for span in spans.of_type("Storage") {
            count(&span.name, span.start, on_objects.contains(&span.id), 1, span.count());
        }
    }

    /// The goals that were missed.
    pub fn shortfalls(&self) -> Vec<String> {
        let goals = [
            (
                self.exact == self.requests && self.surplus_spans == 0,
                "exactly one right S3 span per request",
            ),
            (
                self.caused > 0 && self.right * 100 >= self.caused * 99,
                "99% of file calls under the right request",
            ),
            (self.wrong * 1000 <= self.caused, "at most 0.1% of file calls under a wrong request"),
            (
                self.storage.values().all(|[[own, spans], _]| own.abs_diff(*spans) * 100 <= *own),
                "Storage counts on the load's objects within 1% of MinIO's",
            ),
            (self.scanner_calls > 0, "the scanner running"),
        ];
        goals.into_iter().filter(|(met, _)| !met).map(|(_, goal)| goal.to_owned()).collect()
    }
}

impl fmt::Display for Score {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = |part: u64| part as f64 * 100.0 / self.caused.max(1) as f64;
        writeln!(
            out,
            "requests with exactly one right S3 span  {} of {}",
            self.exact, self.requests
        )?;
        writeln!(out, "S3 spans for no request                  {}", self.surplus_spans)?;
        writeln!(out, "file calls that requests caused          {}", self.caused)?;
        writeln!(
            out,
            "  under the right request                {} ({:.3}%)",
            self.right,
            share(self.right)
        )?;
        writeln!(
            out,
            "  under a wrong request                  {} ({:.3}%)",
            self.wrong,
            share(self.wrong)
        )?;
        writeln!(out, "linked calls whose path names no object  {}", self.unwitnessed)?;
        writeln!(out, "calls left out: scanner at their object  {}", self.contested)?;
        writeln!(out, "file calls of the scanner                {}", self.scanner_calls)?;
        writeln!(out, "MinIO's own trace / Borehole   on the load's objects   on other files")?;
        for (name, [[own, spans], [other_own, other_spans]]) in &self.storage {
            writeln!(out, "{name:<34} {own:>7} / {spans:<7} {other_own:>9} / {other_spans}")?;
        }
        writeln!(out, "{}", self.closing_line)
    }
}
