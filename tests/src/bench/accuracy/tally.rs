//! Counts of what was placed rightly, wrongly and not at all, against a goal.

use std::{collections::HashMap, fmt};

use crate::{servers::minio::Logged, spans::Spans};

#[derive(Default)]
pub struct Tally {
    pub what: &'static str,
    pub all: u64,
    pub right: u64,
    pub wrong: u64,
    /// The least share that has to be right, and the most that may be wrong.
    goal: (f64, f64),
}

impl Tally {
    pub fn new(what: &'static str, least_right: f64, most_wrong: f64) -> Self {
        Self { what, goal: (least_right, most_wrong), ..Self::default() }
    }

    pub fn with_goal(self, least_right: f64, most_wrong: f64) -> Self {
        Self { goal: (least_right, most_wrong), ..self }
    }

    /// Nothing for one that was not placed.
    pub fn count(&mut self, is_right: Option<bool>) {
        self.all += 1;
        self.right += u64::from(is_right == Some(true));
        self.wrong += u64::from(is_right == Some(false));
    }

    /// Each thing that a witness saw needs one span, and a span that it did not see is wrong.
    pub fn compare(
        what: &'static str,
        witnessed: impl Iterator<Item = String>,
        spans: impl Iterator<Item = String>,
    ) -> Self {
        let (mut tally, mut counts) = (Self::new(what, 1.0, 0.0), HashMap::<_, [u64; 2]>::new());
        witnessed.for_each(|thing| counts.entry(thing).or_default()[0] += 1);
        spans.for_each(|thing| counts.entry(thing).or_default()[1] += 1);
        for (thing, [witnessed, spans]) in counts {
            if witnessed != spans {
                eprintln!("{thing}: {witnessed} witnessed, {spans} spans");
            }
            tally.all += witnessed;
            tally.right += witnessed.min(spans);
            tally.wrong += spans.saturating_sub(witnessed);
        }
        tally
    }

    pub fn of_requests(log: &[Logged], spans: &Spans) -> Self {
        let logged = log.iter().map(|it| {
            format!("s3.{} {} {} {} {}", it.operation, it.bucket, it.key, it.status, it.request_id)
        });
        let names = ["aws.s3.bucket", "aws.s3.key", "http.response.status_code", "aws.request_id"];
        let seen = spans.of_type("S3").map(|span| span.line(&names));
        Self::compare(
            "S3 requests in the client's log",
            logged.map(|line| line.trim_end().into()),
            seen,
        )
    }

    pub fn meets_goal(&self) -> bool {
        let (all, (least_right, most_wrong)) = (self.all as f64, self.goal);
        (self.all > 0 || least_right == 0.0)
            && self.right as f64 >= least_right * all
            && self.wrong as f64 <= most_wrong * all
    }
}

/// One run's tallies, and the agent's last words.
pub struct Scorecard(pub Vec<Tally>, pub String);

impl Scorecard {
    pub fn shortfalls(&self) -> Vec<String> {
        self.0.iter().filter(|tally| !tally.meets_goal()).map(|tally| tally.what.into()).collect()
    }
}

impl fmt::Display for Scorecard {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Tally { what, all, right, wrong, .. } in &self.0 {
            let share = |part: &u64| *part as f64 * 100.0 / (*all).max(1) as f64;
            writeln!(
                out,
                "{what:<48} {all:>6}: {right:>6} right ({:.2}%), {wrong} wrong ({:.2}%)",
                share(right),
                share(wrong)
            )?;
        }
        writeln!(out, "{}", self.1.lines().last().unwrap_or_default())
    }
}
