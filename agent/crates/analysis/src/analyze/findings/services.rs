//! Other services that requests wait for, such as a key server or an authorisation webhook.

use borehole_model::humanize::{duration, percent};
use serde_json::json;

use super::{Cause, MILLISECOND, SECOND, Suspicion, counted_requests, grouped, kept_total, total};
use crate::analyze::{Analysis, Unit};

/// A request was held up if it waited for one service this long, and this share of its time.
const WAIT: (f64, f64) = (100.0 * MILLISECOND, 0.5);
const ENOUGH_TIME: f64 = SECOND;

pub fn holds_up(analysis: &Analysis, unit: &Unit) -> bool {
    f64::from(analysis.remote(unit).service_time) >= WAIT.0.max(WAIT.1 * unit.took as f64)
}

pub fn slow<'a>(analysis: &'a Analysis) -> Vec<Suspicion<'a>> {
    let of_service = |victims: Vec<&'a Unit>| {
        let (service, waited) = (
            &analysis.labels[analysis.remote(victims[0]).service],
            total(&victims, |unit| analysis.remote(unit).service_time),
        );
        let mean = (waited / total(&victims, |_| 1.0)) as u64;
        let evidence = kept_total(&victims, |unit| analysis.remote(unit).service_time);
        (evidence >= ENOUGH_TIME).then(|| Suspicion {
            cause: Cause::Dependency,
            subject: service.into(),
            sentence: format!(
                "The service at {service}, or the way to it, is slow: {} waited {} each for its answers, {} of their time.",
                counted_requests(&victims),
                duration(mean),
                percent(waited, total(&victims, |unit| unit.took as f32))
            ),
            figures: json!({ "mean_wait_ns": mean }),
            victims,
            time_lost: waited,
            example: None,
        })
    };
    let victims = analysis.requests().filter(|unit| holds_up(analysis, unit)).collect();
    grouped(victims, |unit| analysis.remote(unit).service)
        .into_iter()
        .filter_map(of_service)
        .collect()
}
