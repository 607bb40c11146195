//! A capture through running agents: this node's over its control socket, or every node's over the peer ports.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borehole_otlp::runtime::runtime;
use tokio::{
    runtime::Runtime,
    sync::{mpsc, watch},
};
use tokio_stream::wrappers::WatchStream;

use super::{arguments::Capture, cluster::Cluster, scope_flags::AgentFlags};
use crate::{
    config::{ConfigError, Key, Shown, Target},
    control::{ControlError, LocalCapture},
    peer::Connection,
    tap::{CaptureRequest, Chunk},
};

const STEP: Duration = Duration::from_millis(100);
/// How long the agents get to send their last spans.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

/// An agent's name, and what it has sent. Without a chunk, it has ended.
type Message = (String, Result<Option<Chunk>, String>);

/// `shown` are the settings of `target`.
pub fn request_for(target: &Target, shown: &[Shown]) -> CaptureRequest {
    let is_given = |it: &&Shown| {
        it.key.shapes_spans() && it.key != Key::RedactSecret && it.source != "default"
    };
    CaptureRequest {
        id: fastrand::u64(..),
        settings: shown
            .iter()
            .filter(is_given)
            .map(|it| format!("{}={}", it.key.name(), it.value))
            .collect(),
        redact_key: target.redaction.secret().into(),
        ..CaptureRequest::default()
    }
}

pub struct Captures {
    runtime: Runtime,
    messages: mpsc::Receiver<Message>,
    /// Calling it asks the agents to finish.
    end: Option<Box<dyn FnOnce()>>,
    ended: Option<Instant>,
    /// When the first agent answered.
    started: Option<Instant>,
    heard: BTreeSet<String>,
    /// How many have not ended.
    pub agents: usize,
}

async fn listen(
    name: String,
    agent: Connection,
    opening: watch::Receiver<CaptureRequest>,
    to: mpsc::Sender<Message>,
) {
    let all = async {
        let mut chunks = agent.capture(WatchStream::new(opening)).await?;
        while let Some(chunk) = chunks.next().await? {
            let _ = to.send((name.clone(), Ok(Some(chunk)))).await;
        }
        Ok(None)
    };
    let last = all.await;
    let _ = to.send((name, last)).await;
}

impl Captures {
    fn new(
        runtime: Runtime,
        messages: mpsc::Receiver<Message>,
        agents: usize,
        end: impl FnOnce() + 'static,
    ) -> Self {
        Self {
            runtime,
            messages,
            end: Some(Box::new(end)),
            ended: None,
            started: None,
            heard: BTreeSet::new(),
            agents,
        }
    }

    pub fn of_cluster(capture: &Capture, socket: &Path, request: CaptureRequest) -> Result<Self> {
        if let Some(flag) = capture.flag_for_own_probes() {
            let message = format!(
                "with --cluster, each agent has its own servers and settings; leave out {flag}"
            );
            return Err(ConfigError(message).into());
        }
        let Cluster { runtime, agents, .. } = Cluster::find(&capture.peers.options(), socket)?;
        let ((opening, opened), (to, messages), count) =
            (watch::channel(request), mpsc::channel(4), agents.len());
        for (address, agent) in agents {
            runtime.spawn(listen(address.to_string(), agent, opened.clone(), to.clone()));
        }
        Ok(Self::new(runtime, messages, count, || drop(opening)))
    }

    /// For `top` and `watch`. It gives nothing if the command is to attach probes of its own.
    pub fn of_running_agents(
        capture: &Capture,
        agents: &AgentFlags,
        request: CaptureRequest,
    ) -> Result<Option<Self>> {
        if agents.cluster {
            return Self::of_cluster(capture, &agents.socket(), request).map(Some);
        }
        let own = capture
            .flag_for_own_probes()
            .or((!capture.peers.options().is_empty()).then_some("the peer flags"));
        if let Some(flag) = own {
            let message = format!(
                "with --control, the agent has its own servers and settings; leave out {flag}"
            );
            ensure!(agents.control.is_none(), ConfigError(message));
            return Ok(None);
        }
        let local = match LocalCapture::open(&agents.socket(), request) {
            Err(ControlError::NoAgent(_) | ControlError::Denied(_)) if agents.control.is_none() => {
                return Ok(None);
            }
            opened => Arc::new(opened?),
        };
        let (reader, name, (to, messages)) =
            (local.clone(), agents.socket().display().to_string(), mpsc::channel(4));
        std::thread::spawn(move || {
            let mut goes_on = true;
            while goes_on {
                let next = reader.next();
                goes_on = matches!(next, Ok(Some(_)));
                goes_on &= to.blocking_send((name.clone(), next)).is_ok();
            }
        });
        Ok(Some(Self::new(runtime()?, messages, 1, move || local.end())))
    }

    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    /// How much of `duration` is left.
    pub fn left(&self, duration: Option<Duration>) -> Option<Duration> {
        Some(duration?.saturating_sub(self.started.map(|it| it.elapsed()).unwrap_or_default()))
    }

    /// The agents go on for a moment, with what was in flight.
    pub fn end(&mut self) {
        if let Some(end) = self.end.take() {
            end();
            self.ended = Some(Instant::now());
        }
    }

    pub fn is_over(&self) -> bool {
        self.agents == 0 || self.ended.is_some_and(|ended| ended.elapsed() >= FLUSH_TIMEOUT)
    }

    /// Waits a moment for a chunk, and gives it with its agent's name.
    pub fn next(&mut self) -> Option<(String, Chunk)> {
        let next =
            self.runtime.block_on(async { tokio::time::timeout(STEP, self.messages.recv()).await });
        let (name, chunk) = next.ok()??;
        let Ok(Some(chunk)) = chunk
            .inspect_err(|problem| log::warn!("going on without the agent at {name}: {problem}"))
        else {
            self.agents -= 1;
            return None;
        };
        if self.heard.insert(name.clone()) {
            self.started.get_or_insert_with(Instant::now);
            match &chunk.servers[..] {
                [] => log::warn!("the agent at {name} has found no server yet"),
                servers => log::info!("tracing {} through {name}", servers.join(", ")),
            }
        }
        Some((name, chunk))
    }

    /// Fails if the agents have ended before they were asked to.
    pub fn finish(self) -> Result<()> {
        if self.agents > 0 {
            log::warn!("an agent did not send its last spans in time, so they are missing");
        }
        ensure!(self.ended.is_some(), "no agent is left to capture from");
        Ok(())
    }
}
