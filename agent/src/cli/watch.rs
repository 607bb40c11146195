//! `watch`: prints traces as trees, from the running agents or from probes of its own.

use std::{
    io::Cursor,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use anyhow::Result;
use borehole_model::span::Trace;
use borehole_otlp::recording::{Line, Lines, traces_in};

use super::{
    arguments::{Capture, Limit},
    captures::{Captures, request_for},
    scope_flags::AgentFlags,
};
use crate::{
    daemon::{
        notices::{self, LossReporter},
        targets::FLUSH_TIMEOUT,
        trace,
    },
    signals,
    sinks::terminal,
    tap::CaptureRequest,
};

pub fn run(capture: &Capture, limit: &Limit, agents: &AgentFlags) -> Result<()> {
    let ((target, shown), plan) = (super::own_target(capture.entries())?, limit.plan());
    let request = CaptureRequest { as_recording: true, ..request_for(&target, &shown) };
    let Some(mut captures) = Captures::of_running_agents(capture, agents, request)? else {
        return trace::run_and_report(capture.options(), vec![target], plan);
    };
    let (stop, losses) = (signals::stop_or_hangup()?, plan.losses);
    let (terminal, mut reporter) = (terminal::start(losses.clone()), LossReporter::new());
    while !(captures.is_over() || terminal.is_broken()) {
        if stop.load(Relaxed) || captures.left(plan.duration) == Some(Duration::ZERO) {
            captures.end();
        }
        reporter.report(None, &losses);
        let Some((_, chunk)) = captures.next() else { continue };
        chunk.losses.iter().for_each(|(name, count)| losses.add_named(name, *count));
        if chunk.spans > 0 {
            terminal.send(traces_of(chunk.data)?);
        }
    }
    let has_reader = !terminal.is_broken();
    notices::stopped(terminal.finish(Instant::now() + FLUSH_TIMEOUT), &losses);
    if has_reader { captures.finish() } else { Ok(()) }
}

fn traces_of(members: Vec<u8>) -> Result<Vec<Trace>> {
    let mut lines = Lines::new("an agent's spans".as_ref(), Cursor::new(members))?;
    let (mut line, mut traces) = (Line::default(), Vec::new());
    while lines.read(&mut line)? {
        traces.extend(traces_in(&line.bytes).map_err(anyhow::Error::msg)?);
    }
    Ok(traces)
}
