//! Borehole's own settings file: shared keys at the top, then `[target]` and `[target.NAME]`.

use borehole_model::text;
use toml::{Table, Value};

use super::{ConfigError, Entry, Key, Scope, file::line_at, join_pairs};

pub fn parse(text: &str, source: &str) -> Result<Vec<Entry>, ConfigError> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        // The parser's own display would quote the line, which may hold a secret.
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        ConfigError(format!(
            "{source}, line {line}: {}; write settings in TOML, as key = \"value\"",
            error.message().trim()
        ))
    })?;
    let mut entries = Vec::new();
    for (name, value) in &table {
        match value {
            Value::Table(targets) if matches!(text::fold(name).as_str(), "target" | "targets") => {
                for (name, value) in targets {
                    match value {
                        Value::Table(target) if !takes_pairs(name) => {
                            let scope = Scope::target(name)
                                .map_err(|error| ConfigError(format!("{source}: {error}")))?;
                            target.iter().try_for_each(|(name, value)| {
                                add(&mut entries, &scope, name, value, source)
                            })?;
                        }
                        _ => add(&mut entries, &Scope::default_target(), name, value, source)?,
                    }
                }
            }
            _ => add(&mut entries, &Scope::Agent, name, value, source)?,
        }
    }
    Ok(entries)
}

fn takes_pairs(name: &str) -> bool {
    matches!(
        name.parse(),
        Ok(Key::Headers | Key::ResourceAttributes | Key::SpanSampling | Key::Redact)
    )
}

fn add(
    entries: &mut Vec<Entry>,
    scope: &Scope,
    name: &str,
    value: &Value,
    source: &str,
) -> Result<(), ConfigError> {
    let scalar = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let is_encoded = matches!(name.parse(), Ok(Key::Headers | Key::ResourceAttributes));
    let join = |items: Vec<String>| if is_encoded { join_pairs(items) } else { items.join(",") };
    let value = match value {
        Value::Table(pairs) => {
            join(pairs.iter().map(|(name, value)| format!("{name}={}", scalar(value))).collect())
        }
        Value::Array(items) => join(items.iter().map(scalar).collect()),
        _ => scalar(value),
    };
    let entry = Entry::named(scope, name, &value, source).map_err(|ConfigError(error)| {
        ConfigError(match scope {
            Scope::Agent => format!("{error} (a target's keys go below [target] or [target.NAME])"),
            Scope::Target(_) => error,
        })
    })?;
    if entries.iter().any(|other| (&other.scope, other.key) == (scope, entry.key)) {
        return Err(ConfigError(format!(
            "{source}: {} is given twice for {scope}; remove one",
            entry.key.name()
        )));
    }
    entries.push(entry);
    Ok(())
}
