//! Links to clients that lose packets.

use borehole_model::humanize::{count, duration, percent};
use serde_json::json;

use super::{Cause, MILLISECOND, SECOND, Suspicion, counted_requests, grouped, kept_total, total};
use crate::analyze::{Analysis, Unit};

/// A request waited for the link if that took this long, and this share of it.
const WAIT: (f64, f64) = (100.0 * MILLISECOND, 0.5);
/// A link is lossy from this many packets sent again or out of order, and this share of all.
const LOSS: (f64, f64) = (5.0, 0.005);
const PACKET_BYTES: f64 = 1448.0;

pub fn on_links(analysis: &Analysis) -> Vec<Suspicion<'_>> {
    let has_waited =
        |unit: &&Unit| f64::from(unit.client_wait) >= WAIT.0.max(WAIT.1 * unit.took as f64);
    // A client that does not read fills its window. Behind a lost packet, it would read if it could.
    let has_room = |unit: &&Unit| analysis.delays_of(unit).window_full < unit.client_wait / 2.0;
    let waiting = analysis.requests().filter(has_waited).filter(has_room).collect();
    grouped(waiting, |unit| unit.client)
        .into_iter()
        .filter_map(|it| suspect(analysis, it))
        .collect()
}

fn suspect<'a>(analysis: &'a Analysis, victims: Vec<&'a Unit>) -> Option<Suspicion<'a>> {
    let lost_packets = |unit: &Unit| analysis.delays_of(unit).lost_packets;
    let is_enough = kept_total(&victims, lost_packets) >= LOSS.0
        && kept_total(&victims, |unit| unit.client_wait) >= SECOND;
    let lost = total(&victims, lost_packets);
    let (packets, waited) = (
        total(&victims, |unit| unit.bytes) / PACKET_BYTES,
        total(&victims, |unit| unit.client_wait),
    );
    let client = Some(&analysis.labels[victims[0].client])
        .filter(|name| !name.is_empty())
        .unwrap_or("(redacted)");
    (is_enough && lost >= LOSS.1 * packets).then(|| Suspicion {
        cause: Cause::Network,
        subject: client.into(),
        sentence: format!(
            "The network to client {client} loses packets: {} of about {} were sent again or came out of order. The server waited {} for it in {}, {} of their time.",
            count(lost as u64),
            count(packets.max(lost) as u64),
            duration(waited as u64),
            counted_requests(&victims),
            percent(waited, total(&victims, |unit| unit.took as f32))
        ),
        figures: json!({ "lost_packets": lost as u64 }),
        victims,
        time_lost: waited,
        example: None,
    })
}
