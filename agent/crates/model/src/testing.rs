//! Helpers for the tests of every crate.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use crate::{
    span::{Attributes, Origin, Span, SpanKind, Trace},
    trace_type::TraceType,
};

/// Makes a property test run the same cases every time.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

impl Trace {
    /// Spans of these types, each the parent of the next, with ids from 1.
    pub fn chain(types: &[TraceType]) -> Self {
        let span = |(id, trace_type): (u64, &TraceType)| Span {
            id: id.into(),
            parent: (id > 1).then(|| (id - 1).into()),
            name: trace_type.name().into(),
            trace_type: *trace_type,
            kind: if id == 1 { SpanKind::Server } else { SpanKind::Internal },
            start: 0,
            end: 1,
            failed: false,
            attributes: Attributes::default(),
            links: Vec::new(),
            drive_length: None,
            hop: None,
        };
        Self {
            id: 1.into(),
            resource: Arc::default(),
            spans: (1..).zip(types).map(span).collect(),
            state: String::new(),
            origin: Origin::default(),
        }
    }
}
