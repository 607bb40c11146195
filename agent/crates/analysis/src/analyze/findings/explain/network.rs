//! Waits on the way to another node, and waits for clients.

use std::collections::BTreeMap;

use borehole_model::humanize::{count, duration, percent, size, times};
use serde_json::json;

use crate::analyze::{
    Unit,
    estimate::Estimate,
    findings::{
        Candidate, Cause, Context, Severity,
        harm::Harm,
        peers::median,
        suspects::{Source, Suspects, Victim, time_lost},
    },
    hardware,
    labels::Label,
    request_log::Row,
    time_set::{MILLISECOND, SECOND, TimeSet},
};

/// A node is blamed for its links when they have this share of the time that all links lost.
const MOST: f64 = 0.85;
/// A link is lossy from this many packets sent again or out of order, and this share of all.
const LOSS: (f64, f64) = (5.0, 0.005);
const PACKET_BYTES: f64 = 1448.0;
/// A client is slow if a request loses this long to it.
const SLOW_CLIENT: f64 = 400.0 * MILLISECOND;
/// When this many clients are slow together, and no other is quick, the server's own link is.
const MANY_CLIENTS: usize = 3;
const LARGE_BODY: f32 = 1e6;

pub fn links<'a>(context: &Context<'a>, suspects: &Suspects<'a>) -> Option<Candidate<'a>> {
    let mut links: Vec<_> = suspects
        .iter()
        .filter_map(|(source, victims)| match source {
            Source::Link(ends) => Some((*ends, victims)),
            _ => None,
        })
        .collect();
    if !context.outliers.links.is_empty() {
        links.retain(|(ends, _)| context.outliers.links.contains(ends));
    }
    let (all, mut by_host) = (
        links.iter().map(|(_, victims)| time_lost(victims)).sum::<f64>(),
        BTreeMap::<_, f64>::new(),
    );
    for (ends, victims) in &links {
        ends.iter().for_each(|host| *by_host.entry(*host).or_default() += time_lost(victims));
    }
    // Both ends of a single link have all of its time.
    let are_alike = context.outliers.links.is_empty()
        && context.outliers.usual_transit.is_some_and(|it| it >= hardware::ROUND_TRIP);
    by_host.retain(|_, lost| *lost >= MOST * all && !are_alike);
    let mut names: Vec<_> = by_host.keys().map(|host| context.name(*host)).collect();
    names.sort_unstable();
    links.retain(|(ends, _)| by_host.keys().all(|host| ends.contains(host)));
    let (subject, place) = match names[..] {
        [one] => (one.to_owned(), format!("to {one}")),
        [one, other] => (format!("{one} - {other}"), format!("between {one} and {other}")),
        _ => ("all nodes".into(), "between all the nodes".into()),
    };
    let harm = Harm::of(context, links.iter().flat_map(|(_, victims)| victims.iter().copied()));
    let stands_out = !context.outliers.links.is_empty();
    let transits =
        || links.iter().filter_map(|(ends, _)| context.analysis.links.transits.get(ends));
    let (usual, transit) =
        (context.outliers.usual_transit, median(transits().map(|it| it.median())).unwrap_or(0.0));
    // Nodes that are short of CPU for a moment look the same.
    let is_steady = transit >= 20.0 * MILLISECOND
        || harm.is_sustained(context) && harm.mean_excess() >= 50.0 * MILLISECOND;
    (harm.is_incident() && (stands_out || is_steady)).then_some(())?;
    let evidence = match usual.filter(|_| stands_out) {
        Some(usual) => format!(
            "a call spends {} on the way there and back, {} times the {} of faster links",
            duration(transit as u64),
            times(transit, usual),
            duration(usual as u64)
        ),
        None => format!(
            "a request's calls spend {} too long on the way there and back",
            duration(harm.mean_excess() as u64)
        ),
    };
    let hosts = links.iter().flat_map(|(ends, _)| ends);
    let loss = hosts.filter_map(|host| retransmitted(context, *host, &harm.times)).reduce(f64::max);
    let loss =
        loss.map(|share| format!(" {} of the packets were sent again.", percent(share, 1.0)));
    let claim = format!(
        "The network {place} is slow, or short of CPU at its ends: {evidence}. No drive has a part in that.{}",
        loss.unwrap_or_default()
    );
    let calls: Estimate = transits().map(|it| it.count()).sum();
    let figures = json!({ "calls": calls.rounded(), "median_ns": transit as u64, "faster_links_ns": usual.map(|it| it as u64) });
    Some(Candidate::new(Cause::Network, subject, claim, harm).with(figures))
}

