//! The targets that an agent has for as long as a `--cluster` command asks for its spans.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    config::{ConfigError, Entry, Key, Scope, Target},
    peer::Opening,
};

/// No target of the operator's can have a name like this.
pub const PREFIX: &str = "cluster:";

pub struct Tapped {
    pub target: Target,
    pub is_over: Arc<AtomicBool>,
}

impl Tapped {
    pub fn has_ended(&self) -> bool {
        self.is_over.load(Relaxed)
    }
}

/// It hides at least what the agent's `own` default target does.
pub fn target_for(opening: &Opening, own: &Target) -> Result<Target, ConfigError> {
    let entry = |pair: &String| Entry::typed(&Scope::default_target(), pair, "--cluster");
    let mut entries = opening.settings.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    entries.retain(|entry| entry.key.shapes_spans() && entry.key != Key::RedactSecret);
    let (asked, _) = super::local_target(entries)?;
    Ok(Target {
        name: format!("{PREFIX}{:016x}", opening.id),
        redaction: asked.redaction.with(&own.redaction, &opening.redact_key),
        resource: [&own.resource[..], &asked.resource].concat(),
        ..asked
    })
}
