//! What can be said of slow requests when no cause can be named: where their time went, and what
//! they share.

use borehole_model::humanize::{count, counted, duration, percent};

use super::{Candidate, Context, Severity, harm::Harm, suspects::Victim};
use crate::analyze::{
    contrast::Population, groups, request_log::Row, time_set::MILLISECOND, time_spent::Place,
};

/// A request that lost this much stands out, even alone.
const NOTABLE: f64 = 100.0 * MILLISECOND;
/// The tail of an operation begins at this many times its median.
const TAIL: f64 = 5.0;
const ENOUGH_REQUESTS: u32 = 20;

/// `left` are the victims that no finding explains.
pub fn verdict<'a>(
    context: &Context<'a>,
    found: &[Candidate],
    mut left: Vec<Victim<'a>>,
) -> (String, Vec<Place>) {
    let (analysis, heading) = (context.analysis, counted(found.len() as u64, "finding"));
    if found.iter().any(|it| it.severity > Severity::Info) {
        return (super::heading(found.len()), Vec::new());
    }
    if !Harm::of(context, left.iter().copied()).is_incident() {
        left.retain(|victim| victim.excess >= NOTABLE);
    }
    let harm = Harm::of(context, left);
    let heading =
        if found.is_empty() { "No finding".into() } else { format!("{heading} for information") };
    let mut verdict = match harm.victims.iter().map(|it| it.row.took as u64).max() {
        _ if analysis.log.requests().next().is_none() => {
            format!("{heading}: the recording holds no requests.")
        }
        None if found.is_empty() => "No finding, and no request stands out as slow.".into(),
        None => format!("{heading}, and no other request stands out as slow."),
        Some(longest) => {
            let worst = groups::slowest(harm.units.iter().copied(), 1);
            let trace =
                worst.first().map(|unit| format!(" (trace {})", analysis.store.id(unit.trace)));
            format!(
                "{heading}. {} took long, up to {}{}, and the data does not show a cause.",
                harm.counted_and_described(context),
                duration(longest),
                trace.unwrap_or_default()
            )
        }
    };
    verdict.extend(tail(context));
    let failed: f64 =
        analysis.log.requests().filter(|row| row.attributes.failed).map(|row| row.count).sum();
    if failed > 0.0 {
        verdict += &format!(
            " {} failed, or lost the client; search for is:error.",
            counted(failed.round() as u64, "request")
        );
    }
    (verdict, analysis.time_spent(&harm.units))
}

/// Slow against fast, for the operation that has the most time, if its tail has most of that.
fn tail(context: &Context) -> Option<String> {
    let (log, time) = (&context.analysis.log, |rows: &[&Row]| {
        rows.iter().map(|it| it.took * it.count).sum::<f64>()
    });
    let mut rows: Vec<_> = log.requests().filter(|row| !row.attributes.is_error()).collect();
    rows.sort_by_key(|row| (row.attributes.operation, row.took as u64));
    let operations = rows.chunk_by(|a, b| a.attributes.operation == b.attributes.operation);
    let rows = operations.max_by(|a, b| time(a).total_cmp(&time(b)))?;
    let (all, mut below) = (rows.iter().map(|row| row.count).sum::<f64>(), 0.0);
    let median = rows.iter().find(|row| {
        below += row.count;
        below >= all / 2.0
    });
    let least = TAIL * median?.took;
    let (fast, slow) = rows.split_at(rows.partition_point(|row| row.took < least));
    let [those, rest]: [Population; 2] =
        [slow, fast].map(|rows| rows.iter().map(|row| (context.values(row), row.count)).collect());
    let (shared, kept) =
        (those.contrast(&rest), slow.iter().map(|row| u64::from(row.kept)).sum::<u64>());
    (kept >= ENOUGH_REQUESTS.into() && time(slow) >= time(fast) && !shared.0.is_empty()).then(
        || {
            format!(
                " The slowest {} of {} have {} of its time, and most are {}.",
                count(slow.iter().map(|row| row.count).sum::<f64>().round() as u64),
                context.name(rows[0].attributes.operation),
                percent(time(slow), time(rows)),
                shared.in_words("requests")
            )
        },
    )
}
