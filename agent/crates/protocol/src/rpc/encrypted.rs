//! Encrypted calls cannot be told apart. Each burst of them stands as one, with its bytes, and
//! with the waits from a request's last byte to the next byte that came back.

use std::time::Duration;

use borehole_model::{span::Incomplete, time::KernelTime};

use super::pairing::Steps;
use crate::call::{Call, Command, Outcome, Step};

const QUIET: Duration = Duration::from_secs(1);
const MAX_BURST_DURATION: Duration = Duration::from_secs(5);
/// A request that no byte follows for this long wanted no answer.
const MAX_WAIT: Duration = Duration::from_secs(30);

struct Burst {
    number: u64,
    start: KernelTime,
    asked: Option<KernelTime>,
    outcome: Outcome,
}

#[derive(Default)]
pub struct EncryptedTraffic(Option<Box<Burst>>);

impl EncryptedTraffic {
    pub fn count(
        &mut self,
        system: Option<&'static str>,
        is_request: bool,
        bytes: u64,
        time: KernelTime,
        steps: &mut Steps,
    ) {
        let burst = self.0.get_or_insert_with(|| {
            let command =
                Command { name: "rpc.Encrypted".into(), is_stream: true, ..Command::default() };
            let number =
                steps.begin(Call { command, system, method: None, start: time, request_bytes: 0 });
            Burst {
                number,
                start: time,
                asked: None,
                outcome: Outcome::unseen(Incomplete::Encrypted, time),
            }
            .into()
        });
        let outcome = &mut burst.outcome;
        outcome.end = outcome.end.max(time);
        if is_request {
            outcome.more_request_bytes += bytes;
            burst.asked = Some(time);
            return;
        }
        outcome.response_bytes += bytes;
        if let Some(asked) = burst.asked.take() {
            let wait = time.0.saturating_sub(asked.0);
            let [turns, total, longest] = outcome.turns.unwrap_or_default();
            outcome.turns = Some([turns + 1, total + wait, longest.max(wait)]);
        }
        if time.since(burst.start) >= MAX_BURST_DURATION {
            self.finish(steps.out);
        }
    }

    pub fn tick(&mut self, now: KernelTime, out: &mut Vec<Step>) {
        let is_over = |burst: &Burst| match burst.asked {
            Some(_) => now.since(burst.start) >= MAX_WAIT,
            None => now.since(burst.outcome.end) >= QUIET,
        };
        if self.0.as_deref().is_some_and(is_over) {
            self.finish(out);
        }
    }

    pub fn finish(&mut self, out: &mut Vec<Step>) {
        out.extend(self.0.take().map(|burst| Step::Ended(burst.number, burst.outcome.into())));
    }
}
