//! Finds the highest sample rate at which the agent stays within a budget of CPU.

use std::str::FromStr;

use borehole_model::{sampling::Rate, text};

/// Some traces still come when the cost that no rate changes is over the budget by itself.
const LOWEST_CEILING: f64 = 0.0001;
/// The share of the budget to aim at, and that below which the rate rises again.
const AIM: f64 = 0.85;
const SLACK: f64 = 0.7;
const FASTEST_RISE: f64 = 2.0;

/// In cores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuBudget(pub f64);

impl FromStr for CpuBudget {
    type Err = &'static str;

    fn from_str(typed: &str) -> Result<Self, Self::Err> {
        let typed = text::unquote(typed).to_ascii_lowercase();
        let with_unit = [('%', 100.0), ('m', 1000.0)]
            .into_iter()
            .find_map(|(unit, whole)| Some((typed.strip_suffix(unit)?, whole)));
        let (number, whole) = with_unit.unwrap_or((&typed, 1.0));
        let cores = number.trim().parse::<f64>().ok().map(|number| number / whole);
        let cores = cores.filter(|cores| (0.001..=4.0).contains(cores));
        cores
            .map(Self)
            .ok_or("give a share of one core from 0.1% to 400%, such as 20%, 0.2 or 200m")
    }
}

pub struct AdaptiveRate {
    budget: CpuBudget,
    /// No rate is higher than this.
    pub ceiling: Rate,
}

impl AdaptiveRate {
    pub fn new(budget: CpuBudget) -> Self {
        Self { budget, ceiling: Rate::new(1.0) }
    }

    /// Takes the cores that were used lately, and the highest rate that is asked for. Returns
    /// whether the ceiling has moved.
    pub fn adjust(&mut self, used: f64, asked: f64) -> bool {
        let (load, rate) = (used / self.budget.0, self.ceiling.share.min(asked));
        let next = match load {
            _ if load > 1.0 => (rate * AIM / load).max(LOWEST_CEILING),
            _ if load < SLACK => self.ceiling.share * (AIM / load).min(FASTEST_RISE),
            _ => self.ceiling.share,
        };
        let next = Rate::new(if next >= asked { 1.0 } else { next });
        std::mem::replace(&mut self.ceiling, next) != next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_reads_as_people_type_it() {
        assert_eq!(["20%", " \"0.2\"", "200M", "20 %"].map(str::parse), [Ok(CpuBudget(0.2)); 4]);
        assert!(
            ["", "0", "20", "-1%", "NaN", "0,2"].iter().all(|it| it.parse::<CpuBudget>().is_err())
        );
    }

    #[test]
    fn the_rate_settles_within_the_budget_and_comes_back() {
        let mut adaptive_rate = AdaptiveRate::new(CpuBudget(0.1));
        let mut run = |cost: fn(f64) -> f64| {
            let moves = (0..30)
                .filter(|_| adaptive_rate.adjust(cost(adaptive_rate.ceiling.share.min(0.5)), 0.5));
            (moves.count(), adaptive_rate.ceiling.share)
        };
        let (moves, rate) = run(|rate| 0.02 + 2.0 * rate);
        assert!(moves < 4 && (0.025..=0.04).contains(&rate), "{moves} moves, to {rate}");
        assert_eq!(run(|_| 0.3).1, LOWEST_CEILING);
        assert_eq!(run(|_| 0.0).1, 1.0);
    }
}
