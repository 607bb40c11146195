mod calls;
mod grid;
mod pre_filter;
mod unread;
mod waits;

use borehole_common::policy::DETAILED;
use borehole_model::{
    event::*,
    loss::Loss,
    span::{Attr, Incomplete},
};
use bytemuck::Zeroable;

use super::{testing::*, *};

#[test]
fn work_three_goroutines_down_hangs_from_its_layers() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    for drive in ["/d1", "/d2"] {
        let fan_out = scene.spawn(handler, &["PutObject"]);
        let worker = scene.spawn(fan_out, &[]);
        let id = CallId { thread: 7, start: KernelTime(scene.now) };
        scene.block(id, "sda");
        scene.call_with(
            worker,
            &["CreateFile", "WriteAll"],
            libc::SYS_write,
            &format!("{drive}/.minio.sys/x"),
            id,
            2,
        );
        scene.block(id, "sda");
    }
    scene.answer(handler);
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/k  204
    └─ object.PutObject
       ├─ storage.CreateFile  /d1
       │  └─ os.write  /d1/.minio.sys/x  10 B
       │     ├─ disk.write  sda  512 B
       │     └─ disk.write  sda  512 B
       └─ storage.CreateFile  /d2
          └─ os.write  /d2/.minio.sys/x  10 B
             ├─ disk.write  sda  512 B
             └─ disk.write  sda  512 B
    ");
}

#[test]
fn a_goroutine_keeps_its_request_while_the_connection_serves_the_next() {
    let mut scene = Scene::of_minio();
    let first = scene.request(1, "/b/first");
    let straggler = scene.spawn(first, &["PutObject"]);
    scene.answer(first);
    let second = scene.request(1, "/b/second");
    scene.write(second, &["PutObject"], "/second");
    scene.write(straggler, &[], "/first");
    scene.answer(second);
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/first  204
    └─ object.PutObject
       └─ os.write  /first  10 B
    s3.PutObject  b/second  204
    └─ object.PutObject
       └─ os.write  /second  10 B
    ");
}

#[test]
fn a_trace_waits_for_a_slow_call_after_the_response_but_not_for_ever() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    let slow = scene.spawn(handler, &[]);
    scene.answer(handler);
    assert!(scene.after(20_000, &[slow]).is_empty());
    let traces = scene.after(20_000, &[slow]);
    assert_eq!(traces[0].spans[0].attributes.incomplete(), Some(Incomplete::CallInFlight));
    scene.write(slow, &[], "/late");
    assert_eq!(scene.trees(), "os.write  /late  10 B\n");
}

#[test]
fn work_that_no_request_caused_stands_alone() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    let started_in_passing = scene.spawn(handler, &["PutObject", "initManager"]);
    scene.write(started_in_passing, &["WriteAll"], "/d1/.minio.sys/cache");
    scene.write(
        Actor(Task { slot: 9, goid: 9 }, Context { sampling: DETAILED, ..Context::zeroed() }),
        &[],
        "/d1/b/k",
    );
    scene.answer(handler);
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/k  204
    storage.WriteAll  /d1
    └─ os.write  /d1/.minio.sys/cache  10 B
    os.write  /d1/b/k  10 B
    ");
}

#[test]
fn a_thread_is_evidence_only_while_it_has_one_request_open() {
    let (mut scene, thread) = (Scene::of_minio(), Task { slot: 5, goid: 0 });
    let first = scene.request_on(thread, 1, "/b/first");
    scene.write(first, &[], "/sure");
    let second = scene.request_on(thread, 2, "/b/second");
    scene.write(second, &[], "/either");
    scene.answer(first);
    scene.answer(second);
    scene.write(second, &[], "/afterwards");
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/first  204
    └─ os.write  /sure  10 B
    s3.PutObject  b/second  204
    os.write  /either  10 B
    os.write  /afterwards  10 B
    ");
}

#[test]
fn reads_of_a_stream_go_under_the_call_that_opened_it() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    let [opener, reader] = [(); 2].map(|()| scene.spawn(handler, &["PutObject"]));
    scene.call(opener, &["ReadFileStream"], libc::SYS_openat, "/d1/.minio.sys/part");
    scene.call(reader, &[], libc::SYS_read, "/d1/.minio.sys/part");
    scene.answer(handler);
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/k  204
    └─ object.PutObject
       └─ storage.ReadFileStream  /d1
          ├─ os.openat  /d1/.minio.sys/part
          └─ os.read  /d1/.minio.sys/part  10 B
    ");
}

