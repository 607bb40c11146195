//! `replay`: sends recordings to a collector, at the pace that it can take.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::UNIX_EPOCH,
};

use anyhow::{Result, bail, ensure};
use borehole_model::{humanize::counted, trace_type::TypeSet};
use borehole_otlp::{
    batcher::{Batch, Batcher},
    export::{BlockingExporter, ExportResult, OtlpEndpoint},
    recording::{Line, Rewrite, Survey, json},
};

use super::{progress::Progress, reading::Inputs};
use crate::signals;

pub fn run(
    files: &[PathBuf],
    link: OtlpEndpoint,
    types: TypeSet,
    shift_to_now: bool,
) -> Result<()> {
    let rewrite = match types != TypeSet::ALL || shift_to_now {
        true => survey(files, types)?.rewrite(shift_to_now.then(now).transpose()?),
        false => Rewrite::default(),
    };
    let mut inputs = Inputs::open(files)?;
    let endpoint = link.destination.endpoint.to_string();
    let mut sender = Sender {
        blocking: BlockingExporter::new(link)?,
        progress: Progress::new(),
        share: inputs.share_read(),
        stop: signals::stop_or_hangup()?,
        accepted: 0,
        refused: 0,
        first_refusal: None,
    };
    let outcome = send_all(&mut inputs, &rewrite, &mut sender);
    log::info!("{} accepted by {endpoint}", counted(sender.accepted, "span"));
    if let Some(cause) = sender.first_refusal {
        outcome.unwrap_or_else(|error| log::error!("{error}"));
        bail!(
            "the collector refused {} of {} spans ({cause}); if they are too old for it, add --shift-to-now",
            sender.refused,
            sender.refused + sender.accepted
        );
    }
    outcome?;
    if sender.accepted == 0 && types != TypeSet::ALL {
        log::warn!("no span has one of the types {types}");
    }
    Ok(())
}

fn now() -> Result<u64> {
    Ok(UNIX_EPOCH.elapsed()?.as_nanos() as u64)
}

fn survey(files: &[PathBuf], types: TypeSet) -> Result<Survey> {
    if let Some(pipe) =
        files.iter().find(|file| file.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()))
    {
        bail!(
            "--type and --shift-to-now read each file twice, and {pipe:?} cannot be; save it first"
        );
    }
    let mut inputs = Inputs::open(files)?;
    let (mut survey, mut line) = (Survey::new(types), Line::default());
    let (mut progress, share) = (Progress::new(), inputs.share_read());
    for lines in &mut inputs.files {
        while lines.read(&mut line)? {
            progress.show(|| format!("reading: {}", share()));
            // The second reading reports what is damaged.
            json::parse(&line.bytes).iter().for_each(|document| survey.add(document));
        }
    }
    Ok(survey)
}

fn send_all(inputs: &mut Inputs, rewrite: &Rewrite, sender: &mut Sender) -> Result<()> {
    let (mut batcher, mut line) = (Batcher::default(), Line::default());
    for lines in &mut inputs.files {
        let outcome = loop {
            match lines.read(&mut line) {
                Ok(true) => {}
                ended => break ended.and_then(|_| lines.verdict()),
            }
            match json::parse_request(&line.bytes) {
                Ok(request) => batcher.add(request, |span| rewrite.apply(span)),
                Err(cause) => lines.reject(line.number, &cause),
            }
            batcher.take_full().into_iter().try_for_each(|batch| sender.send(&batch))?;
        };
        batcher.take_all().into_iter().try_for_each(|batch| sender.send(&batch))?;
        outcome?.inspect(|damage| log::warn!("{damage}"));
    }
    Ok(())
}

struct Sender {
    blocking: BlockingExporter,
    progress: Progress,
    share: Box<dyn Fn() -> String + Send + Sync>,
    stop: Arc<AtomicBool>,
    accepted: u64,
    refused: u64,
    first_refusal: Option<String>,
}

impl Sender {
    fn send(&mut self, batch: &Batch) -> Result<()> {
        const INTERRUPTED: &str = "interrupted; the rest was not sent";
        ensure!(!self.stop.load(Relaxed), INTERRUPTED);
        let state =
            format!("replaying: {}, {} sent", (self.share)(), counted(self.accepted, "span"));
        self.progress.show(|| state.clone());
        let receipt = self.blocking.deliver(&batch.request, batch.spans, |cause| {
            self.progress.show(|| format!("{state}; waiting: {cause}"));
            !self.stop.load(Relaxed)
        });
        let refused = match receipt {
            ExportResult::Accepted => 0,
            ExportResult::Refused { spans, cause } => {
                self.first_refusal.get_or_insert(cause);
                spans
            }
            ExportResult::Undelivered(_) if self.stop.load(Relaxed) => bail!(INTERRUPTED),
            ExportResult::Undelivered(advice) => bail!(advice),
        };
        self.refused += refused as u64;
        self.accepted += (batch.spans - refused) as u64;
        Ok(())
    }
}
