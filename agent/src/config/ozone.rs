//! The `ozone.tracing.*` keys of an `ozone-site.xml`, read as Ozone reads them.

use borehole_model::{hadoop_xml, text, text::switch};

use super::{ConfigError, Entry, Key, Scope};

/// What the file says, and the defaults that hold where the environment is silent too.
pub fn parse(text: &str, source: &str) -> Result<[Vec<Entry>; 2], ConfigError> {
    let malformed = |cause: &dyn std::fmt::Display| {
        ConfigError(format!(
            "{source}: {cause}; give an ozone-site.xml, with <property> elements in a <configuration>"
        ))
    };
    if !text.contains("<configuration") {
        return Err(malformed(&"it has no <configuration>"));
    }
    let properties = hadoop_xml::properties(text).map_err(|error| malformed(&error))?;
    let get = |wanted: &str| {
        let last = properties.iter().rfind(|it| text::fold(&it.name) == text::fold(wanted));
        last.map(|it| text::unquote(&it.value)).filter(|value| !value.is_empty())
    };
    let flag = |name: &str| {
        get(name)
            .map(|value| {
                switch(value)
                    .map_err(|_| ConfigError(format!("{source}: {name} must be true or false")))
            })
            .transpose()
    };
    let enabled = flag("ozone.tracing.enabled")?.or(flag("hdds.tracing.enabled")?).unwrap_or(false);
    let aware = flag("ozone.tracing.client.application-aware")?.unwrap_or(true);
    let not_a_number = || {
        ConfigError(format!(
            "{source}: ozone.tracing.sampler must be a number from 0 to 1, such as 0.01"
        ))
    };
    let sampler = get("ozone.tracing.sampler")
        .map(|rate| rate.parse::<f64>().ok().filter(|rate| !rate.is_nan()).ok_or_else(not_a_number))
        .transpose()?;

    let (rate, rules) = match enabled {
        true => (
            sampler.filter(|rate| *rate >= 0.0).map(|rate| rate.min(1.0)),
            get("ozone.tracing.span.sampling").map(span_rules),
        ),
        false => (Some(0.0), Some(String::new())),
    };
    let given = [
        (Key::Enable, Some((enabled || aware).to_string())),
        (Key::Endpoint, get("ozone.tracing.endpoint").map(str::to_owned)),
        (Key::SampleRate, rate.map(|rate| rate.to_string())),
        (Key::SpanSampling, rules),
        (Key::FollowCaller, (!enabled && aware).then(|| "on".into())),
    ];
    let scope = Scope::default_target();
    let defaults = [(Key::Endpoint, "http://localhost:4317"), (Key::Protocol, "grpc")];
    Ok([
        given
            .into_iter()
            .filter_map(|(key, value)| Some(Entry::new(&scope, key, &value?, source)))
            .collect(),
        defaults.map(|(key, value)| Entry::new(&scope, key, value, "Ozone's default")).into(),
    ])
}

/// Ozone passes over a rule that is malformed or not above 0, and takes a rate above 1 for 1.
pub fn span_rules(typed: &str) -> String {
    let rule = |item: &str| {
        let (name, rate) = item.split_once(':').filter(|(name, _)| !name.trim().is_empty())?;
        Some(format!(
            "{}:{}",
            name.trim(),
            rate.trim().parse::<f64>().ok().filter(|rate| *rate > 0.0)?.min(1.0)
        ))
    };
    text::items(typed).filter_map(rule).collect::<Vec<_>>().join(",")
}
