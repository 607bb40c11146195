//! Time budgets, and the spans of waits.

use borehole_model::event::{
    SocketAction::{Received, Sent},
    network::{NetworkStep, Step},
    schedule::{Schedule, Thread},
};
use borehole_protocol::testing::{datagram, *};

use super::*;

impl Scene {
    pub fn with_waits(mut self) -> Self {
        self.assembler.set_waits(1, true);
        self
    }

    /// Lets it sleep, wait for a CPU and run for these milliseconds, of which one is the event's own.
    fn cycle(&mut self, Actor(task, context): Actor, lengths: [u64; 3], thread: Option<Thread>) {
        let [asleep_since, ready_since, running_since] = lengths.map(|length| {
            self.now += length * MILLISECOND;
            KernelTime(self.now - length * MILLISECOND)
        });
        self.now -= MILLISECOND;
        let stack = Stack(&[]);
        self.feed(Body::Schedule(Schedule {
            task,
            context,
            asleep_since,
            ready_since,
            running_since,
            stack,
            thread,
        }));
    }

    fn network(&mut self, Actor(task, context): Actor, step: Step) {
        let (start, peer) = (KernelTime(self.now), ([10, 0, 0, 9], 53).into());
        self.feed(Body::Network(NetworkStep { task, context, start, connection: 3, peer, step }));
    }
}

/// In milliseconds.
pub fn budget(trace: &Trace) -> String {
    let part = |name: Attr| {
        let time = trace.spans[0].attributes.number(name).filter(|time| *time > 0)?;
        Some(format!(
            "{}={}",
            &name.name()["borehole.time.".len()..name.name().len() - 3],
            time / MILLISECOND
        ))
    };
    Attr::TIME_BUDGET.into_iter().filter_map(part).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_handler_is_blocked_only_while_nothing_that_it_awaited_is_at_work() {
    let mut scene = Scene::of_minio().with_waits();
    let handler = scene.request(1, "/b/k");
    let start = scene.now;
    let [worker, straggler] = [(); 2].map(|()| scene.spawn(handler, &[]));
    scene.cycle(worker, [0, 20, 5], None);
    let id = CallId { thread: 1, start: KernelTime(scene.now) };
    scene.now += 29 * MILLISECOND;
    scene.call_with(worker, &[], libc::SYS_write, "/awaited", id, 0);
    scene.now = start;
    scene.cycle(handler, [97, 0, 2], None);
    scene.answer(handler);
    scene.call_with(straggler, &[], libc::SYS_write, "/late", id, 0);
    let trace = scene.after(1000, &[]).remove(0);
    assert_eq!(budget(&trace), "cpu=7 cpu_wait=20 disk=30 blocked=42 unexplained=1");
    let waits = trace
        .spans
        .iter()
        .filter(|span| span.trace_type == borehole_model::trace_type::TraceType::Wait);
    let waits: Vec<_> = waits.map(|it| (&*it.name, (it.end - it.start) / MILLISECOND)).collect();
    assert_eq!(waits, [("wait.Cpu", 20), ("wait.Blocked", 40)]);
}

#[test]
fn a_pause_hits_every_open_request_and_throttling_only_those_that_it_held() {
    let mut scene = Scene::of_minio().with_waits();
    let [held, idle] = [1, 2].map(|connection| scene.request(connection, "/b/k"));
    let (other, began) = (scene.worker(), KernelTime(scene.now));
    scene.now += 19 * MILLISECOND;
    scene.feed(Body::Pause(began));
    scene.cycle(other, [0, 50, 0], Some(Thread { is_throttled: true, ..Thread::default() }));
    scene.answer(held);
    scene.now += 100 * MILLISECOND;
    scene.answer(idle);
    let budgets: Vec<_> = scene.after(1000, &[]).iter().map(budget).collect();
    assert_eq!(budgets, ["throttled=50 pause=20 unexplained=2", "pause=20 unexplained=152", ""]);
}

#[test]
fn a_long_request_keeps_few_intervals_and_its_whole_budget() {
    let mut scene = Scene::of_minio().with_waits();
    let handler = scene.request(1, "/b/k");
    (0..50_000).for_each(|_| scene.cycle(handler, [2, 1, 3], None));
    assert!(scene.assembler.processes[&1].table.get(1).unwrap().timeline.intervals.len() <= 2048);
    scene.answer(handler);
    let trace = scene.after(1000, &[]).remove(0);
    assert_eq!(budget(&trace), "cpu=150000 cpu_wait=50000 blocked=100000 unexplained=1");
}

#[test]
fn a_call_is_queued_until_its_handler_has_replied_to_the_one_before() {
    let mut scene = Scene::of_ozone().with_waits();
    let [reader, handler] = [1, 2].map(|slot| Actor(Task { slot, goid: 0 }, Context::NONE));
    for id in [1, 2] {
        scene.transfer(reader.0, 1, Received, &om_call(id, &om_request(31, "k")));
    }
    for id in [1, 2] {
        scene.cycle(handler, [40, 2, 0], Some(Thread::default()));
        scene.transfer(handler.0, 1, Sent, &om_reply(id, 1, 7));
    }
    let budgets: Vec<_> = scene.after(10_000, &[]).iter().map(budget).collect();
    assert_eq!(budgets, ["cpu=2 cpu_wait=2 blocked=40", "cpu=1 cpu_wait=2 blocked=40 queue=43"]);
}

#[test]
fn lookups_pair_by_id_and_a_pools_wait_goes_to_no_request() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    let dialler = scene.spawn(handler, &["PutObject"]);
    for id in [7, 8, 7] {
        scene.network(dialler, Step::QuerySent(&datagram(id, [1, 0])));
    }
    scene.network(dialler, Step::AnswerRead(&datagram(7, [0x81, 0x83])));
    scene.network(dialler, Step::QueriesDropped);
    scene.network(handler, Step::PeerAnswered { is_read_by_asker: true });
    scene.network(handler, Step::PeerAnswered { is_read_by_asker: false });
    scene.answer(handler);
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/k  204
    ├─ object.PutObject
    │  ├─ network.Lookup  10.0.0.9  kms.test  NXDOMAIN
    │  └─ network.Lookup  10.0.0.9  kms.test  no_response
    └─ network.Wait  10.0.0.9
    network.Wait  10.0.0.9
    ");
}
