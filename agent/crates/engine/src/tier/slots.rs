//! Where each period's slot lies, and how long it has to be to hold the wanted share of requests.

use std::{str::FromStr, time::Duration};

use borehole_common::tier::{Starts, Window};
use borehole_model::{
    hop::digest,
    sampling::Rate,
    text,
    time::{KernelTime, Moment},
};

/// Even at rate 0 there are slots of this length, for the estimates of the drives' metrics.
const MIN_LENGTH: Duration = Duration::from_millis(10);
/// Slots are pooled until they and their reference windows have had this many requests.
const MIN_STARTS: u64 = 40;
/// Probes cannot slow a server by more than this. A larger difference is a burst of traffic.
const MAX_SLOWDOWN: u64 = 4;
/// The estimate of the slowdown is the mean of about this many samples.
const MAX_SAMPLES: f64 = 64.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlotPeriod(pub Duration);

impl SlotPeriod {
    /// For an agent that is left on. Attaching, following and detaching cost the same for a slot of
    /// any length, so fewer and longer slots give the same sample for less.
    pub const ALWAYS_ON: Self = Self(Duration::from_secs(10));
}

/// A short recording needs several slots too.
impl Default for SlotPeriod {
    fn default() -> Self {
        Self(Duration::from_secs(3))
    }
}

impl FromStr for SlotPeriod {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        // Attaching and detaching take about this long together.
        let allowed = Duration::from_millis(200)..=Duration::from_secs(60);
        let period = text::duration(typed).ok().filter(|period| allowed.contains(period));
        period.map(Self).ok_or("give a time from 200ms to 60s, such as 3s")
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Slot {
    /// When to begin attaching. The slot opens once that is done.
    pub due: KernelTime,
    pub length: Duration,
    /// The share of all requests that start in slots of this length.
    pub share: f64,
    /// It is empty if there was no time for one.
    pub reference: Window,
    /// The slots before it were left out, because their time had passed.
    pub follows_missed: bool,
}

pub struct Slots {
    period: Duration,
    /// Nodes that share it have their slots at the same times. Clients cannot tell when those are.
    key: [u8; 32],
    last_number: Option<u64>,
    pooled: Starts,
    /// The mean of the slot's part of the requests in a slot and its reference window. It is a half
    /// unless a slot slows the server and its clients wait for it.
    slot_part: f64,
    samples: f64,
}

impl Slots {
    pub fn new(SlotPeriod(period): SlotPeriod, key: [u8; 32]) -> Self {
        Self {
            period,
            key,
            last_number: None,
            pooled: Starts::default(),
            slot_part: 0.5,
            samples: 1.0,
        }
    }

    /// Nanoseconds since the Unix epoch.
    fn start_of(&self, number: u64) -> u64 {
        let period = self.period.as_nanos() as u64;
        number * period + digest(&[&self.key, &number.to_le_bytes()]) % period
    }

    /// The slot after the last one. If slots were not in use, it is the first that is still to come.
    pub(super) fn next(&mut self, threshold: u64, now: Moment) -> Slot {
        let current = now.unix_nanos / self.period.as_nanos() as u64;
        let following =
            self.last_number.map(|last| last + 1).filter(|it| it.abs_diff(current) <= 1);
        let number =
            following.unwrap_or(current + u64::from(self.start_of(current) < now.unix_nanos));
        let follows_missed = self.last_number.replace(number).is_some_and(|last| number > last + 1);
        let wait = Duration::from_nanos(self.start_of(number).saturating_sub(now.unix_nanos));

        // For each request that starts outside a slot, this many start inside one in the same time.
        let pace = self.slot_part / (1.0 - self.slot_part);
        let least = MIN_LENGTH.div_duration_f64(self.period);
        let least_share = pace * least / (pace * least + 1.0 - least);
        let share = (1.0 / f64::from(Rate::weight(threshold))).max(least_share);
        let length = self.period.mul_f64(share / (share + pace * (1.0 - share)));
        let due = now.kernel.after(wait);
        let reference = wait
            .checked_sub(length)
            .map(|before| Window { start: now.kernel.after(before).0, end: due.0 });
        Slot { due, length, share, reference: reference.unwrap_or_default(), follows_missed }
    }

    /// The deep tier is not switched off for less than this.
    pub(super) fn least_gap(&self) -> Duration {
        self.period / 10
    }

    /// No slot is planned for a while.
    pub(super) fn pause(&mut self) {
        self.last_number = None;
    }

    /// Takes the requests that started in one slot, and in its reference window.
    ///
    /// The rule treats both windows alike. So traffic that does not depend on the server gives a
    /// half on average, however it comes in bursts.
    pub(super) fn add(&mut self, starts: Starts) {
        let Starts { in_slot, in_reference } = &mut self.pooled;
        (*in_slot, *in_reference) =
            (*in_slot + starts.in_slot, *in_reference + starts.in_reference);
        if *in_slot + *in_reference < MIN_STARTS {
            return;
        }
        let Starts { in_slot, in_reference } = std::mem::take(&mut self.pooled);
        if in_slot.max(in_reference) <= MAX_SLOWDOWN * in_slot.min(in_reference) {
            self.samples = (self.samples + 1.0).min(MAX_SAMPLES);
            let part = in_slot as f64 / (in_slot + in_reference) as f64;
            self.slot_part += (part - self.slot_part) / self.samples;
        }
    }
}
