//! The agent's costs that are no ratio to a server's: at rest, at its start, at scale and over time.

use std::{
    fs::File,
    io::Read,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};

use super::{LAST_EXPORT, SETTLING, Single, Subject, Tracer, Workload, gauges};
use crate::{
    agent::{self, Agent},
    backends::collector::Collector,
    process::{Running, Signal, cpu_time, wait_for},
    service::Service,
};

const FULL: Tracer = Tracer::five_types(1.0);

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn service(server: &Single) -> Result<Service> {
    let (pid, url) = (server.minio.pid(), &server.sink.url);
    let flags = format!("--pid {pid} --endpoint {url} {}", FULL.flags()?);
    let mut service = Service::start(tempfile::tempdir()?, &flags, &[])?;
    service.agent.await_tracing(1).map(|()| service)
}

pub(super) fn nanoseconds_a_call(calls: u32, mut call: impl FnMut()) -> f64 {
    let spent = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let mut batch = || {
        let before = spent();
        (0..calls).for_each(|_| call());
        (spent() - before).as_secs_f64() * 1e9 / f64::from(calls)
    };
    quickest((0..7).map(|_| batch()).collect())
}

/// Other tenants of the machine can double a call's time, which is more than the probes add.
fn quickest(times: Vec<f64>) -> f64 {
    times.into_iter().fold(f64::INFINITY, f64::min)
}

/// The nanoseconds of this thread's `getppid` and `read`: with no agent, and while one has its deep tier on.
pub fn untraced_calls(server: &Single, rounds: usize) -> Result<[[f64; 2]; 2]> {
    const CALLS: u32 = 200_000;
    let mut zeroes = File::open("/dev/zero")?;
    let mut taken: [[Vec<f64>; 2]; 2] = Default::default();
    let tracers = [Tracer::None, Tracer::ProductionAlwaysDeep];
    for (index, tracer) in tracers.into_iter().enumerate().cycle().take(2 * rounds) {
        let running = server.attach(tracer)?;
        taken[0][index].push(nanoseconds_a_call(CALLS, || _ = rustix::process::getppid()));
        taken[1][index].push(nanoseconds_a_call(CALLS, || _ = zeroes.read(&mut [0])));
        running.stop()?;
    }
    Ok(taken.map(|call| call.map(quickest)))
}

/// The share of the time for which the kernel runs a probe at every system call, while the server
/// is busy in the production shape.
pub fn share_on_system_calls(server: &Single) -> Result<f64> {
    const WATCH: Duration = Duration::from_secs(60);
    let running = server.attach(Tracer::Production)?;
    server.load.run(SETTLING)?;
    let (mut looks, mut found) = (0.0, 0.0);
    scope(|scope| {
        let load = scope.spawn(|| server.load.run(WATCH));
        while !load.is_finished() {
            (looks, found) = (
                looks + 1.0,
                found + f64::from(gauges::has_tracepoint(running.pids()[0], "sys_exit")?),
            );
            sleep(Duration::from_millis(7));
        }
        load.join().ok().context("the load failed")?
    })?;
    running.stop().map(|_| found / looks)
}

/// The events that a second of the agent's CPU turns into OTLP. They are recorded in its ring while it is stopped.
pub fn events_a_second(server: &Single, rounds: usize) -> Result<f64> {
    /// These fill about three quarters of the ring.
    const REQUESTS: usize = 700;
    let (service, client) = (service(server)?, ureq::agent());
    let agent = &service.agent.0;
    let count = || service.status()?["events"].as_f64().context("status has no events");
    let mut rates = Vec::new();
    for _ in 0..2 * rounds {
        let before = (count()?, cpu_time(agent.pid())?);
        agent.signal(Signal::STOP)?;
        for _ in 0..REQUESTS {
            client.get(server.object_url()).call()?.into_body().read_to_vec()?;
        }
        agent.signal(Signal::CONT)?;
        sleep(LAST_EXPORT);
        let spent = cpu_time(agent.pid())? - before.1;
        rates.push((count()? - before.0) / spent.as_secs_f64());
    }
    let status = service.status()?;
    let is_whole = status["losses"]["ring_full"] == 0 && status["targets"][0]["spans_queued"] == 0;
    ensure!(is_whole, "some events were not exported: {status}");
    Ok(median(rates))
}

/// The share of a core that `run` takes beside a server that has no clients.
pub fn idle_share(server: &Single) -> Result<f64> {
    const WATCH: Duration = Duration::from_secs(30);
    let service = service(server)?;
    sleep(Duration::from_secs(2));
    let (pid, before) = (service.agent.0.pid(), cpu_time(service.agent.0.pid())?);
    sleep(WATCH);
    Ok((cpu_time(pid)? - before).div_duration_f64(WATCH))
}

/// From the command to the collector's first span, with a request every 25 ms.
pub fn seconds_to_first_span(server: &Single, rounds: usize) -> Result<f64> {
    let once = |_| {
        let (collector, start) = (Collector::start()?, Instant::now());
        let flags = format!("proxy --pid {} --endpoint {}", server.minio.pid(), collector.url);
        let mut agent = Agent(Running::start(&mut agent::command(&[], &flags)?)?);
        let first = wait_for("a span", || {
            ureq::head(server.object_url()).call()?;
            Ok(collector.log().posts.first().map(|post| post.at))
        })?;
        agent.stop().map(|_| (first - start).as_secs_f64())
    };
    Ok(median((0..rounds).map(once).collect::<Result<_>>()?))
}

/// The microseconds a request that the probes and the agent take, with all these servers under load.
pub fn own_cost(servers: &[Single], tracer: Tracer, length: Duration) -> Result<(f64, String)> {
    let pids: Vec<_> = servers.iter().map(|server| server.minio.pid()).collect();
    let running = tracer.start(&pids, &servers[0].sink)?;
    let (_timing, before) = (gauges::time_probes()?, running.cpu_time()?);
    let requests = scope(|scope| {
        let loads: Vec<_> = servers
            .iter()
            .map(|Single { load, .. }| scope.spawn(move || load.run(length)))
            .collect();
        let ended = loads.into_iter().map(|load| load.join().ok().context("the load failed")?);
        ended.map(|outcome| Ok(outcome?.requests)).sum::<Result<u64>>()
    })?;
    sleep(LAST_EXPORT);
    let probes = gauges::probe_times(running.pids()[0])?.iter().map(|it| it.nanoseconds).sum();
    let spent = running.cpu_time()? - before + Duration::from_nanos(probes);
    Ok((spent.as_secs_f64() * 1e6 / requests as f64, running.stop()?))
}

/// Reads and uploads in turn. `note` is given each minute's requests, and its most memory.
pub fn soak(server: &Single, minutes: usize, mut note: impl FnMut(u64, u64)) -> Result<String> {
    let uploads = Workload::SMALL_PUT.against(server.minio.url())?;
    let running = server.attach(FULL)?;
    for _ in 0..minutes {
        let (mut requests, mut most) = (0, 0);
        for load in [&server.load, &uploads].repeat(6) {
            requests += load.run(Duration::from_secs(5))?.requests;
            most = running.memory()?.max(most);
        }
        note(requests, most);
    }
    running.stop()
}
