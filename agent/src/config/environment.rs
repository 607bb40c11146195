//! Settings from the environment: Borehole's own variables, then MinIO AIStor's, then
//! OpenTelemetry's.

use std::collections::BTreeMap;

use super::{ConfigError, Entry, Key, Scope};
use crate::text;

const OWN_PREFIX: &str = "BOREHOLE_TARGET_";
pub const MINIO_PREFIX: &str = "MINIO_TELEMETRY_TARGET_";
const MINIO_KEYS: &[Key] = &[Key::Enable, Key::Endpoint, Key::Type, Key::SampleRate];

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

    fn exporter(&self, suffix: &str) -> Option<(&str, &str)> {
        self.get(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
            .or_else(|| self.get(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
    }

    /// These describe one exporter, so they reach the default target only: its token must not go
    /// to another collector.
    fn opentelemetry(&self, entries: &mut Vec<Entry>) -> Result<(), ConfigError> {
        let is_true = |found: Option<(&str, &str)>| {
            found.is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"))
        };
        let mut give = |key: Key, source: &str, value: &str| {
            let scope = if key.is_shared() { Scope::Agent } else { Scope::default_target() };
            entries.push(Entry::new(&scope, key, value, source));
        };
        if is_true(self.get("OTEL_SDK_DISABLED")) {
            give(Key::Enable, "OTEL_SDK_DISABLED", "off");
        }
        if let Some((name, url)) = self.exporter("ENDPOINT") {
            give(
                Key::Endpoint,
                name,
                &endpoint(url, name.contains("_TRACES_"), is_true(self.exporter("INSECURE"))),
            );
        }
        if let Some((name, milliseconds)) = self.exporter("TIMEOUT") {
            give(
                Key::Timeout,
                name,
                &milliseconds
                    .parse::<u32>()
                    .map_or(milliseconds.into(), |number| format!("{number}ms")),
            );
        }
        let as_they_are = [
            (Key::Protocol, self.exporter("PROTOCOL")),
            (Key::Headers, self.exporter("HEADERS")),
            (Key::Compression, self.exporter("COMPRESSION")),
            (Key::TlsCa, self.exporter("CERTIFICATE")),
            (Key::TlsCert, self.exporter("CLIENT_CERTIFICATE")),
            (Key::TlsSecret, self.exporter("CLIENT_KEY")),
            (Key::ServiceName, self.get("OTEL_SERVICE_NAME")),
            (Key::ResourceAttributes, self.get("OTEL_RESOURCE_ATTRIBUTES")),
        ];
        for (key, (name, value)) in
            as_they_are.into_iter().filter_map(|(key, found)| Some((key, found?)))
        {
            give(key, name, value);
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

/// The general variable is a base for `/v1/traces`, and the one for traces is used as it is.
fn endpoint(url: &str, is_exact: bool, is_insecure: bool) -> String {
    let scheme = if url.contains("://") {
        ""
    } else if is_insecure {
        "http://"
    } else {
        "https://"
    };
    let has_path =
        url.split_once("://").map_or(url, |(_, rest)| rest).trim_end_matches('/').contains('/');
    match (is_exact, has_path) {
        _ if url.contains('?') => format!("{scheme}{url}"),
        (true, false) => format!("{scheme}{}/?", url.trim_end_matches('/')),
        (false, true) => format!("{scheme}{}/v1/traces", url.trim_end_matches('/')),
        _ => format!("{scheme}{url}"),
    }
}
