//! The targets that an agent has for as long as a `--cluster` command asks for its spans.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use borehole_probe::discover::Found;

use super::agent::Agent;
use crate::{
    config::{ConfigError, Entry, Key, Scope, Target, local_target},
    peer::{CaptureRequest, Mesh},
    sinks::RemoteSink,
};

pub struct RemoteTarget {
    pub target: Target,
    is_over: Arc<AtomicBool>,
}

/// It hides at least what the agent's `own` default target does.
fn target_for(opening: &CaptureRequest, own: &Target) -> Result<Target, ConfigError> {
    let entry = |pair: &String| Entry::typed(&Scope::default_target(), pair, "--cluster");
    let mut entries = opening.settings.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    entries.retain(|entry| entry.key.shapes_spans() && entry.key != Key::RedactSecret);
    let (asked, _) = local_target(entries)?;
    Ok(Target {
        // No target of the operator's can have a name like this.
        name: format!("cluster:{:016x}", opening.id),
        is_remote: true,
        redaction: asked.redaction.with(&own.redaction, &opening.redact_key),
        resource: [&own.resource[..], &asked.resource].concat(),
        ..asked
    })
}

impl Agent {
    /// A new tap waits for the first scan, so that it can be told of the servers.
    pub fn follow_taps(&mut self, has_scanned: bool) {
        if self
            .remote_targets
            .extract_if(.., |remote_targets| remote_targets.is_over.load(Relaxed))
            .count()
            > 0
        {
            self.reapply().unwrap_or_else(|error| log::warn!("{error}"));
        }
        let mesh = self.joining.mesh.as_ref().filter(|_| has_scanned);
        for tap in mesh.map(Mesh::new_taps).unwrap_or_default() {
            let target = match target_for(&tap.opening, &self.configured[0]) {
                Ok(target) => target,
                Err(error) => {
                    tap.refuse(error.0);
                    continue;
                }
            };
            log::info!("{} has begun to capture from this agent", tap.from.ip());
            let added = target.resource.clone();
            self.remote_targets
                .push(RemoteTarget { target: target.clone(), is_over: tap.is_over.clone() });
            if let Err(error) = self.prepare(&self.all_targets(&self.configured)) {
                self.remote_targets.pop();
                tap.refuse(error.to_string());
                continue;
            }
            let named = |found: &Found| format!("{} (pid {})", found.server.name, found.server.pid);
            self.targets.add_remote_sink(
                &target,
                RemoteSink {
                    as_recording: tap.opening.as_recording,
                    added,
                    servers: self.servers.values().map(named).collect(),
                    losses: self.losses.clone(),
                    send: Box::new(tap.into_sender()),
                },
            );
            self.reapply().unwrap_or_else(|error| log::warn!("{error}"));
        }
    }
}
