//! Judges each drive, and each link between nodes, against its peers.

use std::collections::BTreeMap;

use super::conditions::times_when;
use crate::analyze::{
    Analysis,
    drives::{Drive, DriveId},
    labels::Label,
    latencies::{Calls, Latencies},
    readings::{DeviceWork, Volume},
    time_set::{MILLISECOND, SECOND, TimeSet},
};

/// A call is slow from this length, and from this many times its median on the other drives.
const SLOW_CALL: (f64, f64) = (5.0 * MILLISECOND, 4.0);
/// A drive stands out when its slow calls cost this many times what its peers' do, call for call.
const TIMES_PEERS: f64 = 5.0;
/// Fewer slow calls than this, or less time in them, can be chance.
const ENOUGH: (u64, f64) = (5, 250.0 * MILLISECOND);
/// A drive has more work from this many times its peers', if that is this many calls of one kind or bytes.
const MORE_WORK: (f64, f64, f64) = (1.5, 10.0, 1e6);
/// A device stands out from this service time, and this many times its peers', for this long in all.
const SLOW_DEVICE: (f64, f64, f64) = (5.0 * MILLISECOND, 3.0, 3.0 * SECOND);
/// A link stands out from this median, and this many times that of the faster links.
const SLOW_LINK: (f64, f64) = (10.0 * MILLISECOND, 4.0);
const ENOUGH_TRANSITS: u64 = 10;

/// One kind of call on one drive, beside the same kind on the others.
pub struct SlowCalls<'a> {
    pub call: &'a str,
    pub all: &'a Latencies,
    pub slow: Calls,
    pub peers_mean: Option<f64>,
}

pub struct SlowDevice {
    pub times: TimeSet,
    pub service_time: f64,
    pub peers_service_time: f64,
}

#[derive(Default)]
pub struct SlowDrive<'a> {
    pub calls: Option<SlowCalls<'a>>,
    pub device: Option<SlowDevice>,
}

impl SlowDrive<'_> {
    /// How many times as long as its peers it takes.
    pub fn ratio(&self) -> f64 {
        let of_device =
            self.device.as_ref().map(|it| it.service_time / it.peers_service_time.max(1.0));
        let of_calls =
            self.calls.as_ref().and_then(|it| Some(it.slow.mean() / it.peers_mean?.max(1.0)));
        of_calls.or(of_device).unwrap_or(1.0).max(1.0)
    }
}

pub struct Outliers<'a> {
    pub drives: BTreeMap<DriveId, SlowDrive<'a>>,
    pub links: Vec<[Label; 2]>,
    /// The median of the faster links, if there are several.
    pub usual_transit: Option<f64>,
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}

/// The other data directories, or the other logs. A device outside the data directories can hold
/// anything, such as the server's own code. So a log's peers must have its costliest kind of call.
pub fn peers_of(analysis: &Analysis, id: DriveId) -> impl Iterator<Item = DriveId> + Clone {
    let own = &analysis.drives[id];
    let calls = (!own.is_directory()).then_some(&own.calls).into_iter().flatten();
    let costliest = calls.max_by_key(|(_, calls)| calls.from(0.0).time as u64);
    let is_like = move |other: &Drive| {
        other.is_directory() == own.is_directory()
            && costliest.is_none_or(|(call, _)| other.calls.contains_key(call))
    };
    let all = analysis.drives.iter();
    all.filter(move |(other, drive)| *other != id && is_like(drive)).map(|(other, _)| other)
}

/// Whether it has been given more work than any healthy peer. One peer that is quick with as much
/// shows that the work is no excuse, however many others are idle. Its time in calls cannot tell,
/// since a slow drive takes longer for the same work.
pub fn works_more_than_peers(analysis: &Analysis, outliers: &Outliers, id: DriveId) -> bool {
    let healthy = peers_of(analysis, id).filter(|peer| !outliers.drives.contains_key(peer));
    let exceeds = |floor: f64, amount: &dyn Fn(&Drive) -> f64| {
        let most = healthy.clone().map(|peer| amount(&analysis.drives[peer])).reduce(f64::max);
        most.is_none_or(|most| amount(&analysis.drives[id]) > floor.max(MORE_WORK.0 * most))
    };
    let count = |drive: &Drive, call| drive.calls.get(call).map_or(0.0, |it| it.count().sum);
    exceeds(MORE_WORK.2, &|drive| drive.written)
        || (analysis.drives[id].calls.keys())
            .any(|call| exceeds(MORE_WORK.1, &|it| count(it, call)))
}

/// The kind of call that has cost the drive most time in slow calls.
pub fn slowest_calls(analysis: &Analysis, id: DriveId) -> Option<SlowCalls<'_>> {
    let kinds = analysis.drives[id].calls.iter();
    let kinds = kinds.map(|(call, all)| SlowCalls {
        call,
        all,
        slow: all.from(SLOW_CALL.0),
        peers_mean: None,
    });
    kinds.filter(|it| it.slow.time > 0.0).max_by(|a, b| a.slow.time.total_cmp(&b.slow.time))
}

