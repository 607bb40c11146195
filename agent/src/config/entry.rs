//! One setting as some source gave it.

use std::{fmt, str::FromStr};

use borehole_model::text;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};

pub const DEFAULT_TARGET: &str = "default";
const HISTORY_TARGET: &str = "history";
const MAX_NAME_LENGTH: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

macro_rules! keys {
    ($($(#[doc = $doc:literal])+ $variant:ident $name:literal = $default:literal,)+) => {
        /// Each key's doc comment is its text in the manual's reference.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum Key { $(#[serde(rename = $name)] $variant,)+ }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            #[cfg(test)]
            pub fn description(self) -> &'static str {
                match self { $(Self::$variant => concat!($($doc),+).trim_ascii(),)+ }
            }

            pub fn default_value(self) -> &'static str {
                match self { $(Self::$variant => $default,)+ }
            }
        }
    };
}

keys! {
    /// Turns the target on or off. It is on once the target has an endpoint, `flight` or `history`.
    Enable "enable" = "off",
    /// The collector's `http://` or `https://` URL. Over HTTP, a URL without a path gets
    /// `/v1/traces`.
    Endpoint "endpoint" = "",
    /// `http/protobuf` or `grpc`. Collectors usually take them on ports 4318 and 4317.
    Protocol "protocol" = "http/protobuf",
    /// Headers for each request, as `name=value,…`. Write a comma in a value as `%2C`.
    Headers "headers" = "",
    /// A PEM file with the authority to trust instead of the system's.
    TlsCa "tls_ca" = "",
    /// A PEM file with a client certificate.
    TlsCert "tls_cert" = "",
    /// A PEM file with that certificate's key.
    TlsSecret "tls_key" = "",
    /// `gzip` or `none`.
    Compression "compression" = "gzip",
    /// How long one attempt to send may take.
    Timeout "timeout" = "10s",
    /// `off` sends no spans, for a target that takes only metrics.
    Traces "traces" = "on",
    /// `on`, or a period such as `15s`, also sends metrics.
    Metrics "metrics" = "off",
    /// Replaces `endpoint` for metrics alone.
    MetricsEndpoint "metrics_endpoint" = "",
    /// Replaces `protocol` for metrics alone.
    MetricsProtocol "metrics_protocol" = "",
    /// Replaces `headers` for metrics alone.
    MetricsHeaders "metrics_headers" = "",
    /// Replaces `tls_ca` for metrics alone.
    MetricsTlsCa "metrics_tls_ca" = "",
    /// Replaces `tls_cert` for metrics alone.
    MetricsTlsCert "metrics_tls_cert" = "",
    /// Replaces `tls_key` for metrics alone.
    MetricsTlsSecret "metrics_tls_key" = "",
    /// Replaces `compression` for metrics alone.
    MetricsCompression "metrics_compression" = "",
    /// Replaces `timeout` for metrics alone.
    MetricsTimeout "metrics_timeout" = "",
    /// `on` (2 s), or a time, makes this target the flight recorder. It must then have no endpoint.
    Flight "flight" = "off",
    /// `on` makes this target the history. It must then have no endpoint. `run` sets it for `target:history`.
    History "history" = "off",
    /// The types of span to keep, such as `s3,storage`.
    Type "type" = "all",
    /// The share of traces to keep, such as `0.01` or `1%`.
    SampleRate "sample_rate" = "1",
    /// Rates for single operations, such as `PutObject:1.0,GetObject:0.1`.
    SpanSampling "span_sampling" = "",
    /// Keeps requests that take this long, such as `500ms`, at any rate.
    KeepSlow "keep_slow" = "off",
    /// `on` keeps failed requests at any rate.
    KeepErrors "keep_errors" = "off",
    /// Reports a request that makes no progress for this long. With `keep_slow`, it defaults to the
    /// longer of that and 10 s.
    StuckAfter "stuck_after" = "off",
    /// Keeps only requests for these buckets.
    Bucket "bucket" = "",
    /// Keeps only requests for keys that start with one of these.
    Prefix "prefix" = "",
    /// Keeps only requests with these access key ids.
    User "user" = "",
    /// Keeps only requests from these addresses or networks.
    Client "client" = "",
    /// The addresses or networks of proxies whose `X-Forwarded-For` names the client.
    TrustedProxies "trusted_proxies" = "",
    /// A TOML file that names the tenant of each access key.
    Tenants "tenants" = "",
    /// Joins the trace of a caller that sends a trace context.
    ApplicationAware "application_aware" = "on",
    /// Keeps what such a caller sampled, and drops what it did not.
    FollowCaller "follow_caller" = "on",
    /// How many requests a second callers may add to the sample rate.
    CallerLimit "caller_limit" = "100",
    /// The names to hash or drop, such as `bucket,key,user=drop`.
    Redact "redact" = "off",
    /// The secret for redaction's hashes. Without it, each run has a random one, and the history a lasting one.
    RedactSecret "redact_key" = "",
    /// Replaces `service.name` in every resource.
    ServiceName "service_name" = "",
    /// Attributes to replace or add in every resource, as `name=value,…`.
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
                | Self::Tenants
                | Self::Redact
                | Self::RedactSecret
                | Self::ServiceName
                | Self::ResourceAttributes
        )
    }

    /// Whether it bears on which spans there are and what is in them, rather than on where they go.
    pub fn shapes_spans(self) -> bool {
        !matches!(
            self,
            Self::Enable
                | Self::Traces
                | Self::Metrics
                | Self::Flight
                | Self::History
                | Self::Tenants
        ) && !Self::OF_DESTINATION.as_flattened().contains(&self)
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

    pub fn history_target() -> Self {
        Self::Target(HISTORY_TARGET.into())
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
        if *scope == Scope::Agent && key == Key::History {
            return Ok(Self::new(&Scope::history_target(), key, value, source));
        }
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
