//! Links between nodes that are slow.

use std::collections::BTreeMap;

use borehole_model::humanize::{duration, percent, times};
use serde_json::json;

use super::{Cause, MILLISECOND, Suspicion, counted_requests, total};
use crate::analyze::{Analysis, Unit, estimate::Estimate, labels::Label, links::LinkId};

const ENOUGH_CALLS: u64 = 10;
/// A link is slow from this median, and from this many times that of the faster links.
const SLOW_LINK: (f64, f64) = (10.0 * MILLISECOND, 4.0);
/// A median that is slow for any link, when there is no other to compare it with.
const SLOW_FOR_ANY: f64 = 100.0 * MILLISECOND;

struct Link {
    id: LinkId,
    ends: [Label; 2],
    median: f64,
    calls: Estimate,
}

pub fn slow_links(analysis: &Analysis) -> Vec<Suspicion<'_>> {
    let links = analysis.links.iter().map(|(id, ends, it)| Link {
        id,
        ends,
        median: it.median(),
        calls: it.count(),
    });
    let mut links: Vec<_> = links.filter(|link| link.calls.kept >= ENOUGH_CALLS).collect();
    links.sort_by(|a, b| a.median.total_cmp(&b.median));
    // One slow node of three has two of the three links.
    let usual = links.get(links.len() / 4).map(|link| link.median).filter(|_| links.len() > 1);
    let threshold = usual.map_or(SLOW_FOR_ANY, |usual| SLOW_LINK.0.max(SLOW_LINK.1 * usual));
    let mut by_host = BTreeMap::<Label, [usize; 2]>::new();
    for (link, end) in links.iter().flat_map(|link| link.ends.map(|end| (link, end))) {
        by_host.entry(end).or_default()[usize::from(link.median >= threshold)] += 1;
    }
    // A host is blamed when most of its links are slow; else the link is.
    let mut by_subject = BTreeMap::<_, Vec<_>>::new();
    for link in links.iter().filter(|link| link.median >= threshold) {
        let is_to_blame = |host: &Label| by_host[host][1] > by_host[host][0].max(1);
        let host = link.ends.into_iter().filter(is_to_blame).max_by_key(|host| by_host[host][1]);
        by_subject.entry(host.map_or(link.ends, |host| [host; 2])).or_default().push(link);
    }
    by_subject
        .into_iter()
        .filter_map(|(ends, slow)| suspect(analysis, ends, &slow, usual))
        .collect()
}

fn suspect<'a>(
    analysis: &'a Analysis,
    ends: [Label; 2],
    slow: &[&Link],
    usual: Option<f64>,
) -> Option<Suspicion<'a>> {
    let was_held = |unit: &&Unit| {
        slow.iter().any(|link| Some(link.id) == analysis.remote(unit).link)
            && f64::from(analysis.remote(unit).link_time) >= SLOW_LINK.0.max(unit.took as f64 / 5.0)
    };
    let victims: Vec<_> = analysis.requests().filter(was_held).collect();
    victims.first()?;
    let (waited, median) =
        (total(&victims, |unit| analysis.remote(unit).link_time), slow[slow.len() / 2].median);
    let mut names = ends.map(|host| &analysis.labels[host]);
    names.sort_unstable();
    let (subject, place) = match names {
        [one, other] if one == other => (one.to_owned(), format!("to {one}")),
        [one, other] => (format!("{one} - {other}"), format!("between {one} and {other}")),
    };
    let beside = usual.map(|usual| {
        format!(", {} times the {} of faster links", times(median, usual), duration(usual as u64))
    });
    let calls: Estimate = slow.iter().map(|link| link.calls).sum();
    Some(Suspicion {
        cause: Cause::Network,
        subject,
        sentence: format!(
            "The network {place} is slow, or short of CPU at its ends: a call spends {} on the way there and back{}. No drive has a part in that. {} waited {} for it, {} of their time.",
            duration(median as u64),
            beside.unwrap_or_default(),
            counted_requests(&victims),
            duration(waited as u64),
            percent(waited, total(&victims, |unit| unit.took as f32))
        ),
        figures: json!({ "calls": calls.rounded(), "median_ns": median as u64, "faster_links_ns": usual.map(|it| it as u64) }),
        victims,
        time_lost: waited,
        example: None,
    })
}
