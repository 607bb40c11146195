//! The traces that a target has chosen, on their way to its destination's queue.

use std::time::Instant;

use borehole_model::span::Trace;
use borehole_otlp::{
    encode::{Packed, Packer},
    queue::{Outlet, Progress},
};

pub enum Outbox {
    Whole(Outlet, Vec<Trace>),
    /// A collector's are encoded at once, while they are in the CPU's cache. They wait in less room, too.
    Packed(Outlet<Packed>, Packer),
}

impl From<Outlet> for Outbox {
    fn from(outlet: Outlet) -> Self {
        Self::Whole(outlet, Vec::new())
    }
}

impl Outbox {
    pub fn add(&mut self, trace: Trace) {
        match self {
            Self::Whole(_, traces) => traces.push(trace),
            Self::Packed(_, packer) => packer.add(&trace),
        }
    }

    pub fn flush(&mut self) {
        match self {
            Self::Whole(outlet, traces) => outlet.send(std::mem::take(traces)),
            Self::Packed(outlet, packer) => outlet.send(packer.take()),
        }
    }

    pub fn progress(&self) -> Progress {
        match self {
            Self::Whole(outlet, _) => outlet.progress(),
            Self::Packed(outlet, _) => outlet.progress(),
        }
    }

    /// Whether its file or terminal has gone for good.
    pub fn is_broken(&self) -> bool {
        matches!(self, Self::Whole(outlet, _) if outlet.is_broken())
    }

    /// See [`Outlet::finish`].
    pub fn finish(self, deadline: Instant) -> u64 {
        match self {
            Self::Whole(outlet, _) => outlet.finish(deadline),
            Self::Packed(outlet, _) => outlet.finish(deadline),
        }
    }
}
