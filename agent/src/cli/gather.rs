//! `record --cluster` and `proxy --cluster`: takes in the spans of every agent.

use std::{
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::Result;
use borehole_otlp::{encode::Encoded, export};

use super::{
    arguments::{Capture, WholeCluster},
    captures::{Captures, request_for},
};
use crate::{
    config::{Shown, Target},
    daemon::{notices::LossReporter, targets, trace::Plan},
    signals,
    tap::CaptureRequest,
};

/// `shown` are the settings of `target`. Returns how many spans were delivered.
pub fn run(
    whole: &WholeCluster,
    capture: &Capture,
    target: Target,
    shown: &[Shown],
    plan: Plan,
) -> Result<u64> {
    if target.metrics.is_some() {
        log::warn!("--cluster brings no metrics; set metrics on a target of each agent");
    }
    let Plan { duration, mut recorder, mut observe, losses, .. } = plan;
    let stop = signals::stop_or_hangup()?;
    let request =
        CaptureRequest { as_recording: recorder.is_some(), ..request_for(&target, shown) };
    let mut captures = Captures::of_cluster(capture, &whole.control(), request)?;
    let exporter = target.link.map(|link| export::forward(link, losses.clone())).transpose()?;
    let (mut reporter, mut delivered) = (LossReporter::new(), 0);
    while !captures.is_over() {
        let left = captures.left(duration);
        let goes_on = match observe.as_mut().filter(|_| captures.has_started()) {
            Some(observe) => observe(left)?,
            None => true,
        };
        if !goes_on || stop.load(Relaxed) || left == Some(Duration::ZERO) {
            captures.end();
        }
        reporter.report(None, &losses);
        let Some((_, chunk)) = captures.next() else { continue };
        chunk.losses.iter().for_each(|(name, count)| losses.add_named(name, *count));
        match (&mut recorder, &exporter) {
            // A recording's statistics come in chunks without spans.
            (Some(recorder), _) => {
                delivered += recorder.add(&chunk.data, chunk.traces, chunk.spans)
            }
            (None, Some((sender, _))) if chunk.spans > 0 => {
                sender.send(vec![Encoded { body: chunk.data.into(), spans: chunk.spans as usize }])
            }
            _ => {}
        }
        recorder.iter_mut().for_each(|recorder| recorder.note_losses());
    }
    recorder.iter_mut().for_each(|recorder| recorder.close());
    if let Some((sender, _redirect)) = exporter {
        delivered += sender.finish(Instant::now() + targets::FLUSH_TIMEOUT);
    }
    captures.finish().map(|()| delivered)
}
