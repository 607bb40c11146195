//! One setting as some source gave it.

use std::{fmt, str::FromStr};

use borehole_model::text;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};

pub const DEFAULT_TARGET: &str = "default";
const MAX_NAME_LENGTH: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

macro_rules! keys {
    ($($variant:ident $name:literal = $default:literal,)+) => {
        /// docs/settings.md explains each.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Key { $(#[serde(rename = $name)] $variant,)+ }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn default_value(self) -> &'static str {
                match self { $(Self::$variant => $default,)+ }
            }
        }
    };
}

keys! {
    Enable "enable" = "off",
    Endpoint "endpoint" = "",
    Protocol "protocol" = "http/protobuf",
    Headers "headers" = "",
    TlsCa "tls_ca" = "",
    TlsCert "tls_cert" = "",
    TlsSecret "tls_key" = "",
    Compression "compression" = "gzip",
    Timeout "timeout" = "10s",
    Traces "traces" = "on",
    Metrics "metrics" = "off",
    MetricsEndpoint "metrics_endpoint" = "",
    MetricsProtocol "metrics_protocol" = "",
    MetricsHeaders "metrics_headers" = "",
    MetricsTlsCa "metrics_tls_ca" = "",
    MetricsTlsCert "metrics_tls_cert" = "",
    MetricsTlsSecret "metrics_tls_key" = "",
    MetricsCompression "metrics_compression" = "",
    MetricsTimeout "metrics_timeout" = "",
    Flight "flight" = "off",
    Type "type" = "all",
    SampleRate "sample_rate" = "1",
    SpanSampling "span_sampling" = "",
    KeepSlow "keep_slow" = "off",
    KeepErrors "keep_errors" = "off",
    StuckAfter "stuck_after" = "off",
    Bucket "bucket" = "",
    Prefix "prefix" = "",
    User "user" = "",
    Client "client" = "",
    TrustedProxies "trusted_proxies" = "",
    ApplicationAware "application_aware" = "on",
    FollowCaller "follow_caller" = "on",
    CallerLimit "caller_limit" = "100",
    Redact "redact" = "off",
    RedactSecret "redact_key" = "",
    ServiceName "service_name" = "",
    ResourceAttributes "resource_attributes" = "",
}

impl Key {
    /// The keys that say where and how to send, each with the one that replaces it for metrics.
    const OF_DESTINATION: [[Self; 2]; 8] = [
        [Self::Endpoint, Self::MetricsEndpoint],
        [Self::Protocol, Self::MetricsProtocol],
        [Self::Headers, Self::MetricsHeaders],
        [Self::TlsCa, Self::MetricsTlsCa],
        [Self::TlsCert, Self::MetricsTlsCert],
        [Self::TlsSecret, Self::MetricsTlsSecret],
        [Self::Compression, Self::MetricsCompression],
        [Self::Timeout, Self::MetricsTimeout],
    ];

    /// Whether it can be set for all targets at once.
    pub fn is_shared(self) -> bool {
        matches!(
            self,
            Self::TrustedProxies
                | Self::Redact
                | Self::RedactSecret
                | Self::ServiceName
                | Self::ResourceAttributes
        )
    }

    /// Whether it bears on which spans there are and what is in them, rather than on where they go.
    pub fn shapes_spans(self) -> bool {
        !matches!(self, Self::Enable | Self::Traces | Self::Metrics | Self::Flight)
            && !Self::OF_DESTINATION.as_flattened().contains(&self)
    }

    /// The key that replaces this one for metrics, if it is set.
    pub fn for_metrics(self) -> Option<Self> {
        Self::OF_DESTINATION.into_iter().find(|[own, _]| *own == self).map(|[_, other]| other)
    }

    /// The value as it may be shown.
    pub fn masked(self, value: &str) -> String {
        const MASK: &str = "********";
        match self {
            _ if value.is_empty() => String::new(),
            Self::RedactSecret => MASK.into(),
            Self::Headers | Self::MetricsHeaders => {
                let name = |pair: &str| {
                    pair.split_once(['=', ':'])
                        .map_or(MASK.into(), |(name, _)| format!("{name}={MASK}"))
                };
                text::items(value).map(name).collect::<Vec<_>>().join(",")
            }
            Self::Endpoint | Self::MetricsEndpoint if value.contains('@') => MASK.into(),
            Self::Endpoint | Self::MetricsEndpoint => match value.split_once('?') {
                Some((url, query)) => format!(
                    "{url}{}",
                    if query.is_empty() { String::new() } else { format!("?{MASK}") }
                ),
                None => value.into(),
            },
            _ => value.into(),
        }
    }
}

