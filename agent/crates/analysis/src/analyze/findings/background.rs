//! Work that no request caused, competing with requests for the drives.

use borehole_model::humanize::{duration, percent, size, times};
use serde_json::json;

use super::{
    Cause, MILLISECOND, Suspicion, counted_requests, grouped, kept_total, requests, total,
};
use crate::analyze::{Analysis, Unit, groups::figures_by, index::Role};

/// Background work is heavy from this many calls a second, and this share of the requests' own.
const HEAVY: (f32, f32) = (200.0, 0.5);
/// On each side of the comparison.
const ENOUGH_REQUESTS: usize = 10;
const SLOWDOWN: f64 = 1.5;
const ENOUGH_TIME: f64 = 250.0 * MILLISECOND;

pub fn competing(analysis: &Analysis) -> Vec<Suspicion<'_>> {
    if analysis.activity.background.is_empty() {
        return Vec::new();
    }
    let candidates = analysis.requests().filter(|unit| !requests::is_explained(analysis, unit));
    let by_host = grouped(candidates.collect(), |unit| unit.host);
    by_host.into_iter().filter_map(|units| on_host(analysis, units)).collect()
}

fn on_host<'a>(analysis: &'a Analysis, units: Vec<&'a Unit>) -> Option<Suspicion<'a>> {
    let host = units.first()?.host;
    let (victims, quiet): (Vec<_>, Vec<_>) = units.into_iter().partition(|unit| {
        let work = analysis.activity.during(host, unit.start, unit.end());
        work.background >= HEAVY.0.max(HEAVY.1 * work.requests)
    });
    let usual = figures_by(quiet.into_iter(), Unit::class);
    let usual = |unit: &Unit| {
        usual.get(&unit.class()).filter(|figures| figures.kept >= ENOUGH_REQUESTS as u64)
    };
    let comparable: Vec<_> = victims.iter().copied().filter(|unit| usual(unit).is_some()).collect();
    let (time_lost, effect) = if comparable.len() >= ENOUGH_REQUESTS {
        let usual_mean =
            |unit: &Unit| usual(unit).map_or(0.0, |it| it.total_ns as f32 / it.count as f32);
        let (took, expected) =
            (total(&comparable, |unit| unit.took as f32), total(&comparable, usual_mean));
        // Most must be slower, or one stall of another kind would pass for this.
        let is_slower = |unit: &&&Unit| usual(unit).is_some_and(|usual| unit.took > usual.p50_ns);
        let (slower, count) =
            (total(comparable.iter().filter(is_slower), |_| 1.0), total(&comparable, |_| 1.0));
        let kept_loss = kept_total(&comparable, |unit| unit.took as f32 - usual_mean(unit));
        if took < SLOWDOWN * expected || kept_loss < ENOUGH_TIME || slower * 3.0 < count * 2.0 {
            return None;
        }
        let mean = |sum: f64| duration((sum / count) as u64);
        let effect = format!(
            "While it ran, {} took {} on average, {} times the {} of their kind at other times.",
            counted_requests(&comparable),
            mean(took),
            times(took, expected),
            mean(expected)
        );
        (took - expected, effect)
    } else {
        without_comparison(analysis, &victims)?
    };

    let efforts = analysis.activity.background.iter().filter(|((on, _), _)| *on == host);
    let ((_, name), effort) = efforts.max_by(|(_, a), (_, b)| a.work.total_cmp(&b.work))?;
    let share = percent(analysis.activity.background_share(host), 1.0);
    let its_units = analysis
        .units
        .iter()
        .filter(|unit| (unit.role, unit.host, unit.name) == (Role::Background, host, *name));
    let longest = its_units.max_by_key(|unit| unit.took)?;
    let (name, host) = (&analysis.labels[*name], &analysis.labels[host]);
    Some(Suspicion {
        cause: Cause::BackgroundWork,
        subject: name.into(),
        sentence: format!(
            "Background work competes for the drives of {host}: it is {share} of their work, most of it {name} ({} calls, {}). {effect}",
            effort.calls,
            size(effort.bytes as u64)
        ),
        figures: json!({
            "node": host,
            "calls": effort.calls.rounded(),
            "bytes": effort.bytes as u64,
            "background_trace_id": analysis.store.id(longest.trace).to_string(),
        }),
        victims,
        time_lost,
        example: None,
    })
}

/// With no quiet stretch to compare with, the work has to keep a drive busy for half the time.
fn without_comparison(analysis: &Analysis, victims: &[&Unit]) -> Option<(f64, String)> {
    let (host, length) =
        (victims.first()?.host, (analysis.extent.end - analysis.extent.start) as f64);
    let drives = analysis.drives.iter().filter(|(_, drive)| drive.host == host);
    let (id, drive) = drives.max_by(|(_, a), (_, b)| a.background.total_cmp(&b.background))?;
    let in_calls = total(victims, |unit| unit.io_time);
    let effect = format!(
        "It had a call in progress on {} for {} of the recording, while {} spent {} of their time in file calls. There is no quiet stretch to compare with.",
        analysis.drive_name(id),
        percent(drive.background.min(length), length),
        counted_requests(victims),
        percent(in_calls, total(victims, |unit| unit.took as f32)),
    );
    (victims.len() >= ENOUGH_REQUESTS
        && drive.background >= length / 2.0
        && kept_total(victims, |unit| unit.io_time) >= ENOUGH_TIME)
        .then_some((in_calls, effect))
}
