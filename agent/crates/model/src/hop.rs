//! A call from one process to another, named so that both ends agree with nothing added to it.
//! Agents of different releases exchange these values, so how they are derived must not change.

use std::net::SocketAddr;

use opentelemetry::trace::{SpanId, TraceId};
use sha2::{Digest, Sha256};

/// Names one call. Its lowest bit is set for the report that the call is stuck.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HopKey(pub u64);

/// Names a callee as its callers know it, which tells whose agent has to hear of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Callee(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub key: HopKey,
    pub callee: Callee,
}

pub fn digest(parts: &[&[u8]]) -> u64 {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u32).to_le_bytes());
        hash.update(part);
    }
    hash.finalize().iter().take(8).fold(0, |value, byte| value << 8 | u64::from(*byte))
}

impl HopKey {
    pub fn of(ids: &[u8], numbers: &[u64]) -> Self {
        let numbers: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        Self(digest(&[ids, &numbers]) & !1)
    }

    /// The trace and the span that the callee's half gets when it cannot be joined.
    pub fn fallback(self) -> (TraceId, SpanId) {
        let call = self.0 & !1;
        let trace = u128::from(call | 1) << 64 | u128::from(digest(&[&call.to_le_bytes()]));
        (trace.into(), (self.0 | 2).into())
    }

    /// The value by which that trace is sampled.
    pub fn random(self) -> u64 {
        u128::from_be_bytes(self.fallback().0.to_bytes()) as u64 & borehole_common::policy::RANDOM
    }
}

impl Callee {
    pub fn named(name: &[u8]) -> Self {
        Self(digest(&[name]))
    }

    pub fn at(address: SocketAddr) -> Self {
        Self::named(address.to_string().as_bytes())
    }
}

impl Hop {
    /// An HTTP/1 request in plain text. `past_head` is the TCP sequence number just past its head.
    pub fn of_request(client_port: u16, server: SocketAddr, past_head: u32) -> Self {
        let key = HopKey::of(b"http", &[client_port.into(), past_head.into()]);
        Self { key, callee: Callee::at(server) }
    }

    /// Joins the two reports that this call is stuck, apart from the call itself.
    pub fn of_report(self) -> Self {
        Self { key: HopKey(self.key.0 | 1), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The values are those of Python's hashlib over the same bytes.
    #[test]
    fn every_release_derives_the_same_values() {
        let key = HopKey::of(b"id", &[7]);
        assert_eq!(
            (key.0, Callee::named(b"node:9000").0),
            (0x9796_9127_a9e8_e992, 0x1a54_5e98_1344_6804)
        );
        assert_eq!(key.fallback().0.to_string(), "97969127a9e8e993d7340ac9f8c57c89");
    }
}
