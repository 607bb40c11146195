//! Settings from the environment: Borehole's own variables, then MinIO AIStor's, then
//! OpenTelemetry's.

use std::collections::BTreeMap;

use borehole_model::text;

use super::{ConfigError, Entry, Key, Scope};

const OWN_PREFIX: &str = "BOREHOLE_TARGET_";
pub const MINIO_PREFIX: &str = "MINIO_TELEMETRY_TARGET_";
const MINIO_KEYS: &[Key] = &[Key::Enable, Key::Endpoint, Key::Type, Key::SampleRate];

const TRACES: &str = "TRACES_";
const METRICS: &str = "METRICS_";
/// The ends of the names of `OTEL_EXPORTER_OTLP_*`.
const EXPORTER_VARIABLES: [(&str, Key); 8] = [
    ("ENDPOINT", Key::Endpoint),
    ("PROTOCOL", Key::Protocol),
    ("HEADERS", Key::Headers),
    ("CERTIFICATE", Key::TlsCa),
    ("CLIENT_CERTIFICATE", Key::TlsCert),
    ("CLIENT_KEY", Key::TlsSecret),
    ("COMPRESSION", Key::Compression),
    ("TIMEOUT", Key::Timeout),
];

/// Values by name in upper case. An empty variable counts as unset.
struct Variables(BTreeMap<String, String>);

pub fn read(variables: impl Iterator<Item = (String, String)>) -> Result<Vec<Entry>, ConfigError> {
    let cleaned = variables.map(|(name, value)| {
        (text::unquote(&name).to_ascii_uppercase(), text::unquote(&value).to_owned())
    });
    let variables = Variables(cleaned.filter(|(_, value)| !value.is_empty()).collect());
    let mut entries = Vec::new();
    for (name, value) in &variables.0 {
        if let Some(rest) = name.strip_prefix(OWN_PREFIX) {
            entries.push(match split(rest, Key::ALL) {
                Some((key, target)) => Entry::new(&scope(name, target)?, key, value, name),
                None => Entry::named(&Scope::default_target(), rest, value, name)?,
            });
        } else if let Some(key) =
            name.strip_prefix("BOREHOLE_").and_then(|rest| rest.parse::<Key>().ok())
        {
            entries.push(Entry::named(&Scope::Agent, key.name(), value, name)?);
        }
    }
    for (name, value) in &variables.0 {
        if let Some((key, target)) =
            name.strip_prefix(MINIO_PREFIX).and_then(|rest| split(rest, MINIO_KEYS))
        {
            entries.push(Entry::new(&scope(name, target)?, key, value, name));
        }
    }
    variables.opentelemetry(&mut entries)?;
    Ok(entries)
}

pub fn is_shared(variable: &str) -> bool {
    text::fold(variable)
        .strip_prefix("borehole")
        .is_some_and(|key| key.parse().is_ok_and(Key::is_shared))
}

fn scope(variable: &str, target: &str) -> Result<Scope, ConfigError> {
    Scope::target(target).map_err(|error| ConfigError(format!("{variable}: {error}")))
}

/// Splits `SAMPLE_RATE_DEBUG` into its key and its target's name.
fn split<'a>(rest: &'a str, keys: &[Key]) -> Option<(Key, &'a str)> {
    let with_target = |key: &Key| match rest.strip_prefix(&key.name().to_ascii_uppercase())? {
        "" => Some((*key, "")),
        suffix => Some((*key, suffix.strip_prefix('_')?)),
    };
    keys.iter().filter_map(with_target).max_by_key(|(key, _)| key.name().len())
}