impl FromStr for Key {
    type Err = ConfigError;

    fn from_str(typed: &str) -> Result<Self, ConfigError> {
        let folded = text::fold(typed);
        let wanted = match folded.as_str() {
            "enabled" => "enable",
            "types" => "type",
            "header" => "headers",
            other => other,
        };
        Self::ALL.iter().copied().find(|key| text::fold(key.name()) == wanted).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|key| key.name()).collect();
            ConfigError(format!(
                "unknown key {:?}; the keys are {}",
                text::bounded(typed.as_bytes(), MAX_NAME_LENGTH),
                names.join(", ")
            ))
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Scope {
    /// Every target that does not say otherwise.
    Agent,
    Target(String),
}

impl Scope {
    pub fn default_target() -> Self {
        Self::Target(DEFAULT_TARGET.into())
    }

    pub fn target(typed: &str) -> Result<Self, ConfigError> {
        match text::unquote(typed).to_ascii_lowercase() {
            name if name.is_empty() || name == "_" => Ok(Self::default_target()),
            name if name.len() <= MAX_NAME_LENGTH
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)) =>
            {
                Ok(Self::Target(name))
            }
            _ => Err(ConfigError(format!(
                "a target's name can have up to {MAX_NAME_LENGTH} letters, digits, hyphens and underscores"
            ))),
        }
    }
}

impl FromStr for Scope {
    type Err = ConfigError;

    fn from_str(typed: &str) -> Result<Self, ConfigError> {
        let typed = text::unquote(typed);
        let (kind, name) = typed.split_once(':').unwrap_or((typed, ""));
        match (text::fold(kind).as_str(), name) {
            ("target", _) => Self::target(name),
            ("agent", "") => Ok(Self::Agent),
            _ => Err(ConfigError("first say what to change: target, target:NAME or agent".into())),
        }
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agent => out.write_str("agent"),
            Self::Target(name) if name == DEFAULT_TARGET => out.write_str("target"),
            Self::Target(name) => write!(out, "target:{name}"),
        }
    }
}

impl TryFrom<String> for Scope {
    type Error = ConfigError;

    fn try_from(typed: String) -> Result<Self, ConfigError> {
        typed.parse()
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        scope.to_string()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub scope: Scope,
    pub key: Key,
    pub value: String,
    /// Such as a flag, a variable or a file.
    pub source: String,
}

impl Entry {
    pub fn new(scope: &Scope, key: Key, value: &str, source: &str) -> Self {
        Self {
            scope: scope.clone(),
            key,
            value: text::unquote(value).into(),
            source: source.into(),
        }
    }

    /// An entry whose key is as someone typed it.
    pub fn named(scope: &Scope, key: &str, value: &str, source: &str) -> Result<Self, ConfigError> {
        let key: Key = key.parse().map_err(|error| ConfigError(format!("{source}: {error}")))?;
        if *scope == Scope::Agent && !key.is_shared() {
            return Err(ConfigError(format!(
                "{source}: {} belongs to a target; put it under target or a named one",
                key.name()
            )));
        }
        Ok(Self::new(scope, key, value, source))
    }

    /// An entry from `key=value`.
    pub fn typed(scope: &Scope, pair: &str, source: &str) -> Result<Self, ConfigError> {
        let (key, value) = pair.split_once('=').ok_or_else(|| {
            ConfigError("write each setting as key=value, with no space around the =".into())
        })?;
        Self::named(scope, key, value, source)
    }
}

/// Joins `name=value` pairs into one value, in the form of `OTEL_EXPORTER_OTLP_HEADERS`.
pub fn join_pairs(pairs: impl IntoIterator<Item = String>) -> String {
    const SEPARATING: &AsciiSet = &CONTROLS.add(b',').add(b'%');
    pairs
        .into_iter()
        .map(|pair| utf8_percent_encode(text::unquote(&pair), SEPARATING).to_string())
        .collect::<Vec<_>>()
        .join(",")
}
