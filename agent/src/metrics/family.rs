//! A metric and its series at one moment, in no particular format.

use std::collections::BTreeMap;

use super::histogram::Histogram;

/// One whose value is empty is left out.
pub type Labels = Vec<(&'static str, String)>;

pub struct Family {
    /// OpenTelemetry's, after `borehole.`. Prometheus's follows from it and the unit.
    pub name: &'static str,
    pub unit: Unit,
    pub help: &'static str,
    pub series: Series,
}

#[derive(Clone, Copy)]
pub enum Unit {
    None,
    Seconds,
    Bytes,
}

pub enum Series {
    Counters(BTreeMap<Labels, f64>),
    Gauges(BTreeMap<Labels, f64>),
    Histograms(BTreeMap<Labels, Histogram>),
}
