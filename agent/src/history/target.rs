//! The history's part in routing a trace, on the capture thread.

use std::{sync::Arc, time::Duration};

use borehole_engine::sample::{TokenBucket, row_of};
use borehole_model::{
    loss::Loss,
    request_row::RequestRow,
    sampling,
    span::{Attr, Trace},
};

use super::{HistoryConfig, HistorySink};
use crate::{
    config::{Target, recorded_settings},
    control::HistoryStatus,
};

/// Without a limit, a storm of errors would push the traces of every earlier incident out.
const MAX_SLOW_OR_FAILED_PER_SECOND: u32 = 50;

pub struct HistoryTarget {
    pub sink: Arc<HistorySink>,
    /// Absent while it is off.
    target: Option<Target>,
    /// For requests, and for other traces such as stuck calls.
    allowances: [TokenBucket; 2],
}

impl HistoryTarget {
    pub fn new(sink: Arc<HistorySink>) -> Self {
        Self { sink, target: None, allowances: Default::default() }
    }

    pub fn change(&mut self, targets: &[Target]) {
        self.target = targets.iter().find(|target| target.history.is_some()).cloned();
        self.sink.set(self.target.as_ref().map(|target| {
            let shown = target.history.clone().unwrap_or_default();
            HistoryConfig {
                slow: target.sampler.slow_threshold(),
                added: target.resource.clone(),
                settings: recorded_settings(shown, target.redaction.hides_any()).collect(),
            }
        }));
    }

    pub fn row_of<'a>(&'a self, trace: &'a Trace) -> Option<RequestRow<'a>> {
        let target = self.target.as_ref()?;
        row_of(trace, &target.sampler, &target.redaction, &target.tenants)
    }

    /// Whether there is room for a trace that the sampler has chosen. The sample always has room.
    pub fn admits(&mut self, kept: &Trace) -> bool {
        let root = &kept.spans[0];
        // A callee's part goes by its root.
        let is_own = root.parent.is_none() || kept.origin.caller.is_some();
        let is_extra = is_own
            && root.attributes.text(Attr::KeptFor).is_some()
            && sampling::weight(kept).is_none();
        let allowance = &mut self.allowances[usize::from(!kept.is_request())];
        // Slow requests come in the order of their ends, and not of their starts.
        let end =
            kept.origin.began.after(Duration::from_nanos(root.end.saturating_sub(root.start)));
        let has_room = !is_extra || allowance.take(MAX_SLOW_OR_FAILED_PER_SECOND, end);
        self.sink.losses.add(Loss::HistoryCapped, (!has_room).into());
        has_room
    }

    pub fn status(&self) -> Option<HistoryStatus> {
        self.target.as_ref().map(|_| self.sink.disk.status())
    }
}