#[test]
fn a_stream_keeps_its_opener_while_thousands_of_other_files_come_and_go() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    scene.call(handler, &["ReadFileStream"], libc::SYS_openat, "/part");
    for index in 0..3000 {
        for call in [libc::SYS_openat, libc::SYS_close] {
            scene.call(handler, &["WriteAll"], call, &format!("/{index}"));
        }
    }
    scene.call(handler, &[], libc::SYS_read, "/part");
    scene.answer(handler);
    assert!(scene.trees().contains("│  ├─ os.openat  /part\n│  └─ os.read  /part"));
    assert_eq!(scene.losses.get(Loss::TableEvicted), 0);
}

#[test]
fn a_long_run_folds_and_keeps_its_count_bytes_and_slowest_call() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    for index in 0..100_000 {
        let id = CallId { thread: 1, start: KernelTime(scene.now) };
        scene.now += if index == 777 { 49 * MILLISECOND } else { 0 };
        scene.call_with(handler, &["CreateFile"], libc::SYS_write, &format!("/{index}"), id, 0);
    }
    scene.answer(handler);
    let spans = scene.after(1000, &[]).remove(0).spans;
    let fold = &spans.last().unwrap().attributes;
    assert_eq!(spans.len(), 19);
    let figures = [Attr::Count, Attr::Bytes, Attr::Slowest].map(|name| fold.number(name).unwrap());
    assert_eq!(
        (figures, fold.text(Attr::FilePath)),
        ([99_984, 999_840, 50 * MILLISECOND], Some("/777"))
    );
}

#[test]
fn block_requests_fold_apart_for_each_device_of_a_stack() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    let id = CallId { thread: 1, start: KernelTime(scene.now) };
    for device in ["dm-0", "sda"].repeat(100) {
        scene.block(id, device);
    }
    scene.call_with(handler, &[], libc::SYS_write, "/file", id, 0);
    scene.answer(handler);
    let spans = scene.after(1000, &[]).remove(0).spans;
    let bytes = |device| -> u64 {
        let own = spans.iter().filter(|it| it.attributes.text(Attr::Device) == Some(device));
        own.filter_map(|it| it.attributes.number(Attr::Bytes)).sum()
    };
    assert_eq!(["dm-0", "sda"].map(bytes), [51_200; 2]);
}

#[test]
fn work_for_a_lost_request_is_not_given_to_the_one_before() {
    let mut scene = Scene::of_minio();
    let first = scene.request(1, "/b/first");
    scene.answer(first);
    scene.lost += 1;
    scene.positions.get_mut(&1).unwrap().0 += 50;
    let unseen = Actor(first.0, Context { read_to: first.1.read_to + 50, ..first.1 });
    let child = scene.spawn(unseen, &[]);
    scene.write(child, &[], "/early");
    scene.answer(unseen);
    scene.write(child, &[], "/late");
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/first  204  (incomplete: events_lost)
    os.write  /early  10 B
    os.write  /late  10 B
    ");
}

#[test]
fn a_step_of_the_clock_moves_a_trace_without_stretching_it() {
    let mut scene = Scene::of_minio();
    let handler = scene.request(1, "/b/k");
    assert!(scene.after(8, &[]).is_empty());
    scene.answer(handler);
    let now =
        Moment { kernel: KernelTime(1000 * MILLISECOND), unix_nanos: 3_601_000 * MILLISECOND };
    let span = scene
        .assembler
        .tick(&Tick { now, lost_before: 0, in_flight: vec![] })
        .next()
        .unwrap()
        .spans
        .remove(0);
    assert_eq!((span.start, span.end), (3_600_001 * MILLISECOND, 3_600_010 * MILLISECOND));
}

