use std::time::Duration;

use super::*;

const THRESHOLD: u64 = 100;

/// The keys of the requests that become traces, of a set with one for each reason to keep one.
fn kept(pre_filter: PreFilter) -> Vec<String> {
    let mut scene = Scene::of_minio();
    scene.assembler.set_pre_filter(PreFilter { threshold: THRESHOLD, ..pre_filter });
    let context = "\r\ntraceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for (key, sampling, header, status, milliseconds) in [
        ("plain", THRESHOLD - 1, "", 200, 0),
        ("sampled", THRESHOLD, "", 200, 0),
        ("asked", 1, context, 200, 0),
        ("failed", 2, "", 503, 0),
        ("gave-up", 4, "", 499, 0),
        ("slow", 3, "", 200, 100),
    ] {
        scene.sampling = sampling;
        let (task, head) =
            (Task { slot: 1, goid: 1 }, format!("HEAD /b/{key} HTTP/1.1{header}\r\n\r\n"));
        scene.socket(task, 1, SocketAction::Received, &head);
        scene.now += milliseconds * MILLISECOND;
        scene.socket(task, 1, SocketAction::Sent, &format!("HTTP/1.1 {status} X\r\n\r\n"));
    }
    let traces = scene.after(1000, &[]);
    assert!(!scene.assembler.has_open_traces());
    traces.iter().map(|trace| trace.spans[0].attributes.text(Attr::Key).unwrap().into()).collect()
}

#[test]
fn a_request_that_no_target_can_want_makes_no_trace() {
    let none = PreFilter::default();
    assert_eq!(kept(none), ["sampled", "asked"]);
    assert_eq!(kept(PreFilter { errors: true, ..none }), ["sampled", "asked", "failed", "gave-up"]);
    let slow = Some(Duration::from_millis(100));
    assert_eq!(kept(PreFilter { slow, ..none }), ["sampled", "asked", "slow"]);
}

#[test]
fn an_unsampled_request_lingers_only_if_a_late_call_could_stand_out() {
    for errors in [false, true] {
        let mut scene = Scene::of_minio();
        scene.sampling = 1;
        scene.assembler.set_pre_filter(PreFilter {
            threshold: THRESHOLD,
            errors,
            ..PreFilter::default()
        });
        let handler = scene.request(1, "/b");
        scene.answer(handler);
        assert_eq!(scene.assembler.has_open_traces(), errors);
        if errors {
            scene.write(handler, &[], "/late");
            assert_eq!(
                scene.trees(),
                "s3.CreateBucket  b/  204  (incomplete: summary)\n└─ os.write  /late  10 B\n"
            );
        }
    }
}

#[test]
fn a_request_that_was_adopted_does_not_keep_its_sender_waiting() {
    let mut scene = Scene::of_minio();
    scene.assembler.set_pre_filter(PreFilter { threshold: THRESHOLD, ..PreFilter::default() });
    let ftp = scene.worker();
    scene.enter(ftp, &["PutFile"], "");
    scene.pass(
        ftp,
        &["PutFile"],
        UprobeEvent::RequestSent { method: b"PUT", host: b"127.0.0.1:1" },
    );
    let peer = ([127, 0, 0, 1], 1).into();
    scene.pass(ftp, &[], UprobeEvent::RequestConnected { connection: 0, local_port: 7, peer });
    scene.sampling = 1;
    let unsampled = scene.request(7, "/b/own");
    scene.pass(ftp, &[], UprobeEvent::RequestAnswered { status: Some(204) });
    scene.answer(unsampled);
    let trees = scene.trees() + &scene.trees();
    assert!(trees.starts_with("ftp.Put") && !trees.contains("call_in_flight"), "{trees}");
}
