//! Remote calls, and the file calls that they cause on other threads.

use std::time::Duration;

use borehole_model::{
    event::SocketAction::{Received, Sent},
    span::Incomplete,
};
use borehole_protocol::testing::{frames as grpc, *};

use super::*;

const LOOP: Task = Task { slot: 1, goid: 0 };
const WORKER: Actor = Actor(Task { slot: 2, goid: 0 }, Context::NONE);
const LOG: &str = "/r/log_inprogress_0";

impl Scene {
    fn ask_to_write(&mut self, id: u64, offset: u64) {
        self.transfer(LOOP, 1, Received, &grpc(3, &[ordered_write(id, 7, offset, &[0; 10])]));
    }

    fn log_and_sync(&mut self, offsets: &[u64]) {
        let data: Vec<_> =
            offsets.iter().flat_map(|at| log_record(&log_entry(7, *at, 10, b""))).collect();
        self.feed(Body::Content(Content { thread: 1, starts_call: true, data: &data }));
        self.write(WORKER, &[], LOG);
        self.call(WORKER, &[], libc::SYS_fdatasync, LOG);
    }

    fn upload(&mut self, connection: u32, signature: &str) -> Actor {
        let head = format!(
            "PUT /b/{connection} HTTP/1.1\r\nAuthorization: AWS4-X Signature={signature}\r\n\r\n"
        );
        self.socket(Task { slot: 10 + u64::from(connection), goid: 0 }, connection, Received, &head)
    }

    /// As a gateway does, on threads that all requests share.
    fn create_key_and_write(&mut self) {
        self.transfer(LOOP, DIALLED, Sent, &om_call(1, &om_request(31, "k")));
        self.transfer(LOOP, DIALLED, Received, &om_reply(1, 1, 7));
        self.transfer(LOOP, DIALLED + 1, Sent, &grpc(3, &[ordered_write(1, 7, 0, &[0; 10])]));
        self.transfer(LOOP, DIALLED + 1, Received, &grpc(3, &[ordered_reply(1, 1)]));
    }
}

