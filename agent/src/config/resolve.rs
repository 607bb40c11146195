//! Turns entries into targets, and says where each value came from.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    fmt::Display,
    str::FromStr,
    sync::{Arc, LazyLock},
    time::Duration,
};

use borehole_engine::sample::{Filter, Redaction, Sampler};
use borehole_model::{
    text::{self, switch},
    usage::Tenants,
};
use borehole_otlp::export::{Destination, OtlpEndpoint, Protocol, Signal, Tls};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::{
    ConfigError, DEFAULT_TARGET, Entry, Key, Scope, environment::MINIO_PREFIX, read_tenants,
};

/// Each enabled one has two threads and a queue.
const MAX_TARGETS: usize = 256;
const METRICS_PERIOD: Duration = Duration::from_secs(60);
const FLIGHT_THRESHOLD: Duration = Duration::from_secs(2);
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// Without a key of the operator's, hashes match only within one run of the agent.
static RUN_SECRET: LazyLock<[u8; 32]> = LazyLock::new(random_secret);

pub fn random_secret() -> [u8; 32] {
    let mut secret = [0; 32];
    rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())
        .expect("the kernel has random bytes");
    secret
}

#[derive(Clone)]
pub struct Settings {
    /// The default target comes first.
    pub targets: Vec<Target>,
    pub shown: Vec<Shown>,
}

#[derive(Clone)]
pub struct Target {
    pub name: String,
    /// Whether it takes spans.
    pub enabled: bool,
    /// It exists only while a `--cluster` command asks for its spans.
    pub is_remote: bool,
    /// Present in an enabled target, unless its spans go to the terminal or a file.
    pub link: Option<OtlpEndpoint>,
    /// Where its metrics go, and how often.
    pub metrics: Option<(OtlpEndpoint, Duration)>,
    /// Its spans go to the flight recorder, which saves them when a request takes this long.
    pub flight: Option<(Duration, Vec<Shown>)>,
    /// Its spans go to the history, which notes these settings.
    pub history: Option<Vec<Shown>>,
    /// It samples traces only for the figures of a `top`.
    pub is_top: bool,
    pub tenants: Arc<Tenants>,
    pub sampler: Sampler,
    pub redaction: Redaction,
    /// Attributes for every resource.
    pub resource: Vec<(String, String)>,
}

/// A value as `config get` shows it, with secrets masked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shown {
    pub scope: Scope,
    pub key: Key,
    pub value: String,
    pub source: String,
}

/// The earlier of two entries wins.
pub fn resolve(entries: &[Entry]) -> Result<Settings, ConfigError> {
    let named = entries.iter().filter_map(|entry| match &entry.scope {
        Scope::Target(name) if name != DEFAULT_TARGET => Some(name.as_str()),
        _ => None,
    });
    let named: BTreeSet<_> = named.collect();
    if named.len() >= MAX_TARGETS {
        return Err(ConfigError(format!("there can be {MAX_TARGETS} targets; remove some")));
    }
    let mut settings = Settings { targets: Vec::new(), shown: Vec::new() };
    for name in [DEFAULT_TARGET].into_iter().chain(named) {
        let values = Values::pick(Scope::Target(name.into()), entries);
        settings.targets.push(values.target(name)?);
        settings.shown.extend(values.all_shown());
    }
    if settings.targets.iter().filter(|target| target.flight.is_some()).count() > 1 {
        return Err(ConfigError(
            "there is one flight recorder; give `flight` to one target only".into(),
        ));
    }
    let default = settings.targets[0].redaction.clone();
    // So the exemplars of `/metrics`, which are those of the first target, lead to a collector if there is one.
    settings.targets[1..].sort_by_key(|target| target.history.is_some());
    let mut histories = settings.targets.iter_mut().filter(|target| target.history.is_some());
    if let Some(Target { redaction, .. }) = histories.next() {
        *redaction = redaction.with(&default, redaction.secret());
    }
    match histories.next() {
        Some(_) => {
            Err(ConfigError("there is one history; give `history` to one target only".into()))
        }
        None => Ok(settings),
    }
}

