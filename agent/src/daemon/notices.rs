//! What the capturing commands tell their user while they run.

use std::time::{Duration, Instant};

use borehole_model::loss::{Loss, Losses};

use super::pipeline::Pipeline;

const LOSS_REPORT_PERIOD: Duration = Duration::from_secs(10);

pub struct LossReporter {
    at: Instant,
    reported: String,
    told_of_tls: bool,
}

impl LossReporter {
    pub fn new() -> Self {
        Self { at: Instant::now(), reported: String::new(), told_of_tls: false }
    }

    pub fn report(&mut self, pipeline: Option<&mut Pipeline>, losses: &Losses) {
        if !self.told_of_tls && losses.get(Loss::TlsConnection) > 0 {
            self.told_of_tls = true;
            log::warn!(
                "some requests over TLS cannot be read, so their other spans come without an S3 span; `borehole doctor` says why"
            );
        }
        if self.at.elapsed() >= LOSS_REPORT_PERIOD {
            self.at = Instant::now();
            pipeline.into_iter().for_each(Pipeline::count_skipped_runs);
            if std::mem::replace(&mut self.reported, losses.summary()) != self.reported {
                log::warn!("lost so far: {}", self.reported);
            }
        }
    }
}

pub fn stopped(delivered: u64, losses: &Losses) {
    log::info!("stopped; {delivered} spans delivered; lost: {}", losses.in_words());
}
