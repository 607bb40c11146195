//! `--max-cpu`: measures the agent's own CPU time, and holds its targets' rates down to suit.

use std::time::{Duration, Instant};

use borehole_engine::sample::{AdaptiveRate, CpuBudget, Sampler};
use borehole_probe::clock::own_cpu_time;

use crate::config::Target;

/// Long enough for the traces that began at the rate before to have been exported.
const PERIOD: Duration = Duration::from_secs(2);

pub struct Throttle {
    adaptive_rate: AdaptiveRate,
    last_look: (Instant, Duration),
}

fn look() -> (Instant, Duration) {
    (Instant::now(), own_cpu_time())
}

impl Throttle {
    pub fn new(budget: CpuBudget) -> Self {
        Self { adaptive_rate: AdaptiveRate::new(budget), last_look: look() }
    }

    pub fn ceiling(&self) -> Option<f64> {
        Some(self.adaptive_rate.ceiling.share).filter(|share| *share < 1.0)
    }

    /// Leaves out of the account what has just been spent once, such as on reading a server's program.
    pub fn restart(&mut self) {
        self.last_look = look();
    }

    /// Returns whether the targets have to be applied again.
    pub fn adjust<'a>(&mut self, targets: impl Iterator<Item = &'a Target>) -> bool {
        if self.last_look.0.elapsed() < PERIOD {
            return false;
        }
        let (before, was_held) =
            (std::mem::replace(&mut self.last_look, look()), self.ceiling().is_some());
        let used = (self.last_look.1 - before.1).div_duration_f64(self.last_look.0 - before.0);
        let rates =
            targets.filter(|target| target.enabled).map(|target| target.sampler.highest_rate());
        let has_moved = self.adaptive_rate.adjust(used, rates.fold(0.0, f64::max));
        match (was_held, self.ceiling().is_some()) {
            (false, true) => log::warn!(
                "over --max-cpu at {:.1}% of a core, so fewer traces are kept",
                used * 100.0
            ),
            (true, false) => log::info!("within --max-cpu again, at the full sample rate"),
            _ => {}
        }
        has_moved
    }

    pub fn hold_down(&self, sampler: &mut Sampler) {
        sampler.hold_below(self.adaptive_rate.ceiling);
    }
}
