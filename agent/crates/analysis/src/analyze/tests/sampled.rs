//! The real sampler records known traffic, and the analysis has to give that traffic's figures.

use std::borrow::Cow;

use borehole_common::policy::{DETAILED, RANDOM};
use borehole_engine::{join::Inherited, sample::testing::sampler};
use borehole_model::{event::SamplingDecision, span::Caller};
use borehole_otlp::recording::{note_line, notes};

use super::*;
use crate::analyze::overview::Overview;

const INCIDENT: &str = "sample_rate=0.1 keep_slow=500ms keep_errors=on";

/// 6,000 uploads of 2 to 9 ms. One in 300 fails, and one in 250 waits 1.5 s for a drive.
fn traffic() -> Vec<Trace> {
    let slow = |index| if index % 250 == 7 { 1500 } else { 1 };
    let mut traces = uploads(6000, |index| [1 + index % 8, 1, slow(index), 1]);
    traces.iter_mut().step_by(300).for_each(|trace| trace.spans[0].failed = true);
    traces
}

fn sample(settings: &str, seed: u64, traces: &[Trace]) -> Vec<Trace> {
    let sampler = sampler(settings);
    let (mut random, (mut token_bucket, losses)) =
        (fastrand::Rng::with_seed(seed), Default::default());
    let keep = |trace: &Trace| {
        let mut trace = trace.clone();
        trace.origin.sampling = SamplingDecision(random.u64(..) & RANDOM | DETAILED);
        sampler.select(Cow::Owned(trace), Inherited::Open, &mut token_bucket, &losses)?.copy
    };
    traces.iter().filter_map(keep).collect()
}

/// Reads a file whose notes give these settings.
fn read(settings: &str, traces: &[Trace]) -> Analysis {
    let pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
    let setting =
        |(key, value): (&str, &str)| (format!("{}{key}", notes::SETTING), value.to_owned().into());
    let note: Vec<_> = pairs.map(setting).chain([(notes::FORMAT.into(), 1_u64.into())]).collect();
    let text = [note_line(&note).unwrap(), span_lines(traces, &[]).unwrap().concat()].concat();
    Analysis::new(load(vec![lines_of(text)]).unwrap())
}

fn overview(settings: &str, traces: &[Trace]) -> Overview {
    read(settings, traces).overview()
}

fn changes(before: &Analysis, after: &Analysis) -> Vec<String> {
    let mut overview = after.overview();
    compare::compare(&compare::Before::of(before), after, &mut overview);
    overview.changes.unwrap().sentences
}

fn recorded(settings: &str, seed: u64, traces: &[Trace]) -> Overview {
    overview(settings, &sample(settings, seed, traces))
}

/// Within four standard deviations of a sample of 600.
#[track_caller]
fn assert_near(estimate: u64, truth: u64) {
    assert!(estimate.abs_diff(truth) <= truth * 16 / 100, "{estimate} for {truth}");
}

#[track_caller]
fn assert_figures_of_traffic(overview: &Overview) {
    let figures = &overview.operations[0].figures;
    assert_near(overview.requests, 6000);
    assert_near(figures.histogram.iter().sum(), 6000);
    assert_near(overview.timeline.iter().map(|period| period.figures.count).sum(), 6000);
    assert_near(figures.kept, 640);
    assert_eq!((figures.count, figures.kept), (overview.requests, overview.kept));
    assert_eq!((figures.errors, figures.p99_ns, figures.max_ns), (20, 9 * MS, 1501 * MS));
}

#[test]
fn a_sample_gives_the_figures_of_all_the_traffic() {
    let overview = recorded(INCIDENT, 1, &traffic());
    assert_figures_of_traffic(&overview);
    overview.drives.iter().for_each(|drive| assert_near(drive.calls, 6000));
    let (finding, drive) = (&overview.findings[0], &overview.drives[0]);
    assert_eq!((&*drive.name, drive.p99_ns), ("/d2", MS));
    assert_eq!((&*finding.subject, finding.evidence.requests), ("/d2", 24));
    // What a healthy drive could have taken is not lost.
    assert!((24 * 1460..=24 * 1500).contains(&(finding.evidence.time_lost_ns / MS)));
}

#[test]
fn slow_and_failed_traces_count_once_by_their_marks_alone_or_by_the_notes_alone() {
    let mut traces = sample(INCIDENT, 2, &traffic());
    assert_figures_of_traffic(&overview("", &traces));
    traces.iter_mut().for_each(|trace| trace.spans[0].attributes.remove(Attr::KeptFor));
    assert_figures_of_traffic(&overview(INCIDENT, &traces));
}

#[test]
fn requests_in_their_callers_traces_are_weighted_too() {
    let mut traces = traffic();
    for (index, trace) in traces.iter_mut().enumerate() {
        let (sampled, state) = (Some(index % 20 == 0), "ot=th:f".into());
        trace.origin.caller = Some(Caller { trace: trace.id, span: 99.into(), sampled, state });
    }
    assert_figures_of_traffic(&recorded(&format!("{INCIDENT} follow_caller=off"), 3, &traces));
}

#[test]
fn a_rule_gives_its_spans_their_own_weight() {
    for rule in ["fdatasync:0.5", "PutObject:0.5"] {
        let overview = recorded(&format!("sample_rate=0.1 span_sampling={rule}"), 4, &traffic());
        assert_near(overview.requests, 6000);
        assert_near(overview.drives.iter().map(|drive| drive.calls).sum(), 4 * 6000);
    }
}

