//! `record --cluster` and `proxy --cluster`: takes in the spans of every agent.

use std::{
    collections::BTreeSet,
    net::SocketAddr,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use borehole_otlp::{encode::Encoded, export};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::WatchStream;

use super::{
    arguments::{Capture, WholeCluster},
    cluster::Cluster,
};
use crate::{
    config::{ConfigError, Key, Shown, Target},
    daemon::{agent::Options, notices::LossReporter, targets, trace::Plan},
    peer::{CaptureRequest, Chunk, Connection},
    signals,
};

const STEP: Duration = Duration::from_millis(100);
/// How long the agents get to send their last spans.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);

async fn listen(
    (address, agent): (SocketAddr, Connection),
    opening: watch::Receiver<CaptureRequest>,
    to: mpsc::Sender<(SocketAddr, Result<Chunk, String>)>,
) {
    let all = async {
        let mut chunks = agent.capture(WatchStream::new(opening)).await?;
        while let Some(chunk) = chunks.next().await? {
            let _ = to.send((address, Ok(chunk))).await;
        }
        Ok(())
    };
    if let Err(problem) = all.await {
        let _ = to.send((address, Err(problem))).await;
    }
}

/// `shown` are the settings of `target`. Returns how many spans were delivered.
pub fn run(
    whole: &WholeCluster,
    capture: &Capture,
    target: Target,
    shown: &[Shown],
    plan: Plan,
) -> Result<u64> {
    const SELECTED: &str = "with --cluster, each agent has its own servers, budget and metrics; leave out the selectors, --s3-domain, --max-cpu and --metrics-listen";
    let Options { servers, peers, .. } = capture.options();
    let selects =
        !servers.selectors.is_empty() || servers.pods.node.is_some() || !capture.domains.is_empty();
    ensure!(
        !selects && capture.max_cpu.is_none() && capture.metrics_listen.is_none(),
        ConfigError(SELECTED.into())
    );
    if target.metrics.is_some() {
        log::warn!("--cluster brings no metrics; set metrics on a target of each agent");
    }
    let Plan { duration, mut recorder, mut observe, losses, .. } = plan;
    let stop = signals::stop_or_hangup()?;
    let Cluster { runtime, agents, .. } = Cluster::find(&peers, &whole.control())?;
    let exporter = target.link.map(|link| export::forward(link, losses.clone())).transpose()?;
    let is_given = |it: &&Shown| {
        it.key.shapes_spans() && it.key != Key::RedactSecret && it.source != "default"
    };
    let (opening, opened) = watch::channel(CaptureRequest {
        id: fastrand::u64(..),
        settings: shown
            .iter()
            .filter(is_given)
            .map(|it| format!("{}={}", it.key.name(), it.value))
            .collect(),
        redact_key: target.redaction.secret().into(),
        as_recording: recorder.is_some(),
    });
    let (to, mut chunks) = mpsc::channel(4);
    let mut opening = Some(opening);
    agents
        .into_iter()
        .for_each(|agent| _ = runtime.spawn(listen(agent, opened.clone(), to.clone())));
    drop(to);
    let (mut started, mut stopped, mut delivered) = (None::<Instant>, None::<Instant>, 0);
    let (mut reporter, mut heard) = (LossReporter::new(), BTreeSet::new());
    while stopped.is_none_or(|stopped| stopped.elapsed() < FLUSH_TIMEOUT) {
        let left = duration
            .map(|all| all.saturating_sub(started.map(|it| it.elapsed()).unwrap_or_default()));
        let goes_on = match observe.as_mut().filter(|_| started.is_some()) {
            Some(observe) => observe(left)?,
            None => true,
        };
        if !goes_on || stop.load(Relaxed) || left == Some(Duration::ZERO) {
            opening.take().inspect(|_| stopped = Some(Instant::now()));
        }
        reporter.report(None, &losses);
        let Ok(next) = runtime.block_on(async { tokio::time::timeout(STEP, chunks.recv()).await })
        else {
            continue;
        };
        let Some((address, chunk)) = next else { break };
        let chunk = match chunk {
            Ok(chunk) => chunk,
            Err(problem) => {
                log::warn!("going on without the agent at {address}: {problem}");
                continue;
            }
        };
        if heard.insert(address) {
            started.get_or_insert_with(Instant::now);
            match &chunk.servers[..] {
                [] => log::warn!("the agent at {address} has found no server yet"),
                servers => log::info!("tracing {} through {address}", servers.join(", ")),
            }
        }
        chunk.losses.iter().for_each(|(name, count)| losses.add_named(name, *count));
        match (&mut recorder, &exporter) {
            _ if chunk.spans == 0 => {}
            (Some(recorder), _) => {
                delivered += recorder.add(&chunk.data, chunk.traces, chunk.spans)
            }
            (None, Some((sender, _))) => {
                sender.send(vec![Encoded { body: chunk.data.into(), spans: chunk.spans as usize }])
            }
            (None, None) => {}
        }
        recorder.iter_mut().for_each(|recorder| recorder.note_losses());
    }
    recorder.iter_mut().for_each(|recorder| recorder.close());
    if let Some((sender, _redirect)) = exporter {
        delivered += sender.finish(Instant::now() + targets::FLUSH_TIMEOUT);
    }
    if !chunks.is_closed() {
        log::warn!("an agent did not send its last spans in time, so they are missing");
    }
    ensure!(stopped.is_some(), "no agent is left to capture from");
    runtime.shutdown_background();
    Ok(delivered)
}