fn calls_beside_peers(analysis: &Analysis, id: DriveId) -> Option<SlowCalls<'_>> {
    let in_calls = |id| {
        let calls = analysis.drives[id].calls.values();
        let (time, count) = calls.fold((0.0, 0.0), |(time, count), it| {
            (time + it.from(0.0).time, count + it.count().sum)
        });
        (count > 0.0).then(|| time / count)
    };
    // The wait for a busy drive can fall on another kind of call than it does on its peers.
    (in_calls(id)? >= 1.5 * median(peers_of(analysis, id).filter_map(in_calls))?).then_some(())?;
    let kinds = analysis.drives[id].calls.iter();
    let judged = kinds.filter(|(_, all)| all.from(SLOW_CALL.0).kept_time >= ENOUGH.1).filter_map(
        |(call, all)| {
            let peers =
                peers_of(analysis, id).filter_map(|peer| analysis.drives[peer].calls.get(call));
            let peers = peers.filter(|calls| calls.count().sum > 0.0);
            let threshold =
                SLOW_CALL.0.max(SLOW_CALL.1 * median(peers.clone().map(Latencies::median))?);
            let cost = |calls: &Latencies| calls.from(threshold).time / calls.count().sum.max(1.0);
            let (slow, peers_mean) =
                (all.from(threshold), median(peers.clone().map(Latencies::mean))?);
            // A few calls are enough if they are very slow.
            let is_enough = slow.kept_time >= ENOUGH.1
                && (slow.count.kept >= ENOUGH.0 || slow.kept_time >= SECOND);
            let is_costly = cost(all) >= TIMES_PEERS * median(peers.clone().map(cost))?;
            // One long call on each peer does not excuse a drive on which most calls are slow.
            let share = |it: &Latencies| it.from(threshold).count.sum / it.count().sum.max(1.0);
            let is_mostly_slow = slow.count.kept >= ENOUGH.0
                && share(all) >= (TIMES_PEERS * median(peers.map(share))?).max(0.5);
            (is_enough && (is_costly || is_mostly_slow) && all.mean() >= 2.0 * peers_mean)
                .then_some(SlowCalls { call, all, slow, peers_mean: Some(peers_mean) })
        },
    );
    judged.max_by(|a, b| a.slow.time.total_cmp(&b.slow.time))
}

/// What the other devices did in these times.
pub fn peer_devices(analysis: &Analysis, volume: &Volume, times: &TimeSet) -> Vec<DeviceWork> {
    let is_other = |other: &&Volume| {
        (other.host, &other.readings[0].1.device) != (volume.host, &volume.readings[0].1.device)
    };
    let others = analysis.readings.volumes.iter().filter(is_other);
    others
        .filter_map(|other| other.work_during(times))
        .filter(|work| work.operations() > 0.0)
        .collect()
}

fn device_beside_peers(analysis: &Analysis, volume: &Volume) -> Option<SlowDevice> {
    let times = times_when(volume, |_, work| {
        work.utilization() >= 0.1 && work.service_time() >= SLOW_DEVICE.0
    });
    let work = volume.work_during(&times).filter(|_| times.total() >= SLOW_DEVICE.2)?;
    let peers_service_time =
        median(peer_devices(analysis, volume, &times).iter().map(DeviceWork::service_time))?;
    let service_time = work.service_time();
    (service_time >= SLOW_DEVICE.1 * peers_service_time).then_some(SlowDevice {
        times,
        service_time,
        peers_service_time,
    })
}

pub fn find(analysis: &Analysis) -> Outliers<'_> {
    let mut drives = BTreeMap::<_, SlowDrive>::new();
    for (id, _) in analysis.drives.iter() {
        calls_beside_peers(analysis, id)
            .into_iter()
            .for_each(|it| drives.entry(id).or_default().calls = Some(it));
    }
    for volume in &analysis.readings.volumes {
        let device = device_beside_peers(analysis, volume);
        device
            .into_iter()
            .for_each(|it| drives.entry(volume.drives[0]).or_default().device = Some(it));
    }
    let links = analysis.links.transits.iter().filter(|(_, it)| it.count().kept >= ENOUGH_TRANSITS);
    let mut links: Vec<_> = links.map(|(ends, transits)| (*ends, transits.median())).collect();
    links.sort_by(|a, b| a.1.total_cmp(&b.1));
    // One slow node of three has two of the three links.
    let usual_transit =
        links.get(links.len() / 4).map(|(_, median)| *median).filter(|_| links.len() > 1);
    links.retain(|(_, median)| {
        usual_transit.is_some_and(|usual| *median >= SLOW_LINK.0.max(SLOW_LINK.1 * usual))
    });
    Outliers { drives, links: links.into_iter().map(|(ends, _)| ends).collect(), usual_transit }
}