/// The entries that bear on one target.
struct Values {
    scope: Scope,
    entries: Vec<Entry>,
}

impl Values {
    fn pick(scope: Scope, all: &[Entry]) -> Self {
        let entries = all
            .iter()
            .filter(|entry| entry.scope == scope || entry.scope == Scope::Agent)
            .cloned()
            .collect();
        let mut values = Self { scope, entries };
        let (endpoint, source) = values.get(Key::Endpoint);
        if source.starts_with(MINIO_PREFIX) {
            values.imply(Key::Enable, "off", "MinIO's default");
            values.imply(Key::Type, "s3", "MinIO's default");
        } else if !endpoint.is_empty() || !values.get(Key::MetricsEndpoint).0.is_empty() {
            values.imply(Key::Enable, "on", "it has an endpoint");
        }
        if let Ok(Some(threshold)) = flight_threshold(values.get(Key::Flight).0) {
            let slow = humantime::format_duration(threshold).to_string();
            let usual = [
                (Key::Enable, "on"),
                (Key::SampleRate, "0.1"),
                (Key::KeepSlow, &slow),
                (Key::KeepErrors, "on"),
                (Key::FollowCaller, "off"),
            ];
            usual.into_iter().for_each(|(key, value)| values.imply(key, value, "it has flight"));
        }
        if switch(values.get(Key::History).0) == Ok(true) {
            let usual = [
                (Key::Enable, "on"),
                (Key::SampleRate, "0.01"),
                (Key::KeepSlow, "500ms"),
                (Key::KeepErrors, "on"),
                (Key::FollowCaller, "off"),
            ];
            usual.into_iter().for_each(|(key, value)| values.imply(key, value, "it has history"));
        }
        if let Ok(Some(slow)) = optional_duration(values.get(Key::KeepSlow).0) {
            values.imply(
                Key::StuckAfter,
                &humantime::format_duration(slow.max(STUCK_AFTER)).to_string(),
                "it has keep_slow",
            );
        }
        values
    }

    fn imply(&mut self, key: Key, value: &str, reason: &str) {
        self.entries.push(Entry::new(&self.scope, key, value, reason));
    }

    fn get(&self, key: Key) -> (&str, &str) {
        let entry = self.entries.iter().find(|entry| entry.key == key);
        entry.map_or((key.default_value(), "default"), |entry| (&entry.value, &entry.source))
    }

    fn shown(&self, key: Key) -> Shown {
        let (value, source) = self.get(key);
        Shown { scope: self.scope.clone(), key, value: key.masked(value), source: source.into() }
    }

    fn all_shown(&self) -> impl Iterator<Item = Shown> {
        Key::ALL.iter().map(|key| self.shown(*key))
    }

    fn invalid(&self, key: Key, reason: impl Display) -> ConfigError {
        let Shown { scope, value, source, .. } = self.shown(key);
        ConfigError(format!(
            "invalid {} {:?} for {scope} (from {source}): {reason}",
            key.name(),
            text::bounded(value.as_bytes(), 100)
        ))
    }

