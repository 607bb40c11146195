//! Compares the spans with the witnesses.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use super::{
    keys::{Keys, object_of},
    witness::{FileCall, Record},
};
use crate::{
    minio::Logged,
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
    /// File calls under a request whose path names no object, such as a bucket's folder.
    pub unwitnessed: u64,
    pub scanner_calls: u64,
    /// By name: how many MinIO reported, and how many spans there are, while the load ran.
    pub storage: BTreeMap<String, [u64; 2]>,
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
        score.compare_file_calls(log, spans, strace);
        score.compare_storage(log, spans, records);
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

    fn compare_file_calls(&mut self, log: &[Logged], spans: &Spans, strace: Option<&[FileCall]>) {
        let (mut keys, timetable) = (Keys::new(log), Timetable::new(log));
        match strace {
            Some(calls) => calls.iter().for_each(|call| {
                keys.learn_rename(&call.paths[0], &call.paths[call.paths.len() - 1])
            }),
            None => {
                spans.of_type("OS").map(paths).for_each(|[from, to]| keys.learn_rename(from, to))
            }
        }
        let mut linked: HashMap<(&str, &str), u64> = HashMap::new();
        for span in spans.of_type("OS") {
            let root = spans.root(span);
            let truth =
                keys.object_in(paths(span)).map(|object| timetable.request_at(object, span.start));
            self.scanner_calls += if root.is("Scanner") { span.count() } else { 0 };
            if strace.is_none() && truth.flatten().is_some() {
                self.caused += span.count();
            }
            match truth {
                _ if !root.is("S3") => {}
                None => self.unwitnessed += span.count(),
                Some(Some(request)) if request.request_id == root.get("aws.request_id") => {
                    *linked.entry((&request.request_id, &span.name)).or_default() += span.count();
                }
                Some(_) => self.wrong += span.count(),
            }
        }
        let Some(calls) = strace else { return self.right = linked.values().sum() };
        for call in calls {
            let object = keys.object_in(call.paths.iter().map(String::as_str));
            let Some(request) = object.and_then(|object| timetable.request_at(object, call.start))
            else {
                continue;
            };
            self.caused += 1;
            if let Some(left @ 1..) =
                linked.get_mut(&(request.request_id.as_str(), call.name.as_str()))
            {
                *left -= 1;
                self.right += 1;
            }
        }
        // What is left was put under a request although strace saw no such call.
        self.wrong += linked.values().sum::<u64>();
    }

    fn compare_storage(&mut self, log: &[Logged], spans: &Spans, records: &[Record]) {
        let first = log.iter().map(|request| request.start).min().unwrap_or(0);
        let during = first..log.iter().map(|request| request.end + AFTERMATH).max().unwrap_or(0);
        for record in records
            .iter()
            .filter(|record| record.name.starts_with("storage.") && during.contains(&record.start))
        {
            self.storage.entry(record.name.clone()).or_default()[0] += 1;
        }
        for span in spans.of_type("Storage").filter(|span| during.contains(&span.start)) {
            self.storage.entry(span.name.clone()).or_default()[1] += span.count();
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
        writeln!(out, "file calls of the scanner                {}", self.scanner_calls)?;
        writeln!(out, "{:<32} {:>14} {:>9}", "", "mc admin trace", "borehole")?;
        for (name, [own, spans]) in &self.storage {
            writeln!(out, "{name:<32} {own:>14} {spans:>9}")?;
        }
        writeln!(out, "{}", self.closing_line)
    }
}
