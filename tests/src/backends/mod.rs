//! The back ends that take spans and metrics.

pub mod alertmanager;
pub mod collector;
pub mod jaeger;
pub mod otel_collector;
pub mod prometheus;
pub mod webhook;