impl Variables {
    fn get(&self, name: &str) -> Option<(&str, &str)> {
        self.0.get_key_value(name).map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The exporter's variable for `signal`, such as `TRACES_`; with `""`, that for all signals.
    fn exporter(&self, signal: &str, suffix: &str) -> Option<(&str, &str)> {
        self.get(&format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"))
    }

    fn is_true(&self, found: Option<(&str, &str)>) -> bool {
        found.is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"))
    }

    /// The name of the variable that sets `key` for one signal, and its value as the key takes it.
    fn destination(&self, signal: &str, suffix: &str, key: Key) -> Option<(&str, String)> {
        let either = |suffix| self.exporter(signal, suffix).or(self.exporter("", suffix));
        let (name, value) = either(suffix)?;
        let value = match key {
            Key::Endpoint => {
                let path = if signal == METRICS { "/v1/metrics" } else { "/v1/traces" };
                let path = (!name.contains(signal)).then_some(path);
                endpoint(value, path, self.is_true(either("INSECURE")))
            }
            Key::Timeout => milliseconds(value),
            _ => value.into(),
        };
        Some((name, value))
    }

    /// These describe one exporter, so they reach the default target only: its token must not go
    /// to another collector.
    fn opentelemetry(&self, entries: &mut Vec<Entry>) -> Result<(), ConfigError> {
        let mut give = |key: Key, source: &str, value: &str| {
            let scope = if key.is_shared() { Scope::Agent } else { Scope::default_target() };
            entries.push(Entry::new(&scope, key, value, source));
        };
        if self.is_true(self.get("OTEL_SDK_DISABLED")) {
            give(Key::Enable, "OTEL_SDK_DISABLED", "off");
        }
        let has_second_endpoint = self.exporter(METRICS, "ENDPOINT").is_some()
            || [TRACES, ""].iter().all(|signal| self.exporter(signal, "ENDPOINT").is_some());
        for (suffix, key) in EXPORTER_VARIABLES {
            let of_traces = self.destination(TRACES, suffix, key);
            of_traces.inspect(|(name, value)| give(key, name, value));
            let (own, of_metrics) =
                (self.exporter(TRACES, suffix), key.for_metrics().unwrap_or(key));
            match (self.destination(METRICS, suffix, key), own) {
                (Some((name, value)), _) if own.is_some() || name.contains(METRICS) => {
                    give(of_metrics, name, &value)
                }
                // What is set for traces alone, such as a token, must not go to another collector.
                (None, Some((name, _))) if has_second_endpoint => {
                    give(of_metrics, name, key.default_value())
                }
                _ => {}
            }
        }
        let lists = |name, wanted| {
            self.get(name)
                .is_some_and(|(_, list)| text::items(list).any(|it| text::fold(it) == wanted))
        };
        if lists("OTEL_TRACES_EXPORTER", "none") {
            give(Key::Traces, "OTEL_TRACES_EXPORTER", "off");
        }
        if lists("OTEL_METRICS_EXPORTER", "none") {
            give(Key::Metrics, "OTEL_METRICS_EXPORTER", "off");
        }
        let asks_for_metrics = (self.exporter(METRICS, "ENDPOINT"))
            .or(self.get("OTEL_METRICS_EXPORTER").filter(|(name, _)| lists(name, "otlp")));
        match (asks_for_metrics, self.get("OTEL_METRIC_EXPORT_INTERVAL")) {
            (Some(_), Some((name, period))) => give(Key::Metrics, name, &milliseconds(period)),
            (Some((name, _)), None) => give(Key::Metrics, name, "on"),
            (None, _) => {}
        }
        for (key, name) in [
            (Key::ServiceName, "OTEL_SERVICE_NAME"),
            (Key::ResourceAttributes, "OTEL_RESOURCE_ATTRIBUTES"),
        ] {
            self.get(name).inspect(|(name, value)| give(key, name, value));
        }
        if let Some((name, rules)) = self.get("OTEL_SPAN_SAMPLING_ARG") {
            give(Key::SpanSampling, name, &super::ozone::span_rules(rules));
        }
        if let Some((name, sampler)) = self.get("OTEL_TRACES_SAMPLER") {
            let sampler = text::fold(sampler);
            let root = sampler.strip_prefix("parentbased");
            give(Key::FollowCaller, name, if root.is_some() { "on" } else { "off" });
            match root.unwrap_or(&sampler) {
                "alwayson" => give(Key::SampleRate, name, "1"),
                "alwaysoff" => give(Key::SampleRate, name, "0"),
                "traceidratio" => {}
                _ => {
                    return Err(ConfigError(format!(
                        "{name}: use always_on, always_off or traceidratio, alone or after parentbased_"
                    )));
                }
            }
        }
        if let Some((name, rate)) = self.get("OTEL_TRACES_SAMPLER_ARG") {
            give(Key::SampleRate, name, rate);
        }
        Ok(())
    }
}

fn milliseconds(typed: &str) -> String {
    typed.parse::<u32>().map_or(typed.into(), |number| format!("{number}ms"))
}

/// The general variable is a base for the signal's `path`. A signal's own is used as it is.
fn endpoint(url: &str, path: Option<&str>, is_insecure: bool) -> String {
    let scheme = if url.contains("://") {
        ""
    } else if is_insecure {
        "http://"
    } else {
        "https://"
    };
    let has_path =
        url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/').contains('/');
    match (path, has_path) {
        _ if url.contains('?') => format!("{scheme}{url}"),
        (None, false) => format!("{scheme}{}/?", url.trim_end_matches('/')),
        (Some(path), true) => format!("{scheme}{}{path}", url.trim_end_matches('/')),
        _ => format!("{scheme}{url}"),
    }
}
