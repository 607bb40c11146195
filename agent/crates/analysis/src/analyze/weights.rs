//! How many spans each kept span stands for: the inverse of its chance of being kept.
//!
//! That chance is the rate in its `tracestate`, or 1 if its trace was slow or failed and the
//! recorder keeps all of those. A trace that was both sampled and slow still has the chance 1.

use std::time::Duration;

use borehole_model::{
    sampling::{Rate, Rule, is_timed, slow_call},
    span::{Attr, Evidence},
    text::{self, switch},
};
use borehole_otlp::recording::notes::setting;

use super::{load::FileFacts, store::Span, tree::Tree};

/// What a recording's notes say of its sampling. The default is a file with no notes.
#[derive(Default)]
struct Recorder {
    rate: Option<Rate>,
    rules: Vec<Rule>,
    /// Every trace with a span of this length was kept.
    slow: Option<Duration>,
    keeps_errors: bool,
    follows_callers: bool,
}

impl Recorder {
    fn of(file: &FileFacts) -> Self {
        let value = |key: &str| file.settings.get(key).map(String::as_str);
        let is_on = |key| value(key).map(|typed| switch(typed) == Ok(true));
        let times = [setting::KEEP_SLOW, setting::STUCK_AFTER].into_iter().filter_map(value);
        let rules = value(setting::SPAN_SAMPLING).into_iter().flat_map(text::items);
        Self {
            rate: value(setting::SAMPLE_RATE).and_then(|typed| typed.parse().ok()),
            rules: rules.filter_map(|typed| typed.parse().ok()).collect(),
            slow: times.filter_map(|typed| text::duration(typed).ok()).min(),
            keeps_errors: is_on(setting::KEEP_ERRORS) == Some(true),
            follows_callers: is_on(setting::APPLICATION_AWARE) == Some(true)
                && is_on(setting::FOLLOW_CALLER) != Some(false),
        }
    }

    fn rule_for(&self, name: &str) -> Option<Rate> {
        self.rules.iter().find(|rule| rule.matches(name)).map(|rule| rule.rate)
    }

    /// Not every stored recording marks such traces, so they are also told by the settings.
    fn always_keeps(&self, span: &Span) -> bool {
        let is_slow = |slow| {
            Duration::from_nanos(span.number(Attr::Slowest).unwrap_or(span.took)) >= slow
                && is_timed(span.name, span.trace_type(), span.served || span.outgoing)
        };
        self.slow.is_some_and(is_slow) || self.keeps_errors && span.failed
    }

    fn followed(&self, span: &Span) -> bool {
        self.follows_callers && span.text(Attr::Evidence) == Some(Evidence::Wire.name())
    }
}

/// Whether a file was recorded at rate 0.
pub fn has_no_sample(file: &FileFacts) -> bool {
    Recorder::of(file).rate.is_some_and(|rate| rate.share == 0.0)
}

#[derive(Clone, Copy)]
pub struct Weight {
    pub of_span: f32,
    /// A slow trace that was not sampled has only its long and its failed calls. So the other
    /// calls of all slow traces are estimated from those that were sampled too.
    of_short_call: f32,
    long_call: Duration,
    keeps_failed_calls: bool,
}

impl Weight {
    /// The weight of one of the span's file calls, which took `nanoseconds`.
    pub fn of_call(self, nanoseconds: u64, failed: bool) -> f32 {
        let is_always_reported = Duration::from_nanos(nanoseconds) >= self.long_call
            || failed && self.keeps_failed_calls;
        if is_always_reported { self.of_span } else { self.of_short_call }
    }
}

/// What a span takes over from its parent.
#[derive(Clone, Copy, Default)]
struct Chance {
    /// The weight that its rate gives it, if a rate kept it.
    by_rate: Option<f32>,
    is_certain: bool,
    is_followed: bool,
}

/// The sampling of each file of an analysis.
pub struct Sampling(Vec<Recorder>);

impl Sampling {
    pub fn new(files: &[FileFacts]) -> Self {
        Self(files.iter().map(Recorder::of).collect())
    }

    /// The largest weight that the settings can give to spans of this name. It is infinite at rate 0.
    pub fn max_weight(&self, name: &str) -> f64 {
        let rates = self.0.iter().filter_map(|it| it.rule_for(name).or(it.rate));
        rates.map(|rate| Rate::weight(rate.threshold).into()).fold(1.0, f64::max)
    }

    /// The same, for spans that failed.
    pub fn max_error_weight(&self, name: &str) -> f64 {
        if self.0.iter().all(|it| it.keeps_errors) { 1.0 } else { self.max_weight(name) }
    }

    /// Whether its caller, and not the recorder, chose to keep this request.
    pub fn followed(&self, span: &Span) -> bool {
        self.0[span.file as usize].followed(span)
    }

    /// The weight of each node.
    pub fn weights(&self, tree: &Tree) -> Vec<Weight> {
        let recorder = |span: &Span| &self.0[span.file as usize];
        // An application's spans were sampled by the application.
        let parent_of =
            |index: usize| tree.0[index].parent.filter(|parent| tree[*parent].type_index.is_some());
        // Each process's part of a trace is judged by itself.
        let local_parent = |index: usize| {
            parent_of(index).filter(|parent| tree[*parent].resource == tree[index].resource)
        };
        let mut chances = vec![Chance::default(); tree.0.len()];
        for (index, node) in tree.0.iter().enumerate().rev() {
            let span = &node.span;
            let is_marked = || local_parent(index).is_none() && span.text(Attr::KeptFor).is_some();
            if chances[index].is_certain || recorder(span).always_keeps(span) || is_marked() {
                chances[local_parent(index).unwrap_or(index)].is_certain = true;
            }
        }
        let weigh = |index: usize| {
            let (span, parent) = (&tree[index], parent_of(index));
            let (recorder, above) = (recorder(span), parent.map(|parent| chances[parent]));
            let mut chance = above.unwrap_or_else(|| Chance {
                is_followed: recorder.followed(span),
                ..Chance::default()
            });
            if local_parent(index).is_none() {
                chance.by_rate = span.rate_weight.or(chance.by_rate);
                chance.is_certain |= chances[index].is_certain;
            }
            // A rule replaces the rate for an inner span, whose `tracestate` is still the root's.
            let is_inner = parent.is_some() || chance.by_rate.is_none() && !chance.is_followed;
            if let Some(rate) = recorder.rule_for(span.name)
                && is_inner
                && !chance.is_certain
            {
                chance.by_rate = Some(Rate::weight(rate.threshold)).filter(|it| it.is_finite());
            }
            chances[index] = chance;
            let of_span = if chance.is_certain { 1.0 } else { chance.by_rate.unwrap_or(1.0) };
            let has_sample = recorder.rate.is_some_and(|it| it.share > 0.0 && it.share < 1.0);
            let of_short_call = match chance.by_rate {
                Some(weight) if recorder.rate.is_some() => weight,
                None if chance.is_certain && has_sample && !chance.is_followed => 0.0,
                _ => of_span,
            };
            Weight {
                of_span,
                of_short_call,
                long_call: recorder.slow.map_or(Duration::MAX, slow_call),
                keeps_failed_calls: recorder.keeps_errors,
            }
        };
        (0..tree.0.len()).map(weigh).collect()
    }
}
