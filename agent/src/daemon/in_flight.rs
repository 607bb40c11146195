//! What has not ended yet, for the metrics and for `top`.

use std::time::{Duration, Instant};

use borehole_model::{event::Pid, profile};
use borehole_probe::{
    discover::{Mount, all_mounts, device_name, mount_of},
    host,
};
use foldhash::HashMap;

use super::{agent::Agent, meters::OpenCalls, pipeline::Pipeline};
use crate::{
    metrics::{self, OldestCall},
    top::Frame,
};

/// Each server's mounts, which are read when they are first needed.
#[derive(Default)]
struct Mounts(HashMap<Pid, Vec<Mount>>);

impl Mounts {
    fn of(&mut self, pid: Pid, path: &str) -> Option<&Mount> {
        mount_of(self.0.entry(pid).or_insert_with(|| all_mounts(pid)), path)
            .filter(|it| !it.is_virtual)
    }
}

pub fn open_calls(pipeline: &mut Pipeline) -> OpenCalls {
    let mut mounts = Mounts::default();
    let on_drives = pipeline.blocked_calls().into_iter().filter_map(|call| {
        let mount = mounts.of(call.pid, call.path.as_ref()?)?;
        let device = device_name(&mount.device).unwrap_or_else(|| mount.device.clone());
        Some(OldestCall { device, mount_point: mount.point.clone(), age: call.seen - call.since })
    });
    let mut open = OpenCalls { on_drives: on_drives.collect(), to_peers: Vec::new() };
    if pipeline.has_calls_between_nodes() {
        let in_flight = pipeline.in_flight();
        // A stream to another node lasts for as long as the client takes to send or to read.
        let waiting = in_flight.requests.into_iter().filter(|request| {
            request.is_received
                && !request.is_answering
                && !profile::is_long_running(&request.report.spans[0].name)
        });
        for request in waiting {
            let age = |start| in_flight.tick.now.kernel.since(request.moved.max(start));
            open.to_peers
                .extend(request.awaited.into_iter().map(|call| (call.host, age(call.start))));
        }
    }
    open
}

/// The frames of one `top`.
pub struct FrameTimer {
    period: Duration,
    started: Instant,
    last: Instant,
}

impl FrameTimer {
    pub fn start(period: Duration) -> Self {
        Self { period, started: Instant::now(), last: Instant::now() }
    }

    /// Gives a frame if one is due. `target` is the name of the `top`'s target.
    pub fn next_frame(&mut self, agent: &mut Agent, target: &str) -> Option<Frame> {
        let period = Some(self.last.elapsed()).filter(|period| *period >= self.period)?;
        self.last = Instant::now();
        let in_flight = agent.pipeline.as_mut()?.in_flight();
        agent.count_file_calls();
        let meter = agent.targets.meters.take_watched(target)?;
        let (redaction, mut mounts) = (&meter.target.redaction, Mounts::default());
        let drive_of =
            |pid, path: &str| match profile::all().iter().find_map(|it| it.paths.drive_of(path)) {
                Some(drive) => Some(drive.to_owned()),
                None => redaction.mount_point(&mounts.of(pid, path)?.point),
            };
        let [operations, drives] = metrics::rate_summaries(&meter.registry, period, redaction);
        Some(Frame {
            period_ns: period.as_nanos() as u64,
            operations,
            drives,
            usage: meter.usage.rows(redaction, &meter.target.tenants),
            losses: agent.losses.iter().map(|(name, count)| (name.into(), count)).collect(),
            ..in_flight.frame(&host::name(), self.started, drive_of, &meter.target)
        })
    }
}
