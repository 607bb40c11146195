//! The calls that the traced servers make to the other nodes of their cluster.

use std::{collections::BTreeMap, time::Duration};

use borehole_engine::sample::Redaction;
use borehole_model::{
    loss::{Loss, Losses},
    span::{Attr, Trace},
};
use foldhash::HashMap;

use super::{
    family::{Family, Series, Unit},
    histogram::Histogram,
    registry::MAX_SERIES,
};

#[derive(Default)]
pub struct PeerCalls(HashMap<String, Histogram>);

impl PeerCalls {
    pub fn count(&mut self, trace: &Trace, losses: &Losses) {
        // A stuck report's calls come again, and so may those that the deep tier's end has cut off.
        for (_, call) in trace.calls().filter(|(_, call)| call.attributes.incomplete().is_none()) {
            let Some(peer) = call.attributes.text(Attr::ServerAddress) else { continue };
            if !self.0.contains_key(peer) && self.0.len() < MAX_SERIES {
                self.0.insert(peer.into(), Histogram::default());
            }
            match self.0.get_mut(peer) {
                Some(histogram) => histogram.add_one(call.end.saturating_sub(call.start)),
                None => losses.add(Loss::SeriesTableFull, 1),
            }
        }
    }

    /// `in_flight` has the peer and the age of each call that a request waits for.
    pub fn families(&self, in_flight: &[(String, Duration)], redaction: &Redaction) -> [Family; 2] {
        let labels = |peer: &str| vec![("peer", redaction.peer(peer).unwrap_or_default())];
        let (mut durations, mut ages) =
            (BTreeMap::<_, Histogram>::new(), BTreeMap::<_, f64>::new());
        for (peer, histogram) in &self.0 {
            durations.entry(labels(peer)).or_default().merge(histogram);
            ages.insert(labels(peer), 0.0);
        }
        for (peer, age) in in_flight.iter().take(MAX_SERIES) {
            let oldest = ages.entry(labels(peer)).or_default();
            *oldest = oldest.max(age.as_secs_f64());
        }
        [
            Family {
                name: "peer.call.duration",
                unit: Unit::Seconds,
                help: "The calls to other nodes that were seen while the deep tier was on.",
                series: Series::Histograms(durations),
            },
            Family {
                name: "peer.oldest.call.age",
                unit: Unit::Seconds,
                help: "For how long a request has been waiting for each other node, at most.",
                series: Series::Gauges(ages),
            },
        ]
    }
}