    fn read<T, E: Display>(
        &self,
        key: Key,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, ConfigError> {
        parse(self.get(key).0).map_err(|reason| self.invalid(key, reason))
    }

    fn optional<T: FromStr<Err: Display>>(&self, key: Key) -> Result<Option<T>, ConfigError> {
        self.read(key, |value| (!value.is_empty()).then(|| value.parse()).transpose())
    }

    fn list<T: FromStr<Err: Display>>(&self, key: Key) -> Result<Vec<T>, ConfigError> {
        self.read(key, |value| text::items(value).map(str::parse).collect())
    }

    fn target(&self, name: &str) -> Result<Target, ConfigError> {
        let is_on = self.read(Key::Enable, switch)?;
        let flight = self.read(Key::Flight, flight_threshold)?;
        let destination = self.destination(Signal::Traces)?;
        if flight.is_some() && destination.is_some() {
            let fix = "it also has an endpoint; give flight to a target of its own, such as target:flight";
            return Err(self.invalid(Key::Flight, fix));
        }
        let is_history = self.read(Key::History, switch)?;
        if is_history && (flight.is_some() || destination.is_some()) {
            let fix = "it also has an endpoint or flight; give history to a target of its own, such as target:history";
            return Err(self.invalid(Key::History, fix));
        }
        let takes_spans = flight.is_some() || is_history || destination.is_some();
        let tenants = self.read(Key::Tenants, |path| match path {
            "" => Ok(Tenants::default()),
            _ => read_tenants(path.as_ref()),
        })?;
        if is_on && !takes_spans && !self.is_set(Key::MetricsEndpoint) {
            let fix = "it has no endpoint; give endpoint too, such as http://localhost:4318";
            return Err(self.invalid(Key::Enable, fix));
        }
        let enabled = self.read(Key::Traces, switch)? && is_on && takes_spans;
        let link = destination.filter(|_| enabled).map(|it| self.link(it)).transpose()?;
        let secret = Some(self.get(Key::RedactSecret).0.as_bytes())
            .filter(|key| !key.is_empty())
            .unwrap_or(&*RUN_SECRET);
        let redaction = self.read(Key::Redact, |fields| Redaction::parse(fields, secret))?;
        let metrics = self.metrics(is_on)?;
        let mut sampler = self.sampler()?;
        // A request that is to save the history must be in it, whatever `keep_slow` says.
        sampler.keep_slow = sampler.keep_slow.into_iter().chain(flight).min();
        Ok(Target {
            name: name.into(),
            enabled,
            is_remote: false,
            link,
            metrics,
            flight: flight.filter(|_| enabled).map(|after| (after, self.all_shown().collect())),
            history: (is_history && enabled).then(|| self.all_shown().collect()),
            is_top: false,
            tenants: tenants.into(),
            sampler,
            redaction,
            resource: self.resource()?,
        })
    }

    fn is_set(&self, key: Key) -> bool {
        self.entries.iter().any(|entry| entry.key == key)
    }

    fn link(&self, destination: Destination) -> Result<OtlpEndpoint, ConfigError> {
        OtlpEndpoint::new(destination).map_err(|error| {
            ConfigError(format!("invalid TLS settings for {}: {error}", self.scope))
        })
    }

    fn metrics(&self, is_on: bool) -> Result<Option<(OtlpEndpoint, Duration)>, ConfigError> {
        let period = self.read(Key::Metrics, metrics_period)?.filter(|_| is_on);
        let Some((mut destination, period)) = self.destination(Signal::Metrics)?.zip(period) else {
            return Ok(None);
        };
        if destination.protocol == Protocol::Http && !self.is_set(Key::MetricsEndpoint) {
            let fix =
                "give metrics_endpoint, or an endpoint with no path or one that ends in /v1/traces";
            let beside = destination.endpoint.for_metrics();
            destination.endpoint = beside.ok_or_else(|| self.invalid(Key::Metrics, fix))?;
        }
        Ok(Some((self.link(destination)?, period)))
    }

    fn sampler(&self) -> Result<Sampler, ConfigError> {
        Ok(Sampler {
            types: self.read(Key::Type, str::parse)?,
            rate: self.read(Key::SampleRate, str::parse)?,
            rules: self.list(Key::SpanSampling)?,
            keep_slow: self.read(Key::KeepSlow, optional_duration)?,
            keep_errors: self.read(Key::KeepErrors, switch)?,
            stuck_after: self.read(Key::StuckAfter, optional_duration)?,
            filter: Filter {
                buckets: self.list(Key::Bucket)?,
                prefixes: self.list(Key::Prefix)?,
                users: self.list(Key::User)?,
                clients: self.list(Key::Client)?,
            },
            trusted_proxies: self.list(Key::TrustedProxies)?,
            application_aware: self.read(Key::ApplicationAware, switch)?,
            follow_caller: self.read(Key::FollowCaller, switch)?,
            caller_limit: self.read(Key::CallerLimit, |limit| {
                limit.parse().map_err(|_| "give a whole number of requests a second")
            })?,
        })
    }

    fn resource(&self) -> Result<Vec<(String, String)>, ConfigError> {
        let attribute = |pair: &str| {
            let (name, value) = pair
                .split_once('=')
                .filter(|(name, _)| !name.trim().is_empty())
                .ok_or("write each attribute as NAME=VALUE")?;
            Ok::<_, &str>((text::unquote(name).to_owned(), text::unquote(value).to_owned()))
        };
        let attributes = decoded(self.get(Key::ResourceAttributes).0)
            .map(|pair| attribute(&pair))
            .collect::<Result<Vec<_>, _>>();
        let mut resource =
            attributes.map_err(|reason| self.invalid(Key::ResourceAttributes, reason))?;
        resource
            .extend(self.optional(Key::ServiceName)?.map(|name| ("service.name".to_owned(), name)));
        Ok(resource)
    }

    /// Checked even when the target is off, so that a mistake is found when it is made.
    fn destination(&self, signal: Signal) -> Result<Option<Destination>, ConfigError> {
        let key = |key: Key| {
            key.for_metrics()
                .filter(|it| signal == Signal::Metrics && self.is_set(*it))
                .unwrap_or(key)
        };
        let resource = self.resource()?;
        let headers = decoded(self.get(key(Key::Headers)).0)
            .map(|pair| pair.parse())
            .collect::<Result<_, _>>();
        let headers = headers.map_err(|reason| self.invalid(key(Key::Headers), reason))?;
        let tls = Tls {
            authority: self.optional(key(Key::TlsCa))?,
            certificate: self.optional(key(Key::TlsCert))?,
            key: self.optional(key(Key::TlsSecret))?,
        };
        let gzip = self.read(key(Key::Compression), |name| match text::fold(name).as_str() {
            "gzip" => Ok(true),
            "none" | "off" => Ok(false),
            _ => Err("use gzip or none"),
        })?;
        let (protocol, timeout) = (
            self.read(key(Key::Protocol), str::parse)?,
            self.read(key(Key::Timeout), text::duration)?,
        );
        Ok(self.optional(key(Key::Endpoint))?.map(|endpoint| Destination {
            endpoint,
            protocol,
            headers,
            tls,
            gzip,
            timeout,
            resource,
        }))
    }
}

fn decoded(list: &str) -> impl Iterator<Item = Cow<'_, str>> {
    text::items(list).map(|pair| percent_decode_str(pair).decode_utf8_lossy())
}

fn optional_duration(typed: &str) -> Result<Option<Duration>, &'static str> {
    if typed.is_empty() || switch(typed) == Ok(false) {
        Ok(None)
    } else {
        text::duration(typed).map(Some)
    }
}

fn flight_threshold(typed: &str) -> Result<Option<Duration>, &'static str> {
    if switch(typed) == Ok(true) { Ok(Some(FLIGHT_THRESHOLD)) } else { optional_duration(typed) }
}

fn metrics_period(typed: &str) -> Result<Option<Duration>, &'static str> {
    let period = match switch(typed) {
        Ok(true) => Ok(Some(METRICS_PERIOD)),
        _ => optional_duration(typed),
    };
    let is_long_enough = |it: &Option<Duration>| it.is_none_or(|period| period.as_secs() >= 1);
    period.ok().filter(is_long_enough).ok_or("use on, off, or a period of at least 1s, such as 15s")
}
