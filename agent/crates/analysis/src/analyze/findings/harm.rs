//! How badly some requests were hurt, and whether that is an incident or noise.

use std::collections::BTreeSet;

use borehole_model::humanize::{count, duration, percent};

use super::{
    Context, Severity,
    suspects::{Victim, time_lost},
};
use crate::analyze::{
    Unit,
    contrast::{Description, Population},
    time_set::{MILLISECOND, SECOND, TimeSet},
};

/// Less time than this is lost to chance on any server.
pub const ENOUGH_TIME: f64 = 0.8 * SECOND;
/// Fewer traces than this are evidence only by their own time, and not by their weights.
const ENOUGH_TRACES: usize = 5;
/// A queue absorbs a burst that is shorter than this.
const SUSTAINED: f64 = 8.0 * SECOND;
/// Victims that are further apart are in different stretches. A sample has longer gaps.
const GAPS: (f64, f64) = (1.5 * SECOND, 6.0 * SECOND);

/// Times are in nanoseconds.
#[derive(Clone, Default)]
pub struct Harm<'a> {
    /// From the exact totals if those have most of the time, and otherwise from the traces.
    pub victims: Vec<Victim<'a>>,
    /// The traces that show it.
    pub units: Vec<&'a Unit>,
    pub times: TimeSet,
    pub count: f64,
    pub lost: f64,
    /// All the time of the victims.
    pub took: f64,
    /// Their share of the requests of their operations, in those times.
    pub share: f64,
    /// There is more evidence than chance would give.
    pub is_proven: bool,
}

impl<'a> Harm<'a> {
    pub fn of(context: &Context<'a>, victims: impl IntoIterator<Item = Victim<'a>>) -> Self {
        let (traced, logged): (Vec<_>, Vec<_>) =
            victims.into_iter().partition(|it| it.unit.is_some());
        let [by_traces, by_log] = [&traced, &logged].map(|it| time_lost(it));
        let seen: f64 = traced.iter().map(|it| it.excess).sum();
        let is_sampled = traced.iter().any(|it| it.row.count > 1.0);
        let has_traces =
            seen >= ENOUGH_TIME || traced.len() >= ENOUGH_TRACES && by_traces >= ENOUGH_TIME;
        let mut units: Vec<_> = traced.iter().filter_map(|it| it.unit).collect();
        units.sort_by_key(|unit| (unit.start, unit.trace, unit.node));
        units.dedup_by_key(|unit| (unit.trace, unit.node));
        let uses_log = by_log > 0.0
            && (!has_traces || is_sampled && by_log >= by_traces / 2.0 || by_log > 1.1 * by_traces);
        let (victims, gap) = match uses_log {
            true => (logged, GAPS.0),
            false => (traced, if is_sampled { GAPS.1.max(context.slot_gap) } else { GAPS.0 }),
        };
        let times = TimeSet::new(victims.iter().map(|it| it.row.times()), gap);
        // One request can be here for several drives or links.
        let mut rows: Vec<_> =
            victims.iter().map(|it| (it.unit.map(|it| (it.trace, it.node)), it.row)).collect();
        rows.sort_by_key(|(unit, row)| (*unit, row.end, row.took as u64));
        rows.dedup_by_key(|(unit, row)| (*unit, row.end, row.took as u64, row.attributes));
        let count: f64 = rows.iter().map(|(_, row)| row.count).sum();
        let operations: BTreeSet<_> =
            victims.iter().map(|it| it.row.attributes.operation).collect();
        let beside = context
            .rows_during(&times)
            .filter(|row| operations.contains(&row.attributes.operation));
        Self {
            is_proven: has_traces || by_log >= ENOUGH_TIME,
            share: count / beside.map(|row| row.count).sum::<f64>().max(count).max(1.0),
            lost: time_lost(&victims),
            took: rows.iter().map(|(_, row)| row.took * row.count).sum(),
            victims,
            units,
            times,
            count,
        }
    }

    pub fn mean_excess(&self) -> f64 {
        self.lost / self.count.max(1.0)
    }

    /// Each lost much, or many lost something, or most lost a little for a long time.
    pub fn is_incident(&self) -> bool {
        let mean = self.mean_excess();
        self.is_proven
            && (mean >= 100.0 * MILLISECOND
                || mean >= 10.0 * MILLISECOND && self.share >= 0.1
                || self.share >= 0.2 && self.times.longest() >= SUSTAINED)
    }

    /// Whether it is more than a burst. It also is if it takes up most of a short recording.
    pub fn is_sustained(&self, context: &Context) -> bool {
        self.times.longest() >= SUSTAINED.min(context.length() / 2.0)
            || self.mean_excess() >= 250.0 * MILLISECOND
    }

    pub fn severity(&self) -> Severity {
        let is_grave =
            self.mean_excess() >= SECOND && self.share >= 0.25 && self.lost >= 10.0 * SECOND;
        if is_grave { Severity::Critical } else { Severity::Warning }
    }

    /// The share of the lost time that these victims have.
    pub fn share_where(&self, holds: impl Fn(&Victim) -> bool) -> f64 {
        self.victims.iter().filter(|it| holds(it)).map(Victim::lost).sum::<f64>()
            / self.lost.max(1.0)
    }

    pub fn population(&self, context: &Context<'a>) -> Population<'a> {
        self.victims.iter().map(|it| (context.values(&it.row), it.lost())).collect()
    }

    /// What the victims share that the other requests of their time do not.
    pub fn description(&self, context: &Context<'a>) -> Description<'a> {
        let others = context.rows_during(&self.times).filter(|row| !row.is_service);
        self.population(context)
            .contrast(&others.map(|row| (context.values(row), row.count)).collect())
    }

    /// Such as `120 s3.PutObject requests`. An estimate has a `~`.
    pub fn counted(&self, description: &Description) -> String {
        let is_estimate = self.victims.iter().any(|it| it.row.count > f64::from(it.row.kept));
        let (number, mark) = (self.count.round() as u64, if is_estimate { "~" } else { "" });
        format!(
            "{mark}{} {}",
            count(number),
            description.in_words(if number == 1 { "request" } else { "requests" })
        )
    }

    /// Their number, and what they share. A description goes by the time lost, so one very slow
    /// request can decide it. Here it must also be true of most of them.
    pub fn counted_and_described(&self, context: &Context<'a>) -> String {
        let by_count: Population =
            self.victims.iter().map(|it| (context.values(&it.row), it.row.count)).collect();
        let (common, mut description) = (by_count.common(), self.description(context));
        description.0.retain(|term| common.contains(term));
        self.counted(&description)
    }

    /// Who was hurt, and how badly.
    pub fn in_words(&self, context: &Context<'a>) -> String {
        if self.victims.is_empty() {
            return String::new();
        }
        format!(
            "{} took {} on average, and lost {} of that to this.",
            self.counted_and_described(context),
            duration((self.took / self.count) as u64),
            percent(self.lost.min(self.took), self.took)
        )
    }
}
