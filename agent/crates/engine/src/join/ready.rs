//! A trace that has waited for all that it can wait for.

use borehole_model::{
    event::Draw,
    hop::HopKey,
    span::{Attr, Link, SpanId, Trace, TraceId, Value},
};

use super::{Ruling, Skew, TargetId, Verdict};

/// What became of a call that other traces link to.
#[derive(Clone)]
pub struct Fate {
    pub span: SpanId,
    /// The targets that sampled it, and its trace in each.
    pub traces: Vec<(TargetId, TraceId)>,
}

pub struct Ready {
    pub trace: Trace,
    /// The id that its root had when it was linked to.
    pub linked_as: SpanId,
    /// How far its times have been moved.
    pub shift: i64,
    verdict: Option<Verdict>,
    fates: Vec<(Link, Fate)>,
}

impl Ready {
    pub fn alone(trace: Trace) -> Self {
        Self { linked_as: trace.spans[0].id, trace, shift: 0, verdict: None, fates: Vec::new() }
    }

    /// With the ids and the sampling that the caller's side can work out too, for its link.
    pub(super) fn unjoined(trace: Trace, key: HopKey) -> Self {
        let mut ready = Self::alone(trace);
        let (trace, (id, root)) = (&mut ready.trace, key.fallback());
        let draw = trace.origin.draw;
        (trace.id, trace.origin.draw) = (id, Draw(draw.0 ^ draw.random() | key.random()));
        trace.spans[0].id = root;
        for span in trace.spans.iter_mut().filter(|span| span.parent == Some(ready.linked_as)) {
            span.parent = Some(root);
        }
        ready
    }

    /// Moves it to the caller's clock if the difference is certain, and would put it outside the call.
    pub(super) fn decided(trace: Trace, verdict: Verdict, skew: Skew) -> Self {
        let mut ready = Self::alone(trace);
        let (root, shift) = (&mut ready.trace.spans[0], verdict.shift.saturating_sub(skew.ahead));
        let is_outside = root.start < verdict.times[0] || root.end > verdict.times[1];
        if is_outside && shift.unsigned_abs() > skew.error && !verdict.adoptions.is_empty() {
            root.attributes.set(Attr::ClockSkew, Value::Signed(shift.saturating_neg()));
            for time in ready.trace.spans.iter_mut().flat_map(|it| [&mut it.start, &mut it.end]) {
                *time = time.saturating_add_signed(shift);
            }
            ready.shift = shift;
        }
        Self { verdict: Some(verdict), ..ready }
    }

    pub(super) fn shared(trace: Trace, fates: Vec<(Link, Fate)>) -> Self {
        Self { fates, ..Self::alone(trace) }
    }

    pub fn ruling(&self, target: TargetId) -> Ruling {
        fn own<T: Copy>(all: &[(TargetId, T)], target: TargetId) -> Option<T> {
            all.iter().find(|(owner, _)| *owner == target).map(|(_, it)| *it)
        }
        let as_kept = |(link, fate): &(Link, Fate)| {
            Some(Link { trace: own(&fate.traces, target)?, span: fate.span, ..*link })
        };
        match self.verdict.as_ref().filter(|verdict| verdict.judges.contains(&target)) {
            Some(it) => own(&it.adoptions, target).map_or(Ruling::Declined, Ruling::Adopted),
            None if self.fates.is_empty() => Ruling::Open,
            None => Ruling::Serves(self.fates.iter().filter_map(as_kept).collect()),
        }
    }
}
