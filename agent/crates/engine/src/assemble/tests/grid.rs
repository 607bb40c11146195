//! Calls between the nodes of a cluster.

use borehole_model::{hop::Hop, span::Incomplete};
use borehole_protocol::{products::InternodeCall, testing::headers};

use super::*;

fn call(id: u64, handler: u8) -> GridCall<'static> {
    GridCall { ids: [1, 2, id], handler, size: 10, other: b"http://node2:9000" }
}

fn grid_hop(ids: [u64; 3]) -> Hop {
    InternodeCall::of(GridCall { ids, ..call(0, 0) }).hop
}

impl Scene {
    fn pass_grid(&mut self, Actor(task, context): Actor, uprobe: UprobeEvent) {
        self.feed(Body::Function(FunctionCall { task, context, stack: Stack(&[]), uprobe }));
    }
}

fn calls(trace: &Trace) -> Vec<(&str, Hop, u64)> {
    trace.calls().map(|(hop, it)| (&*it.name, hop, (it.end - it.start) / MILLISECOND)).collect()
}

#[test]
fn a_stream_lasts_until_its_reader_ends_even_if_its_sender_has_gone_on() {
    let mut scene = Scene::of_minio();
    let upload = scene.request(1, "/b/k");
    let reader = scene.spawn(upload, &[]);
    scene.pass_grid(upload, UprobeEvent::CallQueued(call(1, 7)));
    scene.pass_grid(upload, UprobeEvent::CallQueued(call(2, 1)));
    scene.pass_grid(reader, UprobeEvent::CallAwaited(call(1, 0)));
    assert_eq!(scene.assembler.open_hops(KernelTime(u64::MAX)).count(), 2);
    scene.pass_grid(upload, UprobeEvent::CallAnswered { size: 0, error: Some(b"file not found") });
    scene.pass_grid(reader, UprobeEvent::CallAnswered { size: 0, error: None });
    scene.answer(upload);
    let [trace] = &scene.after(1000, &[])[..] else { panic!() };
    let expected =
        [("internal.Lock", grid_hop([1, 2, 2]), 2), ("internal.WalkDir", grid_hop([1, 2, 1]), 4)];
    assert_eq!(calls(trace), expected);
    assert_eq!(
        (trace.spans[1].attributes.text(Attr::Error), trace.spans[1].failed),
        (Some("file_not_found"), false)
    );
}

#[test]
fn calls_between_nodes_are_never_folded() {
    let mut scene = Scene::of_minio();
    let upload = scene.request(1, "/b/k");
    for id in 0..40 {
        scene.pass_grid(upload, UprobeEvent::CallQueued(call(id, 73)));
        scene.pass_grid(upload, UprobeEvent::CallAnswered { size: 0, error: None });
    }
    scene.answer(upload);
    assert_eq!(calls(&scene.after(1000, &[])[0]).len(), 40);
}

#[test]
fn a_served_call_has_its_handlers_work_and_one_whose_end_was_lost_is_not_kept_for_ever() {
    let mut scene = Scene::of_minio();
    let [first, second] = [1, 2].map(|id| {
        let sampling = DETAILED | id;
        let context = Context {
            connection: Context::SERVES_CALL,
            stream: sampling,
            branched: 1,
            sampling,
            ..Context::NONE
        };
        let reader = Actor(Task { slot: 1, goid: 1 }, context);
        scene.pass_grid(reader, UprobeEvent::CallReceived(call(id, 70)));
        scene.spawn(reader, &[])
    });
    scene.write(first, &["WriteAll"], "/d1/.minio.sys/a");
    scene.pass_grid(first, UprobeEvent::CallServed);
    scene.write(second, &["WriteAll"], "/d1/.minio.sys/b");
    let [served] = &scene.after(1000, &[])[..] else { panic!() };
    assert_eq!(served.spans[0].hop, Some(grid_hop([1, 2, 1])));
    assert_eq!(served.spans[2].attributes.text(Attr::FilePath), Some("/d1/.minio.sys/a"));
    let lost = [scene.after(16 * 60_000, &[]), scene.after(1000, &[])].concat();
    assert_eq!(lost[0].spans[0].attributes.incomplete(), Some(Incomplete::ResponseUnseen));
    assert!(!scene.assembler.has_open_traces());
}

#[test]
fn a_port_that_serves_grpc_still_has_its_http_1_requests() {
    let mut scene = Scene::of_minio();
    let ([client, server], handler) =
        ([2, 1].map(|port| ([127, 0, 0, 1], port).into()), scene.worker());
    let stream = GrpcStream { address: 1, id: 1, method: b"/a.B/Call", client, server };
    scene.pass_grid(handler, UprobeEvent::GrpcReceived(stream));
    let call = headers(1, 5, &[(":method", "POST"), (":path", "/a.B/Call")]);
    let preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
    scene.transfer(handler.0, 2, SocketAction::Received, &[&preface[..], &call].concat());
    scene.transfer(handler.0, 2, SocketAction::Sent, &headers(1, 5, &[(":status", "200")]));
    let upload = scene.request(3, "/b/k");
    scene.answer(upload);
    let traces = scene.after(1000, &[]);
    let requests = traces.iter().filter(|it| it.spans[0].attributes.text(Attr::Method).is_some());
    assert_eq!(requests.map(|it| &*it.spans[0].name).collect::<Vec<_>>(), ["s3.PutObject"]);
}
