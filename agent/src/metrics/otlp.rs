//! Metrics as an OTLP request. They are cumulative, so a request that is lost costs no count.

use std::collections::BTreeMap;

use borehole_probe::host;
use bytes::Bytes;
use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value},
    metrics::v1::{
        self as otlp, AggregationTemporality, exemplar, metric::Data, number_data_point,
    },
    resource::v1::Resource,
};
use prost::Message;

use super::{
    family::{Family, Labels, Series, Unit},
    histogram::{Exemplar, Histogram, bounds, seconds},
};

/// When the counts began and when they were read, in nanoseconds since the Unix epoch.
pub type Period = [u64; 2];

fn attribute(name: &str, value: &str) -> KeyValue {
    let value = Some(AnyValue { value: Some(any_value::Value::StringValue(value.into())) });
    KeyValue { key: name.into(), value, ..Default::default() }
}

fn attributes(labels: &Labels) -> Vec<KeyValue> {
    let given = labels.iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| attribute(name, value)).collect()
}

fn numbers(all: &BTreeMap<Labels, f64>, [start, now]: Period) -> Vec<otlp::NumberDataPoint> {
    let point = |(labels, value): (&Labels, &f64)| otlp::NumberDataPoint {
        attributes: attributes(labels),
        start_time_unix_nano: start,
        time_unix_nano: now,
        value: Some(number_data_point::Value::AsDouble(*value)),
        ..Default::default()
    };
    all.iter().map(point).collect()
}

fn histogram(labels: &Labels, it: &Histogram, [start, now]: Period) -> otlp::HistogramDataPoint {
    let exemplar = |Exemplar { trace, span, nanoseconds, end }| otlp::Exemplar {
        time_unix_nano: end,
        trace_id: trace.to_bytes().into(),
        span_id: span.to_bytes().into(),
        value: Some(exemplar::Value::AsDouble(seconds(nanoseconds))),
        ..Default::default()
    };
    otlp::HistogramDataPoint {
        attributes: attributes(labels),
        start_time_unix_nano: start,
        time_unix_nano: now,
        count: it.count(),
        sum: Some(it.seconds),
        bucket_counts: it.counts.into(),
        explicit_bounds: bounds().collect(),
        exemplars: it.exemplars.into_iter().flatten().map(exemplar).collect(),
        ..Default::default()
    }
}

fn metric(family: &Family, period: Period) -> Option<otlp::Metric> {
    let aggregation_temporality = AggregationTemporality::Cumulative.into();
    let data = match &family.series {
        Series::Counters(all) if !all.is_empty() => {
            let data_points = numbers(all, period);
            Data::Sum(otlp::Sum { data_points, aggregation_temporality, is_monotonic: true })
        }
        Series::Gauges(all) if !all.is_empty() => {
            Data::Gauge(otlp::Gauge { data_points: numbers(all, period) })
        }
        Series::Histograms(all) if !all.is_empty() => {
            let data_points =
                all.iter().map(|(labels, it)| histogram(labels, it, period)).collect();
            Data::Histogram(otlp::Histogram { data_points, aggregation_temporality })
        }
        _ => return None,
    };
    let unit = match family.unit {
        Unit::None => "",
        Unit::Seconds => "s",
        Unit::Bytes => "By",
    };
    Some(otlp::Metric {
        name: format!("borehole.{}", family.name),
        description: family.help.into(),
        unit: unit.into(),
        data: Some(data),
        ..Default::default()
    })
}

/// The `added` attributes replace the agent's own.
pub fn request(families: &[Family], added: &[(String, String)], period: Period) -> Bytes {
    let host = host::name();
    let own = [("service.name", "borehole"), ("service.instance.id", &host), ("host.name", &host)];
    let all: BTreeMap<_, _> =
        own.into_iter().chain(added.iter().map(|(name, value)| (&**name, &**value))).collect();
    let attributes = all.into_iter().map(|(name, value)| attribute(name, value)).collect();
    let (name, version) = ("borehole".into(), env!("CARGO_PKG_VERSION").into());
    let scope = otlp::ScopeMetrics {
        scope: Some(InstrumentationScope { name, version, ..Default::default() }),
        metrics: families.iter().filter_map(|family| metric(family, period)).collect(),
        ..Default::default()
    };
    let resource_metrics = vec![otlp::ResourceMetrics {
        resource: Some(Resource { attributes, ..Default::default() }),
        scope_metrics: vec![scope],
        ..Default::default()
    }];
    ExportMetricsServiceRequest { resource_metrics }.encode_to_vec().into()
}