/// The share of a host's packets that were sent again, if that is unusual.
fn retransmitted(context: &Context, host: Label, times: &TimeSet) -> Option<f64> {
    let (usage, _) = context.analysis.readings.usage(host, times);
    Some(usage.tcp_retransmits as f64 / usage.tcp_segments.max(1) as f64)
        .filter(|share| *share >= 0.01 && usage.tcp_retransmits >= 50)
}

pub fn clients<'a>(context: &Context<'a>, suspects: &Suspects<'a>) -> Vec<Candidate<'a>> {
    let of_client = |(source, victims): (&Source, &Vec<Victim<'a>>)| {
        let Source::Client(client) = source else { return None };
        let client = context.name(*client);
        lossy(context, client, victims).or_else(|| slow_client(context, client, victims))
    };
    let mut found: Vec<_> = suspects.iter().filter_map(of_client).collect();
    let slow: Vec<_> = found.iter().flat_map(|it| &it.harm.victims).copied().collect();
    let harm = Harm::of(context, slow);
    let is_quick =
        |row: &&Row| row.bytes >= LARGE_BODY && f64::from(row.client_wait) < row.took / 4.0;
    if found.len() >= MANY_CLIENTS
        && harm.share >= 0.1
        && !context.rows_during(&harm.times).any(|row| is_quick(&row))
    {
        let host = context.name(harm.victims[0].row.attributes.host);
        let claim = format!(
            "The network of {host} is slow: the server waits for {} clients at once, and no other moves much data quickly.",
            found.len()
        );
        found = vec![Candidate::new(Cause::Network, host, claim, harm)];
    }
    found
}

fn lossy<'a>(context: &Context<'a>, client: &str, victims: &[Victim<'a>]) -> Option<Candidate<'a>> {
    let (analysis, harm) = (context.analysis, Harm::of(context, victims.iter().copied()));
    // A client that does not read fills its window. Behind a lost packet, it would read if it could.
    let has_room = |unit: &&&Unit| analysis.detail(unit).window_full < unit.client_wait / 2.0;
    let waiting = || harm.units.iter().filter(has_room);
    let lost: f64 = waiting().map(|unit| f64::from(analysis.detail(unit).lost_packets)).sum();
    let packets = waiting().map(|unit| f64::from(unit.bytes)).sum::<f64>() / PACKET_BYTES;
    let evidence = match harm.victims.first().filter(|_| harm.is_incident())? {
        _ if lost >= LOSS.0.max(LOSS.1 * packets) => {
            format!(
                "in the traces, {} of about {} were sent again or came out of order",
                count(lost as u64),
                count(packets.max(lost) as u64)
            )
        }
        first if harm.units.is_empty() => {
            format!(
                "the server sent {} of all its packets again",
                percent(retransmitted(context, first.row.attributes.host, &harm.times)?, 1.0)
            )
        }
        _ => return None,
    };
    let claim = format!("The network to client {client} loses packets: {evidence}.");
    Some(
        Candidate::new(Cause::Network, client, claim, harm)
            .with(json!({ "lost_packets": lost as u64 })),
    )
}

fn slow_client<'a>(
    context: &Context<'a>,
    client: &str,
    victims: &[Victim<'a>],
) -> Option<Candidate<'a>> {
    let harm = Harm::of(context, victims.iter().copied().filter(|it| it.excess >= SLOW_CLIENT));
    let sum = |part: &dyn Fn(&Victim) -> f32| {
        harm.victims.iter().map(|it| f64::from(part(it)) * it.row.count).sum::<f64>()
    };
    let (bytes, waited) = (sum(&|it| it.row.bytes), sum(&|it| it.row.client_wait));
    let reads =
        harm.share_where(|it| context.name(it.row.attributes.operation).contains(".Get")) > 0.5;
    let rate = (bytes / waited * SECOND) as u64;
    let claim = format!(
        "Client {client}, or the network to it, is slow: it {} at {}/s.",
        if reads { "reads" } else { "sends" },
        size(rate)
    );
    let figures = json!({ "bytes": bytes as u64, "bytes_per_second": rate });
    (!harm.victims.is_empty()).then(|| Candidate {
        severity: Severity::Info,
        ..Candidate::new(Cause::SlowClient, client, claim, harm).with(figures)
    })
}