fn shapes(traces: &[Trace]) -> Vec<String> {
    let line = |span: &borehole_model::span::Span| {
        let offset = span.attributes.number(Attr::Offset).map(|offset| format!("@{offset}"));
        format!("{}{}{}", span.name, offset.unwrap_or_default(), "~".repeat(span.links.len()))
    };
    traces.iter().map(|trace| trace.spans.iter().map(line).collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn a_write_goes_to_the_chunk_at_its_offset_and_a_sync_for_two_is_linked_to_both() {
    let mut scene = Scene::of_ozone();
    (0..3).for_each(|id| scene.ask_to_write(id, 10 * id));
    for position in [15, 30] {
        scene.position = position;
        scene.write(WORKER, &[], "/c/7.block");
    }
    scene.call(WORKER, &[], libc::SYS_pread64, "/c/7.block");
    scene.log_and_sync(&[0, 10]);
    scene.log_and_sync(&[20]);
    scene.transfer(LOOP, 1, Sent, &grpc(3, &[0, 1, 2].map(|id| ordered_reply(id, 1))));
    let traces = scene.after(1000, &[]);
    assert_eq!(
        shapes(&traces),
        [
            "datanode.WriteChunk@0~~",
            "datanode.WriteChunk@10~~ os.write",
            "datanode.WriteChunk@20 os.write os.fdatasync",
            "os.write",
            "os.pread64",
            "os.write~~",
            "os.fdatasync~~"
        ]
    );
    let place = |trace: &Trace| (trace.id, trace.spans[0].id);
    let links = |trace: &Trace| {
        trace.spans[0].links.iter().map(|it| (it.trace, it.span)).collect::<Vec<_>>()
    };
    assert_eq!(links(&traces[6]), [&traces[0], &traces[1]].map(place));
    assert_eq!(links(&traces[0]), [&traces[5], &traces[6]].map(place));
}

#[test]
fn a_sync_that_also_serves_an_unseen_call_is_not_given_to_the_one_that_was_seen() {
    let mut scene = Scene::of_ozone();
    scene.ask_to_write(1, 0);
    scene.log_and_sync(&[0, 500]);
    assert_eq!(shapes(&scene.after(1000, &[])), ["os.write~", "os.fdatasync~"]);
}

#[test]
fn a_gateways_calls_follow_the_signature_and_then_the_block_unless_two_requests_share_it() {
    for (other, expected) in [
        ("0", &["s3.PutObject om.CreateKey datanode.WriteChunk@0", "s3.PutObject"][..]),
        ("5ec7e7", &["s3.PutObject", "s3.PutObject", "om.CreateKey", "datanode.WriteChunk@0"]),
    ] {
        let mut scene = Scene::of_ozone();
        let uploads = [scene.upload(1, "5ec7e7"), scene.upload(2, other)];
        scene.create_key_and_write();
        uploads.into_iter().for_each(|upload| scene.answer(upload));
        let mut traces = [scene.after(1000, &[]), scene.after(1, &[])].concat();
        traces.sort_by_key(|trace| trace.spans[0].start);
        assert_eq!(shapes(&traces), expected);
        assert!(
            !format!("{:?}", traces.iter().map(|it| &it.spans).collect::<Vec<_>>())
                .contains("5ec7e7")
        );
    }
}

#[test]
fn a_call_that_hangs_is_reported_with_its_write_and_leaves_nothing_behind() {
    let mut scene = Scene::of_ozone();
    scene.ask_to_write(1, 0);
    let (Actor(task, context), start, path) =
        (WORKER, KernelTime(scene.now), Some("/c/7.block".into()));
    let now = Moment { kernel: KernelTime(3000 * MILLISECOND), unix_nanos: 3000 * MILLISECOND };
    let in_flight = vec![UnfinishedCall {
        pid: 1,
        task,
        context,
        start,
        span_name: "os.write",
        arguments: [0; 4],
        path,
    }];
    let reports =
        scene.assembler.stuck(&Tick { now, lost_before: 0, in_flight }, &[Duration::from_secs(2)]);
    assert_eq!(shapes(&reports), ["datanode.WriteChunk@0 os.write"]);

    scene.after(16 * 60_000, &[]);
    let [trace] = &scene.after(1000, &[])[..] else { panic!() };
    assert_eq!(
        (trace.id, trace.spans[0].attributes.incomplete()),
        (reports[0].id, Some(Incomplete::ConnectionSilent))
    );
    let (quotas, process) = (&scene.assembler.quotas, &scene.assembler.processes[&1]);
    assert_eq!(
        [
            quotas.connections.get(),
            quotas.connection_memory.get(),
            quotas.open_traces.get(),
            process.table.has_correlation_keys().into()
        ],
        [0; 4]
    );
}

#[test]
fn calls_in_flight_end_when_rpc_is_no_longer_wanted() {
    let mut scene = Scene::of_ozone();
    scene.ask_to_write(1, 0);
    scene.assembler.set_reads(1, false, false);
    let traces = [scene.after(1000, &[]), scene.after(1000, &[])].concat();
    assert_eq!(traces[0].spans[0].attributes.incomplete(), Some(Incomplete::TargetDisabled));
}

#[test]
fn an_election_lasts_from_the_old_leaders_last_message_until_the_candidate_leads() {
    let mut scene = Scene::of_ozone();
    let entries = [log_entry(7, 0, 10, b"")];
    scene.transfer(LOOP, 1, Received, &grpc(3, &[append(1, &entries)]));
    let last_heard = scene.now;
    scene.after(400, &[]);
    scene.transfer(LOOP, DIALLED, Sent, &grpc(3, &[vote(2)]));
    scene.transfer(LOOP, DIALLED, Received, &grpc(3, &[ratis_header(2)]));
    scene.transfer(LOOP, DIALLED + 1, Sent, &grpc(3, &[append(3, &entries)]));
    let leads = scene.now;
    let traces = [scene.after(1000, &[]), scene.after(1000, &[])].concat();
    assert_eq!(shapes(&traces), ["ratis.Election ratis.RequestVote"]);
    let election = &traces[0].spans[0];
    assert_eq!([election.start, election.end], [last_heard, leads]);
    assert_eq!(election.attributes.text(Attr::RpcStatus), Some("ELECTED"));
}

#[test]
fn a_sampled_caller_between_slots_switches_the_deep_tier_on_if_callers_are_followed() {
    let trigger = |flags: &str, callers| {
        let mut scene = Scene::of_ozone();
        scene.assembler.set_deep_coverage(DeepCoverage { since: None, is_intermittent: true });
        scene.assembler.set_pre_filter(PreFilter { callers, ..PreFilter::default() });
        let context = format!("traceparent=00-{}-{}-{flags};", "1".repeat(32), "2".repeat(16));
        let request = [om_request(31, "k"), nested(2, &[context.as_bytes()])].concat();
        scene.transfer(LOOP, 1, Received, &om_call(1, &request));
        scene.transfer(LOOP, 1, Sent, &om_reply(1, 1, 7));
        scene.assembler.take_trigger(KernelTime(scene.now)).map(|reason| reason.name())
    };
    let triggers = [trigger("01", true), trigger("00", true), trigger("01", false)];
    assert_eq!(triggers, [Some("caller"), None, None]);
}
