//! The last minute or two of the history, in memory, for the live findings.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use borehole_engine::tier::SlotPeriod;
use borehole_history::Class;

const MAX_AGE: Duration = Duration::from_secs(120);
const MAX_BYTES: usize = 4 << 20;
/// Each class of trace adds this many spans a second at most, which bounds the cost of a diagnosis.
const SPANS_PER_SECOND: f64 = 500.0;
/// A busy server's sampled traces come in bursts, one for each slot.
const BURST: Duration = SlotPeriod::ALWAYS_ON.0;

struct Piece {
    at: Instant,
    members: Vec<u8>,
    is_stats: bool,
}

#[derive(Default)]
pub struct Recent {
    header: Vec<u8>,
    redaction: Option<String>,
    pieces: VecDeque<Piece>,
    bytes: usize,
    /// For each class, the time until which its allowance is used up.
    paid_until: [Option<Instant>; 2],
}

impl Recent {
    /// A change of redaction forgets the rest, which has names that may now be hidden.
    pub fn set_header(&mut self, header: &[u8], settings: &[(String, String)]) {
        let redaction = settings.iter().find(|(key, _)| key == "redact").map(|it| it.1.clone());
        if redaction != self.redaction {
            *self = Self { redaction, ..Self::default() };
        }
        self.header = header.into();
    }

    pub fn add_traces(&mut self, class: Class, members: &[u8], spans: usize, now: Instant) {
        let paid_until = self.paid_until[class as usize].map_or(now, |until| until.max(now));
        if paid_until - now < BURST {
            let cost = Duration::from_secs_f64(spans as f64 / SPANS_PER_SECOND);
            self.paid_until[class as usize] = Some(paid_until + cost);
            self.push(Piece { at: now, members: members.into(), is_stats: false });
        }
    }

    pub fn add_stats(&mut self, members: &[u8], now: Instant) {
        if !members.is_empty() {
            self.push(Piece { at: now, members: members.into(), is_stats: true });
        }
    }

    fn push(&mut self, piece: Piece) {
        let now = piece.at;
        self.bytes += piece.members.len();
        self.pieces.push_back(piece);
        while let Some(oldest) =
            self.pieces.pop_front_if(|it| self.bytes > MAX_BYTES || now - it.at > MAX_AGE)
        {
            self.bytes -= oldest.members.len();
        }
    }

    /// A recording of the last `length`. Where that is too large, the oldest traces are left out first.
    pub fn recording(&self, length: Duration, max_bytes: usize) -> Option<Vec<u8>> {
        let newest_first = || self.pieces.iter().rev().take_while(|it| it.at.elapsed() <= length);
        let (stats, traces): (Vec<_>, Vec<_>) = newest_first().partition(|piece| piece.is_stats);
        let mut recording = self.header.clone();
        for piece in stats.into_iter().chain(traces) {
            if recording.len() + piece.members.len() > max_bytes {
                break;
            }
            recording.extend(&piece.members);
        }
        (recording.len() > self.header.len()).then_some(recording)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_failures_is_thinned_and_displaces_neither_statistics_nor_the_sample() {
        let (mut recent, now) = (Recent::default(), Instant::now());
        recent.add_stats(b"s", now);
        (0..100).for_each(|_| recent.add_traces(Class::SlowOrFailed, b"f", 1000, now));
        recent.add_traces(Class::Ordinary, b"o", 1000, now);
        assert_eq!(recent.recording(MAX_AGE, 100).unwrap(), b"sofffff");
        assert_eq!(recent.recording(MAX_AGE, 1).unwrap(), b"s");
    }
}
