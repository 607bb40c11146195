//! The traces that a target has chosen, on their way to its destination's queue.

use std::time::Instant;

use borehole_model::span::Trace;
use borehole_otlp::{
    encode::{Packed, Packer},
    queue::{Progress, QueueSender},
};

pub enum SinkBuffer {
    Whole(QueueSender, Vec<Trace>),
    /// A collector's are encoded at once, while they are in the CPU's cache. They wait in less room, too.
    Packed(QueueSender<Packed>, Packer),
    /// The traces of a `top` are only counted.
    Discarded,
}

impl From<QueueSender> for SinkBuffer {
    fn from(sender: QueueSender) -> Self {
        Self::Whole(sender, Vec::new())
    }
}

impl SinkBuffer {
    pub fn add(&mut self, trace: Trace) {
        match self {
            Self::Whole(_, traces) => traces.push(trace),
            Self::Packed(_, packer) => packer.add(&trace),
            Self::Discarded => {}
        }
    }

    /// Only a recording takes notes.
    pub fn add_note(&self, line: Vec<u8>) {
        if let Self::Whole(sender, _) = self {
            sender.send_note(line);
        }
    }

    pub fn flush(&mut self) {
        match self {
            Self::Whole(sender, traces) => sender.send(std::mem::take(traces)),
            Self::Packed(sender, packer) => sender.send(packer.take()),
            Self::Discarded => {}
        }
    }

    pub fn progress(&self) -> Progress {
        match self {
            Self::Whole(sender, _) => sender.progress(),
            Self::Packed(sender, _) => sender.progress(),
            Self::Discarded => Progress::default(),
        }
    }

    /// Whether its file or terminal has gone for good.
    pub fn is_broken(&self) -> bool {
        matches!(self, Self::Whole(sender, _) if sender.is_broken())
    }

    /// See [`QueueSender::finish`].
    pub fn finish(self, deadline: Instant) -> u64 {
        match self {
            Self::Whole(sender, _) => sender.finish(deadline),
            Self::Packed(sender, _) => sender.finish(deadline),
            Self::Discarded => 0,
        }
    }
}