#[test]
fn routes_of_the_profile_are_not_called_s3() {
    let mut scene = Scene::of_minio();
    for path in ["/minio/health/live", "/minio/admin/v3/add-user?accessKey=x", "/minio-bucket/k"] {
        let handler = scene.request(1, path);
        scene.answer(handler);
    }
    insta::assert_snapshot!(scene.trees(), @r"
    health.LivenessCheck  204
    admin.AddUser  204
    s3.PutObject  minio-bucket/k  204
    ");
}

#[test]
fn tables_stop_at_their_bounds_and_empty_again() {
    let mut scene = Scene::of_minio();
    let endless_head = format!("GET /{}", "x".repeat(60_000));
    for connection in 1..=1000 {
        scene.socket(Task::zeroed(), connection, SocketAction::Received, &endless_head);
    }
    assert!(scene.assembler.quotas.connection_memory.get() <= 32 << 20);
    for connection in 1001..=70_000 {
        scene.socket(Task::zeroed(), connection, SocketAction::Sent, "x");
    }
    assert!(scene.losses.get(Loss::ConnectionTableFull) > 70_000 - 65_536);
    scene.after(3_600_000, &[]);
    let quotas = &scene.assembler.quotas;
    assert_eq!(
        [
            quotas.connections.get(),
            quotas.connection_memory.get(),
            quotas.open_traces.get(),
            quotas.nodes.get()
        ],
        [0; 4]
    );
}

#[test]
fn a_slow_request_that_was_not_sampled_gets_its_totals_unless_it_shares_them() {
    let mut scene = Scene::of_minio();
    scene.sampling = 1;
    let alone = scene.request(1, "/b/alone");
    scene.write(alone, &["CreateFile"], "/d1/.minio.sys/slow");
    scene.answer(alone);
    scene.sampling = 2;
    let pipelined = scene.socket(
        alone.0,
        2,
        SocketAction::Received,
        &"PUT /b/piped HTTP/1.1\r\n\r\n".repeat(2),
    );
    scene.answer(pipelined);
    scene.answer(pipelined);
    let total = Total { of: TotalOf::Call("os.openat"), count: 4500, nanoseconds: 9, bytes: 0 };
    scene.assembler.fetch_totals(
        std::time::Duration::from_millis(1),
        KernelTime(scene.now),
        |_| Some(vec![total.clone()]),
    );
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/alone  204  (incomplete: summary)
    ├─ storage.CreateFile  /d1
    │  └─ os.write  /d1/.minio.sys/slow  10 B
    └─ os.openat  ×4500  (incomplete: summary)
    s3.PutObject  b/piped  204  (incomplete: summary)
    s3.PutObject  b/piped  204  (incomplete: summary)
    ");
}

#[test]
fn what_a_step_started_leaves_it_when_it_returns() {
    let mut scene = Scene::of_minio();
    let main = scene.worker();
    scene.enter(main, &["bootstrapTrace"], "init scanner");
    scene.enter(main, &["bootstrapTrace", "bootstrapTrace"], "inner");
    scene.leave(main, "bootstrapTrace");
    let scanner = scene.spawn(main, &["bootstrapTrace"]);
    scene.write(scanner, &["runDataScanner"], "/early");
    assert_eq!(scene.trees(), "", "the step has not returned");
    scene.leave(main, "bootstrapTrace");
    scene.write(scanner, &["runDataScanner"], "/late");
    scene.enter(main, &["bootstrapTrace"], "\x1b[2J");
    scene.leave(main, "bootstrapTrace");
    insta::assert_snapshot!(scene.trees(), @r"
    bootstrap.init_scanner
    └─ scanner.ScanCycle
       └─ os.write  /early  10 B
    scanner.ScanCycle
    └─ os.write  /late  10 B
    bootstrap.Step
    ");
}

#[test]
fn each_unit_is_a_trace_with_its_object_and_takes_the_type_of_its_job() {
    let mut scene = Scene::of_minio();
    let (worker, resync) = (scene.worker(), scene.worker());
    for (actor, outer, key) in
        [(worker, &[][..], "a"), (worker, &[], "b"), (resync, &["resyncBucket"], "c")]
    {
        let stack = [outer, &["replicateObject"]].concat();
        scene.enter(actor, &stack, "");
        scene.write(actor, &stack, "/d/.minio.sys/tmp/1/xl.meta");
        scene.write(actor, &stack, &format!("/d/photos/{key}/xl.meta"));
    }
    insta::assert_snapshot!(scene.trees(), @r"
    replication.Object  photos/a
    ├─ os.write  /d/.minio.sys/tmp/1/xl.meta  10 B
    └─ os.write  /d/photos/a/xl.meta  10 B
    replication.Object  photos/b
    ├─ os.write  /d/.minio.sys/tmp/1/xl.meta  10 B
    └─ os.write  /d/photos/b/xl.meta  10 B
    replicationresync.Object  photos/c
    ├─ os.write  /d/.minio.sys/tmp/1/xl.meta  10 B
    └─ os.write  /d/photos/c/xl.meta  10 B
    ");
}

#[test]
fn a_job_stays_whole_when_the_request_that_started_it_is_forgotten() {
    let mut scene = Scene::of_minio();
    let (handler, stack) = (scene.request(1, "/b/start"), ["resyncBucket", "replicateObject"]);
    let job = scene.spawn(handler, &[]);
    scene.answer(handler);
    scene.enter(job, &stack, "");
    let writer = scene.spawn(job, &stack);
    scene.write(writer, &["CreateFile"], "/d/.minio.sys/tmp/1/part.1");
    scene.socket(handler.0, 1, SocketAction::Closed, "");
    assert_eq!(scene.after(1000, &[writer]).len(), 1, "only the request has ended");
    scene.write(writer, &["CreateFile"], "/d/.minio.sys/tmp/1/part.1");
    scene.write(job, &stack, "/d/photos/a/xl.meta");
    insta::assert_snapshot!(scene.trees(), @r"
    replicationresync.Object  photos/a
    ├─ storage.CreateFile  /d
    │  ├─ os.write  /d/.minio.sys/tmp/1/part.1  10 B
    │  └─ os.write  /d/.minio.sys/tmp/1/part.1  10 B
    └─ os.write  /d/photos/a/xl.meta  10 B
    ");
}

#[test]
fn a_request_to_itself_is_adopted_by_its_connection_and_no_other_is() {
    let mut scene = Scene::of_minio();
    let ftp = scene.worker();
    scene.enter(ftp, &["PutFile"], "");
    scene.pass(
        ftp,
        &["PutFile"],
        UprobeEvent::RequestSent { method: b"PUT", host: b"127.0.0.1:1" },
    );
    scene.pass(
        ftp,
        &[],
        UprobeEvent::RequestConnected {
            connection: 0,
            local_port: 7,
            peer: ([127, 0, 0, 1], 1).into(),
        },
    );
    let [own, other] =
        [(7, "/b/own"), (8, "/b/other")].map(|(connection, path)| scene.request(connection, path));
    scene.write(own, &["CreateFile"], "/part");
    scene.answer(other);
    scene.pass(ftp, &[], UprobeEvent::RequestAnswered { status: Some(204) });
    assert_eq!(scene.trees(), "s3.PutObject  b/other  204\n");
    scene.answer(own);
    assert_eq!(scene.trees(), "", "the sender's trace closes a tick later");
    insta::assert_snapshot!(scene.trees(), @r"
    ftp.Put  b/own
    └─ http.PUT  127.0.0.1  204
       └─ s3.PutObject  b/own  204
          └─ storage.CreateFile
             └─ os.write  /part  10 B
    ");
    assert_eq!(
        (scene.assembler.quotas.open_traces.get(), scene.assembler.quotas.nodes.get()),
        (0, 0)
    );
}

#[test]
fn a_thread_that_also_has_a_stream_open_links_nothing() {
    let (mut scene, thread) = (Scene::of_minio(), Task { slot: 5, goid: 0 });
    // A request with the literal fields `:method: GET` and `:path: /`.
    let stream = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x08\x01\x05\0\0\0\x01\x02\x03GET\x04\x01/";
    scene.socket(thread, 1, SocketAction::Received, stream);
    let request = scene.request_on(thread, 2, "/b/k");
    scene.write(request, &[], "/whose");
    scene.answer(request);
    assert_eq!(scene.trees(), "s3.PutObject  b/k  204\nos.write  /whose  10 B\n");
}

#[test]
fn a_task_of_tokio_is_evidence_until_one_has_had_two_requests_open() {
    let (mut scene, task) = (Scene::of_minio(), Task::of_tokio(5));
    let Actor(_, context) = scene.request_on(task, 1, "/b/first");
    let spawned = Actor(Task::of_tokio(6), Context { branched: scene.now, ..context });
    scene.write(spawned, &[], "/sure");
    let second = scene.request_on(task, 2, "/b/second");
    scene.write(spawned, &[], "/either");
    [Actor(task, context), second].into_iter().for_each(|request| scene.answer(request));
    insta::assert_snapshot!(scene.trees(), @r"
    s3.PutObject  b/first  204
    └─ os.write  /sure  10 B
    s3.PutObject  b/second  204
    os.write  /either  10 B
    ");
}
