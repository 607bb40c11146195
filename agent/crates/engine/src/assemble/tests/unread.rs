//! Requests that lie in their socket before the server reads them.

use std::time::Duration;

use borehole_model::{
    event::{
        SocketAction::{Received, Sent},
        UnreadSocket,
    },
    span::Incomplete,
};
use borehole_protocol::testing::*;

use super::{waits::budget, *};

impl Scene {
    /// The bytes of the next read arrive now, and the server stalls for this long.
    fn stall(&mut self, milliseconds: u64) {
        self.arrived = Some(KernelTime(self.now));
        self.now += (milliseconds - 1) * MILLISECOND;
    }

    /// Returns the reports that follow a scan which finds this connection unread since `since`.
    fn scan(&mut self, connection: u32, since: u64) -> Vec<Trace> {
        let (client, server) = (([10, 0, 0, 1], connection as u16).into(), ([0; 4], 1).into());
        let [since, seen] = [since, self.now].map(KernelTime);
        let socket = UnreadSocket { pid: 1, connection, client, server, bytes: 9, since, seen };
        self.assembler.set_unread_sockets(&[socket]);
        let now = Moment { kernel: seen, unix_nanos: seen.0 };
        let tick = Tick { now, lost_before: 0, in_flight: Vec::new() };
        self.assembler.stuck(&tick, &[Duration::from_secs(2)])
    }
}

/// The length of its root and the time that it lay unread, in milliseconds.
fn times(trace: &Trace) -> [u64; 2] {
    let root = &trace.spans[0];
    [root.end - root.start, root.attributes.number(Attr::Unread).unwrap_or(0)]
        .map(|it| it / MILLISECOND)
}

#[test]
fn a_request_starts_when_it_arrives_and_is_slow_although_it_was_served_quickly() {
    let mut scene = Scene::of_minio().with_waits();
    let slow = Some(Duration::from_secs(1));
    scene.assembler.set_pre_filter(PreFilter { threshold: 100, slow, ..PreFilter::default() });
    scene.sampling = 1;
    scene.stall(3000);
    for key in ["/b/stalled", "/b/prompt"] {
        let handler = scene.request(1, key);
        scene.answer(handler);
    }
    let [trace] = &scene.after(1000, &[])[..] else { panic!() };
    assert_eq!((times(trace), &*budget(trace)), ([3001, 3000], "unread=3000 unexplained=1"));
    assert_eq!(trace.spans[1].name, "wait.Unread");
}

#[test]
fn a_pipelined_request_is_not_unread_while_the_one_before_it_is_served() {
    let mut scene = Scene::of_minio();
    let first = scene.request(1, "/b/first");
    let arrived = KernelTime(scene.now);
    scene.now += 499 * MILLISECOND;
    scene.answer(first);
    scene.arrived = Some(arrived);
    let second = scene.request(1, "/b/second");
    scene.answer(second);
    assert_eq!(scene.after(1000, &[]).iter().map(times).collect::<Vec<_>>(), [[500, 0], [1, 0]]);
}

#[test]
fn a_body_is_not_unread_while_its_handler_calls_another_service() {
    let head =
        "PUT /b/k HTTP/1.1\r\nAuthorization: AWS4-X Signature=5ec7e7\r\nContent-Length: 2\r\n\r\n";
    for (calls_manager, unread) in [(false, 701), (true, 0)] {
        let (mut scene, thread) = (Scene::of_ozone(), Task { slot: 1, goid: 0 });
        let handler = scene.socket(thread, 1, Received, head);
        let asked = Some(KernelTime(scene.now));
        scene.now += 700 * MILLISECOND;
        if calls_manager {
            scene.transfer(thread, DIALLED, Sent, &om_call(1, &om_request(31, "k")));
            scene.transfer(thread, DIALLED, Received, &om_reply(1, 1, 7));
        }
        (scene.waiting_since, scene.arrived) = (asked, asked);
        scene.socket(thread, 1, Received, "hi");
        scene.answer(handler);
        let traces = [scene.after(1000, &[]), scene.after(1, &[])].concat();
        assert_eq!(traces.iter().map(|it| times(it)[1]).collect::<Vec<_>>(), [unread]);
    }
}

#[test]
fn a_remote_call_starts_when_it_arrives() {
    let (mut scene, thread) = (Scene::of_ozone().with_waits(), Task { slot: 1, goid: 0 });
    scene.stall(700);
    scene.transfer(thread, 1, Received, &om_call(1, &om_request(31, "k")));
    scene.transfer(thread, 1, Sent, &om_reply(1, 1, 7));
    let trace = scene.after(10_000, &[]).remove(0);
    assert_eq!((times(&trace), &*budget(&trace)), ([701, 700], "cpu=1 unread=700"));
}

#[test]
fn a_socket_that_stays_unread_is_reported_once_unless_its_request_is_known() {
    let mut scene = Scene::of_minio();
    scene.request(2, "/b/upload");
    let since = scene.now;
    let mut reports = Vec::new();
    for _ in 0..3 {
        scene.now += 1200 * MILLISECOND;
        reports.extend(scene.scan(1, since));
    }
    let [unread, known] = &reports[..] else { panic!("{reports:?}") };
    assert_eq!((&*unread.spans[0].name, times(unread)), ("s3.Unknown", [2400, 2400]));
    assert_eq!(unread.spans[0].attributes.incomplete(), Some(Incomplete::Stuck));
    assert_eq!(known.spans[0].name, "s3.PutObject");
    assert!(scene.scan(2, since).is_empty(), "those bytes are the upload's body");
}
