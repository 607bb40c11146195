//! Requests that are slow by their own work, on healthy hardware.

use std::collections::BTreeMap;

use borehole_model::{
    humanize::{count, duration},
    span::Attr,
};
use serde_json::json;

use super::cpu::hot_function;
use crate::analyze::{
    Unit,
    breakdown::Place,
    drives::DriveId,
    findings::{
        Candidate, Cause, Context, Severity,
        harm::Harm,
        suspects::{MANY_OPENS, Victim},
    },
    labels::Label,
    time_set::MILLISECOND,
};

/// A listing is worth a warning from this length, and a mention from that one.
const SLOW_LISTING: (f64, f64) = (500.0 * MILLISECOND, 50.0 * MILLISECOND);
/// Reading the traces of more requests than this would add nothing.
const MAX_READ: usize = 2000;

pub fn is_listing(operation: &str) -> bool {
    operation.contains(".List")
}

pub fn explain<'a>(
    context: &Context<'a>,
    operation: Label,
    victims: &[Victim<'a>],
) -> Vec<Candidate<'a>> {
    if is_listing(context.name(operation)) {
        return listings(context, victims, None);
    }
    let harm = Harm::of(context, victims.iter().copied());
    let Some(host) =
        harm.victims.first().filter(|_| harm.is_incident()).map(|it| it.row.attributes.host)
    else {
        return Vec::new();
    };
    // A copy or a bulk delete does as much as it is asked to. More work for the same class is news.
    let has_grown = harm.share_where(|it| context.episodes.usual(&it.row).is_some()) >= 0.75
        && harm.share >= 0.5;
    let function = hot_function(context, host, &harm.times);
    let severity = if has_grown && !function.is_empty() && harm.is_sustained(context) {
        Severity::Warning
    } else {
        Severity::Info
    };
    let name = context.name(operation);
    let claim = format!(
        "Some {name} requests are slow by their own work, and wait for nothing unusual.{function}"
    );
    let is_worth_saying = severity > Severity::Info || harm.mean_excess() >= SLOW_LISTING.0;
    is_worth_saying
        .then(|| Candidate {
            severity,
            ..Candidate::new(Cause::ExpensiveRequests, name, claim, harm)
        })
        .into_iter()
        .collect()
}

/// One finding for each bucket and top prefix. `drive` is the one that they were seen to wait for.
pub fn listings<'a>(
    context: &Context<'a>,
    victims: &[Victim<'a>],
    drive: Option<DriveId>,
) -> Vec<Candidate<'a>> {
    let (analysis, mut by_prefix) = (context.analysis, BTreeMap::<_, Vec<_>>::new());
    for victim in victims.iter().filter(|it| is_listing(context.name(it.row.attributes.operation)))
    {
        by_prefix
            .entry((victim.row.attributes.bucket, victim.row.attributes.prefix))
            .or_default()
            .push(*victim);
    }
    let mut reader = analysis.store.reader();
    let of_prefix = |((bucket, top), victims): ((Label, Label), Vec<Victim<'a>>)| {
        let harm = Harm::of(context, victims);
        let (opens, mean) = (
            harm.units.iter().map(|unit| analysis.detail(unit).opens),
            harm.took / harm.count.max(1.0),
        );
        let opens_many = opens.clone().any(|opens| opens >= MANY_OPENS) && mean >= SLOW_LISTING.1;
        (harm.is_incident() || opens_many).then_some(())?;
        let asked = harm.units.iter().take(MAX_READ).map(|unit| {
            reader.tree(unit.trace)[unit.node as usize]
                .text(Attr::Prefix)
                .unwrap_or_default()
                .to_owned()
        });
        let prefix =
            asked.reduce(|one, other| if one == other { one } else { analysis.labels[top].into() });
        let subject = format!(
            "{}/{}",
            &analysis.labels[bucket],
            prefix.as_deref().unwrap_or(&analysis.labels[top])
        );
        let opened: f64 = harm
            .units
            .iter()
            .zip(opens.clone())
            .map(|(unit, opens)| opens as f64 * f64::from(unit.weight))
            .sum();
        let mut claim = format!(
            "Listing {subject} walks many keys, and takes {} a page.",
            duration(mean as u64)
        );
        claim.extend(
            opens
                .max()
                .filter(|most| *most > 0)
                .map(|most| format!(" A page opens up to {} files and folders.", count(most))),
        );
        let in_files = |unit: &&&Unit| {
            unit.drive.is_some_and(|it| {
                analysis.detail(unit).time_in(Place::Drive(it)) >= unit.took as f32 / 2.0
            })
        };
        let drive = drive.or(harm.units.iter().find(in_files).and_then(|unit| unit.drive));
        claim.extend(drive.map(|it| {
            format!(
                " The time goes to its reads on drive {}, each of which takes a normal time.",
                analysis.drive_and_device(it)
            )
        }));
        let severity = if mean >= SLOW_LISTING.0 { Severity::Warning } else { Severity::Info };
        Some(Candidate {
            severity,
            ..Candidate::new(Cause::LargeListing, subject, claim, harm)
                .with(json!({ "files_opened": opened as u64 }))
        })
    };
    by_prefix.into_iter().filter_map(of_prefix).collect()
}