#[test]
fn the_short_calls_of_slow_requests_are_estimated_from_those_that_were_sampled() {
    let mut traces = sample(INCIDENT, 5, &uploads(6000, |_| [1, 1, 600, 1]));
    // The kernel reports only the long calls of a request that is not sampled.
    for summary in traces.iter_mut().filter(|trace| trace.state.is_empty()) {
        summary.spans.retain(|span| span.end - span.start >= 25 * MS);
    }
    let overview = overview(INCIDENT, &traces);
    assert_eq!(
        (overview.requests, overview.drives[0].calls, overview.drives.len()),
        (6000, 6000, 4)
    );
    overview.drives.iter().for_each(|drive| assert_near(drive.calls, 6000));
}

#[test]
fn one_request_with_a_large_weight_is_no_finding() {
    let held = |id| {
        let mut sketch = Sketch::new(id, "s3.GetObject", S3, [0, 200]);
        sketch.set(Attr::Queued, 150 * MS).0.state = "ot=th:fd70a".into();
        sketch.0
    };
    assert_eq!(causes(vec![held(1)]), [""; 0]);
    let finding = overview("", &(1..=10).map(held).collect::<Vec<_>>()).findings.remove(0);
    assert!(finding.sentence.contains("~1,000 requests took 200.0 ms"), "{}", finding.sentence);
    assert_eq!((finding.evidence.requests, finding.evidence.kept), (1000, 10));
}

/// Only the requests, which is quicker.
fn requests(traces: Vec<Trace>) -> Vec<Trace> {
    let root = |mut trace: Trace| {
        trace.spans.truncate(1);
        trace
    };
    traces.into_iter().map(root).collect()
}

#[test]
fn sampling_is_not_taken_for_a_change_and_does_not_hide_one() {
    let mut same = requests(traffic());
    same[1].spans[0].name = "s3.DeleteObject".into();
    let recorded = |settings, seed, traces| read(settings, &sample(settings, seed, traces));
    let whole = recorded("sample_rate=1", 0, &same);
    let settings = [
        INCIDENT,
        "sample_rate=0.1 keep_slow=500ms",
        "sample_rate=0.01",
        "sample_rate=0 keep_slow=1s",
    ];
    for (seed, settings) in (0..20).zip(settings.into_iter().cycle()) {
        let sampled = recorded(settings, seed, &same);
        for changes in [changes(&whole, &sampled), changes(&sampled, &whole)] {
            assert!(changes[0].starts_with("No "), "{settings}: {changes:?}");
        }
    }
    let mut worse = requests(uploads(6000, |index| [20 + index % 8; 4]));
    worse.iter_mut().step_by(50).for_each(|trace| trace.spans[0].failed = true);
    let found = changes(&recorded(INCIDENT, 1, &same), &recorded(INCIDENT, 2, &worse));
    let says = |start: &str, words: &str| {
        found.iter().any(|it| it.starts_with(start) && it.contains(words))
    };
    assert!(
        says("s3.PutObject is", "% slower (+") && says("s3.PutObject gets errors more", ""),
        "{found:?}"
    );
}

#[test]
fn a_change_of_less_than_a_factor_of_two_is_given_in_percent_with_its_interval() {
    let [before, after] = [6, 10].map(|took| read("", &requests(uploads(600, |_| [took; 4]))));
    assert_eq!(
        changes(&before, &after),
        [
            "s3.PutObject is 57% slower (+52% to +63%): its typical time went from 7.0 ms to 11.0 ms."
        ]
    );
}

/// An upload of which nothing was seen, and the reports of a call on `/d3` that began meanwhile.
fn beside_blocked_call(
    mark: &'static str,
    upload: [u64; 2],
    call: [u64; 2],
    has_returned: bool,
) -> Vec<Trace> {
    let mut request = Sketch::new(1, "s3.PutObject", S3, upload);
    request.set(Attr::Method, "PUT").set(Attr::Incomplete, mark);
    let reports = [(2, "stuck", call[0] + 1000), (3, "parent_unseen", call[1])];
    let reports = reports.into_iter().take(1 + usize::from(has_returned)).map(|(id, mark, end)| {
        let mut report = Sketch::new(id, "os.write", Os, [call[0], end]);
        report.set(Attr::FilePath, "/d3/.minio.sys/tmp/part.1").set(Attr::Incomplete, mark);
        report.0
    });
    reports.chain([request.0]).collect()
}

#[test]
fn a_call_that_blocked_between_slots_explains_only_the_requests_that_it_fits_in() {
    let first = |traces: Vec<Trace>| {
        let found = findings::diagnose(&analysis(&[traces])).findings.remove(0);
        format!("{} {} {}", found.cause.name(), found.subject, found.evidence.requests)
    };
    assert_eq!(
        first(beside_blocked_call("summary", [0, 4000], [500, 3900], true)),
        "slow-drive /d3 1"
    );
    for upload in [[1000, 5000], [0, 3000], [0, 20_000]] {
        assert_eq!(
            first(beside_blocked_call("summary", upload, [500, 3900], true)),
            "slow-drive /d3 0"
        );
    }
    assert_eq!(first(beside_blocked_call("stuck", [0, 10_000], [500, 0], false)), "hang /d3 1");
    assert_eq!(first(beside_blocked_call("stuck", [0, 10_000], [500, 1600], true)), "hang  1");
}
