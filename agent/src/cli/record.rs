//! `record`: captures to a file.

use std::{
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow, bail};
use borehole_model::{humanize, loss::Losses};
use borehole_probe::host;

use super::{
    arguments::{Capture, Recording, WholeCluster},
    gather,
    output_file::OutputFile,
    progress::Progress,
};
use crate::{
    config::{Entry, Key, Scope, recorded_settings},
    daemon::trace::{self, Plan},
    signals,
    sinks::{Full, Recorder, Tally, file_name},
};

/// A call that never returns would otherwise be missing from the recording of a sick node.
const STUCK_AFTER: &str = "10s";

pub fn run(
    capture: Capture,
    duration: Option<Duration>,
    recording: &Recording,
    whole: &WholeCluster,
) -> Result<()> {
    let stuck_after = Entry::new(&Scope::default_target(), Key::StuckAfter, STUCK_AFTER, "record");
    let (target, shown) = super::own_target([capture.entries(), vec![stuck_after]].concat())?;
    if !whole.cluster {
        host::check_privileges()?;
    }
    // Caught, so that a limit on file size is a failed write like any other.
    signals::flag(&[signals::SIGXFSZ])?;
    let path = recording.output.clone().unwrap_or_else(usual_name);
    let mut output = OutputFile::create(&path, recording.force)?;
    let (losses, tally) = (Arc::<Losses>::default(), Arc::<Tally>::default());
    let mut recorder = Recorder {
        file: output.file.try_clone()?,
        size_limit: recording.max_size,
        added: target.resource.clone(),
        losses: losses.clone(),
        tally: tally.clone(),
        noted: String::new(),
    };
    let cannot_write = |error: &dyn std::error::Error| {
        format!("cannot write {path:?}: {error}; free some space, or record elsewhere with -o")
    };
    let length =
        duration.map(|time| ("duration".into(), humantime::format_duration(time).to_string()));
    let settings = recorded_settings(shown.clone(), target.redaction.hides_any()).chain(length);
    recorder.introduce(settings).map_err(|error| anyhow!(cannot_write(&error)))?;

    let (mut progress, mut began) = (Progress::new(), None);
    let sizes = || {
        let (traces, bytes) = (tally.traces.load(Relaxed), tally.bytes.load(Relaxed));
        format!("{}, {}", humanize::counted(traces, "trace"), humanize::size(bytes))
    };
    let mut observe = |left: Option<Duration>| {
        output.keep()?;
        let elapsed = began.get_or_insert_with(Instant::now).elapsed();
        progress.show(|| {
            let time = match left {
                Some(left) => format!("{} left", humanize::clock(left)),
                None => format!("{} so far, Ctrl-C ends it", humanize::clock(elapsed)),
            };
            format!("recording: {time}, {}; lost: {}", sizes(), losses.in_words())
        });
        Ok(tally.full.get().is_none())
    };
    let plan = Plan {
        duration,
        losses: losses.clone(),
        recorder: Some(recorder),
        observe: Some(&mut observe),
        ..Plan::default()
    };
    let spans = match whole.cluster {
        true => gather::run(whole, &capture, target, &shown, plan)?,
        false => trace::run(capture.options(), vec![target], plan)?,
    };
    drop(progress);
    let Some(began) = began else {
        log::info!("stopped before any server was traced, so nothing was recorded");
        return Ok(());
    };
    // The time that it takes to detach and to flush is not part of a recording of a set length.
    let length = began.elapsed().min(duration.unwrap_or(Duration::MAX));
    log::info!(
        "recorded {} in {} to {path:?}: {}; lost: {}",
        humanize::counted(spans, "span"),
        humanize::clock(length),
        sizes(),
        losses.in_words()
    );
    match tally.full.get() {
        Some(Full::Failed(error)) => {
            bail!("{}. The recording is whole up to its last flush", cannot_write(error))
        }
        Some(Full::SizeLimit) => log::warn!(
            "stopped at --max-size {}; raise it, or lower --sample-rate",
            humanize::size(recording.max_size)
        ),
        None if path.as_os_str() != "-" => log::info!("read it with: borehole analyze {path:?}"),
        None => {}
    }
    Ok(())
}

fn usual_name() -> PathBuf {
    file_name("borehole", humantime::format_rfc3339_seconds(SystemTime::now())).into()
}
