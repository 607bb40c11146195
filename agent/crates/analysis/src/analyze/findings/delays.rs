//! Causes that time budgets and stalls show: a lack of CPU, pauses, queues, unread sockets and name servers.

use borehole_model::humanize::{duration, percent};
use serde_json::json;

use super::{Cause, MILLISECOND, SECOND, Suspicion, counted_requests, grouped, kept_total, total};
use crate::analyze::{
    Analysis, Unit,
    delays::{Delay, Delays},
};

/// A request was held up if it lost this share of its time, and its cause's least.
const SHARE: f64 = 0.5;
const ENOUGH_TIME: f64 = SECOND;
/// From this share of the wait for a CPU on, the limit is named. A host that is merely busy is
/// blamed only if the wait is the second share of all the time of its requests.
const CPU_SHARES: (f64, f64) = (1.0 / 3.0, 1.0 / 3.0);

struct Rule {
    cause: Cause,
    delay: fn(Delays) -> Delay,
    least: f64,
}

const RULES: [Rule; 5] = [
    Rule { cause: Cause::Cpu, delay: |it| it.for_cpu, least: 50.0 * MILLISECOND },
    Rule { cause: Cause::RuntimePause, delay: |it| it.pause, least: 50.0 * MILLISECOND },
    Rule { cause: Cause::Queue, delay: |it| it.queue, least: 100.0 * MILLISECOND },
    Rule { cause: Cause::ServerStall, delay: |it| it.unread, least: 100.0 * MILLISECOND },
    Rule { cause: Cause::Dns, delay: |it| it.lookup, least: 100.0 * MILLISECOND },
];

impl Rule {
    fn delay_of(&self, analysis: &Analysis, unit: &Unit) -> Delay {
        let mut delay = (self.delay)(analysis.delays_of(unit));
        delay.time = delay.time.min(unit.took as f32);
        delay
    }

    fn holds_up(&self, analysis: &Analysis, unit: &Unit) -> bool {
        unit.took as f64 >= self.least
            && f64::from(self.delay_of(analysis, unit).time)
                >= self.least.max(SHARE * unit.took as f64)
    }

    fn suspect<'a>(&self, analysis: &'a Analysis, victims: Vec<&'a Unit>) -> Option<Suspicion<'a>> {
        let lost = |unit: &Unit| self.delay_of(analysis, unit).time;
        let (waited, blamed) = (total(&victims, lost), self.delay_of(analysis, victims[0]).blamed);
        let subject =
            Some(&analysis.labels[blamed]).filter(|it| !it.is_empty()).unwrap_or("(redacted)");
        let throttled = total(&victims, |unit| analysis.delays_of(unit).throttled);
        let is_common = || {
            let on_host = analysis.requests().filter(|unit| unit.host == victims[0].host);
            let all: f64 = on_host.map(|unit| unit.took as f64 * f64::from(unit.weight)).sum();
            waited >= CPU_SHARES.1 * all
        };
        let (claim, what) = match self.cause {
            _ if kept_total(&victims, lost) < ENOUGH_TIME => return None,
            Cause::Cpu if throttled >= CPU_SHARES.0 * waited => (
                format!("The server on {subject} is throttled by its cgroup's CPU limit"),
                "for a CPU",
            ),
            Cause::Cpu if is_common() => {
                (format!("The server on {subject} is short of CPU"), "for one")
            }
            Cause::RuntimePause => (
                format!(
                    "The runtime of {subject} stops the whole server, as it does to collect garbage"
                ),
                "for it to go on",
            ),
            Cause::Queue => {
                (format!("The RPC server on {subject} has no handler free"), "in its queue")
            }
            Cause::ServerStall => (
                format!(
                    "The server on {subject} left requests unread, as when it is stopped or has no thread free"
                ),
                "in their sockets",
            ),
            Cause::Dns => {
                (format!("The name server {subject}, or the way to it, is slow"), "for its answers")
            }
            _ => return None,
        };
        let longest = victims.iter().map(|unit| lost(unit)).fold(0.0, f32::max) as u64;
        let mut figures = json!({ "longest_wait_ns": longest });
        if self.cause == Cause::Cpu {
            figures["throttled_ns"] = (throttled as u64).into();
        }
        Some(Suspicion {
            cause: self.cause,
            subject: subject.into(),
            sentence: format!(
                "{claim}: {} waited {} {what}, {} of their time, and up to {} each.",
                counted_requests(&victims),
                duration(waited as u64),
                percent(waited, total(&victims, |unit| unit.took as f32)),
                duration(longest)
            ),
            figures,
            victims,
            time_lost: waited,
            example: None,
        })
    }
}

/// A wait for a CPU is left out: other work may be the cause of that.
pub fn holds_up(analysis: &Analysis, unit: &Unit) -> bool {
    RULES[1..].iter().any(|rule| rule.holds_up(analysis, unit))
}

pub fn long(analysis: &Analysis) -> Vec<Suspicion<'_>> {
    let by_rule = |rule: &Rule| {
        let victims = analysis.requests().filter(|unit| rule.holds_up(analysis, unit)).collect();
        let groups = grouped(victims, |unit| rule.delay_of(analysis, unit).blamed).into_iter();
        groups.filter_map(|victims| rule.suspect(analysis, victims)).collect::<Vec<_>>()
    };
    RULES.iter().flat_map(by_rule).collect()
}
