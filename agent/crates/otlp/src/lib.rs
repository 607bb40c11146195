//! OTLP in both directions: it encodes and exports spans, and writes and reads recordings.

pub mod batcher;
pub mod encode;
pub mod export;
pub mod queue;
pub mod recording;
pub mod runtime;
