//! The targets that an agent has for as long as a command asks for its spans, or for frames of `top`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use borehole_probe::discover::Found;

use super::{agent::Agent, in_flight::FrameTimer};
use crate::{
    config::{ConfigError, Entry, Key, Scope, Target, local_target},
    peer::Mesh,
    sinks::RemoteSink,
    tap::{CaptureRequest, Chunk, RemoteCapture},
};

pub struct RemoteTarget {
    pub target: Target,
    is_over: Arc<AtomicBool>,
    top: Option<(FrameTimer, RemoteCapture)>,
}

/// It hides at least what the agent's `own` default target does.
fn target_for(opening: &CaptureRequest, own: &Target) -> Result<Target, ConfigError> {
    let entry = |pair: &String| Entry::typed(&Scope::default_target(), pair, "--cluster");
    let mut entries = opening.settings.iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    entries.retain(|entry| entry.key.shapes_spans() && entry.key != Key::RedactSecret);
    let (mut asked, _) = local_target(entries)?;
    if asked.sampler.trusted_proxies.is_empty() {
        asked.sampler.trusted_proxies.clone_from(&own.sampler.trusted_proxies);
    }
    Ok(Target {
        // No target of the operator's can have a name like this.
        name: format!("cluster:{:016x}", opening.id),
        is_remote: true,
        is_top: opening.frame_period_ms.is_some(),
        tenants: own.tenants.clone(),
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
        self.send_frames();
        self.new_taps.extend(self.joining.mesh.iter().flat_map(Mesh::new_taps));
        for tap in self.new_taps.extract_if(.., |_| has_scanned).collect::<Vec<_>>() {
            let target = match target_for(&tap.opening, &self.configured[0]) {
                Ok(target) => target,
                Err(error) => {
                    tap.refuse(error.0);
                    continue;
                }
            };
            log::info!("{} has begun to capture from this agent", tap.from);
            let added = target.resource.clone();
            self.remote_targets.push(RemoteTarget {
                target: target.clone(),
                is_over: tap.is_over.clone(),
                top: None,
            });
            if let Err(error) = self.prepare(&self.all_targets(&self.configured)) {
                self.remote_targets.pop();
                tap.refuse(error.to_string());
                continue;
            }
            let named = |found: &Found| format!("{} (pid {})", found.server.name, found.server.pid);
            let servers = self.servers.values().map(named).collect();
            if let Some((period, own)) =
                tap.opening.frame_period_ms.zip(self.remote_targets.last_mut())
            {
                let _ = tap.chunks.try_send(Ok(Chunk { servers, ..Chunk::default() }));
                own.top = Some((FrameTimer::start(Duration::from_millis(period.max(1000))), tap));
            } else {
                let (as_recording, losses) = (tap.opening.as_recording, self.losses.clone());
                let send = Box::new(tap.into_sender());
                self.targets.add_remote_sink(
                    &target,
                    RemoteSink { as_recording, added, servers, losses, send },
                );
            }
            self.reapply().unwrap_or_else(|error| log::warn!("{error}"));
        }
    }

    /// A `top` that has not taken its last frames misses this one.
    fn send_frames(&mut self) {
        for index in 0..self.remote_targets.len() {
            let Some((mut timer, tap)) = self.remote_targets[index].top.take() else { continue };
            let name = self.remote_targets[index].target.name.clone();
            if let Some(data) =
                timer.next_frame(self, &name).and_then(|it| serde_json::to_vec(&it).ok())
            {
                let _ = tap.chunks.try_send(Ok(Chunk { data, ..Chunk::default() }));
            }
            self.remote_targets[index].top = Some((timer, tap));
        }
    }
}
