//! Requests that queue on one key. Who holds its lock is not seen: the evidence is idle time while
//! others on the key are at work, which requests on other keys do not have.

use borehole_model::{
    humanize::{duration, percent},
    span::Attr,
    trace_type::TraceType,
};
use serde_json::json;

use super::{
    Cause, MAX_FINDINGS, MILLISECOND, SECOND, Suspicion, counted_requests, grouped, kept_total,
    total,
};
use crate::analyze::{Analysis, Unit, groups::figures_by};

/// A request was held up if it was idle for this long, and for this share of its time.
const IDLE: (f64, f64) = (50.0 * MILLISECOND, 0.5);
/// It also has to take this many times the median of its kind on keys without a queue.
const SLOWDOWN: f64 = 5.0;
const ENOUGH_TIME: f64 = SECOND;

/// Adds the time of a queue to the finding, among `others`, that explains the request at its head.
/// A slow client's goes to the queue instead: but for the lock, it would harm only itself.
pub fn on_keys<'a>(analysis: &'a Analysis, others: &mut [Suspicion<'a>]) -> Vec<Suspicion<'a>> {
    let idle = |unit: &Unit| {
        let remote = analysis.remote(unit);
        let in_calls = unit.io_time + remote.link_time + remote.service_time + unit.client_wait;
        unit.took as f32 - in_calls - analysis.delays_of(unit).total()
    };
    let is_held = |unit: &Unit| f64::from(idle(unit)) >= IDLE.0.max(IDLE.1 * unit.took as f64);
    let suspects = analysis.requests().filter(|unit| unit.object != 0 && is_held(unit));
    let objects: foldhash::HashSet<_> = suspects.map(|unit| unit.object).collect();
    let on_objects = analysis.requests().filter(|unit| objects.contains(&unit.object)).collect();
    let queues =
        grouped(on_objects, |unit| unit.object).into_iter().map(|units| behind_others(&units));
    let mut queues: Vec<_> =
        queues.filter(|queue| kept_total(queue, idle) >= ENOUGH_TIME).collect();
    if queues.is_empty() {
        return Vec::new();
    }
    let contended: foldhash::HashSet<_> = queues.iter().map(|queue| queue[0].object).collect();
    let usual = figures_by(
        analysis.requests().filter(|unit| !contended.contains(&unit.object)),
        Unit::class,
    );
    // Without file calls in the recording, only a comparison tells waiting from working.
    let is_unusual = |unit: &Unit| match usual.get(&unit.class()) {
        Some(usual) => unit.took as f64 >= SLOWDOWN * usual.p50_ns as f64,
        None => analysis.has(TraceType::Os),
    };
    queues.iter_mut().for_each(|queue| queue.retain(|unit| is_held(unit) && is_unusual(unit)));
    queues.retain(|queue| kept_total(queue, idle) >= ENOUGH_TIME);
    queues.sort_by_cached_key(|queue| -total(queue, idle) as i64);
    queues.truncate(MAX_FINDINGS);

    let mut reader = analysis.store.reader();
    let of_queue = |victims: Vec<&'a Unit>| {
        let (first, waited) = (victims[0], total(&victims, idle));
        let longest = victims.iter().map(|unit| idle(unit)).fold(0.0, f32::max);
        let on_key = |other: &Suspicion<'a>| -> Vec<&'a Unit> {
            other.victims.iter().copied().filter(|unit| unit.object == first.object).collect()
        };
        let time_on_key = |other: &Suspicion<'a>| total(&on_key(other), |unit| unit.took as f32);
        let mut time_lost = waited;
        let head = others.iter_mut().find(|it| time_on_key(it) >= f64::from(longest) / 2.0);
        let head = head.map(|other| {
            if other.cause != Cause::SlowClient {
                other.time_lost += waited;
                return format!(" Those ahead of them were held up by {}.", other.subject);
            }
            time_lost += time_on_key(other);
            let holder = &analysis.labels[on_key(other)[0].name];
            format!(" Ahead of them, {holder} waited for its client, {}.", other.subject)
        });
        let tree = reader.tree(first.trace);
        let key = tree[first.node as usize].text(Attr::Key).unwrap_or_default();
        let subject = format!("{}/{key}", &analysis.labels[first.bucket]);
        Suspicion {
            cause: Cause::Lock,
            sentence: format!(
                "Requests queue on the key {subject}: {} sat idle for {}, {} of their time, while others on that key were at work.{}",
                counted_requests(&victims),
                duration(waited as u64),
                percent(waited, total(&victims, |unit| unit.took as f32)),
                head.unwrap_or_default()
            ),
            subject,
            figures: json!({ "longest_wait_ns": longest as u64 }),
            victims,
            time_lost,
            example: None,
        }
    };
    queues.into_iter().map(of_queue).collect()
}

/// Those during which another request on the key ended, or went on from before, one of the two
/// being a write. They come in order of their starts.
fn behind_others<'a>(units: &[&'a Unit]) -> Vec<&'a Unit> {
    let (mut any_end, mut write_end, mut outlasted) = (0, 0, foldhash::HashSet::default());
    for unit in units {
        if unit.end() <= if unit.writes { any_end } else { write_end } {
            outlasted.insert((unit.trace, unit.node));
        }
        any_end = any_end.max(unit.end());
        write_end = if unit.writes { write_end.max(unit.end()) } else { write_end };
    }
    let mut by_end = units.to_vec();
    by_end.sort_by_key(|unit| unit.end());
    let (mut any_end, mut write_end) = (0, 0);
    by_end.retain(|unit| {
        let was_behind = unit.start < if unit.writes { any_end } else { write_end };
        any_end = unit.end();
        write_end = if unit.writes { any_end } else { write_end };
        was_behind || outlasted.contains(&(unit.trace, unit.node))
    });
    by_end
}
