mod calls;
pub mod fuzz;
mod grid;
mod interest;
mod unread;
mod waits;

use borehole_common::policy::DETAILED;
use bytemuck::Zeroable;

use super::*;
use crate::{
    binary::{CodeMap, GoProgram, Purpose, Sites},
    capture::{KernelTime, event::*, syscalls},
    export::terminal,
    loss::Loss,
    profile,
    span::key,
};

const MILLISECOND: u64 = 1_000_000;
/// Connections from this number on are those that the server made.
const DIALLED: u32 = 1 << 20;
const FUNCTIONS: [&str; 10] = [
    "(*erasureServerPools).PutObject",
    "(*xlStorage).CreateFile",
    "(*xlStorage).WriteAll",
    "(*xlStorage).ReadFileStream",
    "(*metacacheManager).initManager",
    "bootstrapTrace",
    "runDataScanner",
    "replicateObject",
    "(*replicationResyncer).resyncBucket",
    "(*ftpDriver).PutFile",
];

/// A task as the kernel knows it.
#[derive(Clone, Copy)]
struct Actor(Task, Context);

/// Plays the kernel for one server. Each event comes a millisecond after the last.
struct Scene {
    assembler: Assembler,
    losses: Arc<Losses>,
    now: u64,
    lost: u64,
    positions: BTreeMap<u32, (u32, u32)>,
    goroutines: u64,
    draw: u64,
    /// Of the next file call.
    position: u64,
    /// When the bytes of the next read arrived in the socket.
    arrived: Option<KernelTime>,
}

fn mark_of(function: &str) -> &'static profile::Mark {
    &profile::all()[0].marks.0[&format!("github.com/minio/minio/cmd.{function}")]
}

fn index_of(name: &str) -> usize {
    FUNCTIONS.iter().position(|function| function.rsplit('.').next() == Some(name)).unwrap()
}

fn frames(functions: &[&str]) -> Vec<[u8; 8]> {
    functions.iter().rev().map(|name| (index_of(name) as u64 * 100 + 50).to_ne_bytes()).collect()
}

impl Scene {
    fn new() -> Self {
        let mut code = CodeMap::default();
        for (start, function) in (0..).step_by(100).zip(FUNCTIONS) {
            code.push(start..start + 100, vec![mark_of(function)]);
        }
        let mut probes = crate::binary::Probes::default();
        probes.sets.extend(FUNCTIONS.iter().map(|function| Sites {
            purpose: mark_of(function).layer().map_or(Purpose::Tls, Purpose::Layer),
            sites: Vec::new(),
        }));
        let runtime = Err(crate::binary::BinaryError::NotGo);
        let program = Arc::new(Ok(GoProgram {
            entry: 0,
            profile: Some(&profile::all()[0]),
            runtime,
            code,
            names: Default::default(),
            unmatched: vec![],
            probes,
            layout: Zeroable::zeroed(),
        }));
        let losses = Arc::<Losses>::default();
        let mut assembler = Assembler::new(1, losses.clone());
        let server = Server {
            pid: 1,
            name: "s".into(),
            resource: Default::default(),
            profile: Some(&profile::all()[0]),
            role: None,
            speaks_rpc: false,
            program,
            load_bias: 0,
            domains: Default::default(),
            s3_port: None,
        };
        assembler.add_server(Arc::new(server));
        Self {
            assembler,
            losses,
            now: 0,
            lost: 0,
            positions: BTreeMap::new(),
            goroutines: 1000,
            draw: DETAILED,
            position: 0,
            arrived: None,
        }
    }

    fn feed(&mut self, body: Body) {
        self.now += MILLISECOND;
        self.assembler.feed(Event {
            pid: 1,
            time: KernelTime(self.now),
            lost_before: self.lost,
            body,
        });
    }

    fn socket(&mut self, task: Task, connection: u32, action: SocketAction, text: &str) -> Actor {
        self.transfer(task, connection, action, text.as_bytes())
    }

    fn transfer(
        &mut self,
        task: Task,
        connection: u32,
        action: SocketAction,
        data: &[u8],
    ) -> Actor {
        let (read, written) = self.positions.entry(connection).or_default();
        let (read_at, write_at, length) = (*read, *written, data.len() as u32);
        *if action == SocketAction::Sent { written } else { read } += length;
        let peer = ([127, 0, 0, 1], connection as u16).into();
        let arrived = self.arrived.take();
        self.feed(Body::Socket(SocketCall {
            task,
            draw: Draw(self.draw),
            connection,
            peer,
            local: ([127, 0, 0, 1], 1).into(),
            action,
            starts_call: true,
            encrypted: false,
            dialled: connection >= DIALLED,
            waiting_since: None,
            arrived,
            read_at,
            write_at,
            length,
            data,
        }));
        Actor(
            task,
            Context { connection, read_to: read_at + length, draw: self.draw, ..Context::NONE },
        )
    }

    fn request_on(&mut self, task: Task, connection: u32, path: &str) -> Actor {
        self.socket(
            task,
            connection,
            SocketAction::Received,
            &format!("PUT {path} HTTP/1.1\r\n\r\n"),
        )
    }

    fn request(&mut self, connection: u32, path: &str) -> Actor {
        self.request_on(Task { slot: connection.into(), goid: 1 }, connection, path)
    }

    fn answer(&mut self, Actor(task, context): Actor) {
        self.socket(task, context.connection, SocketAction::Sent, "HTTP/1.1 204 OK\r\n\r\n");
    }

    fn spawn(&mut self, Actor(parent, mut context): Actor, functions: &[&str]) -> Actor {
        self.goroutines += 1;
        let child = Task { slot: self.goroutines, goid: self.goroutines };
        if context.branched == 0 {
            context.branched = self.now + MILLISECOND;
        }
        self.feed(Body::Spawn(Spawn { parent, child, context, stack: Stack(&frames(functions)) }));
        Actor(child, context)
    }

    fn call_with(
        &mut self,
        actor: Actor,
        functions: &[&str],
        number: i64,
        path: &str,
        id: CallId,
        block_requests: u32,
    ) {
        let (call, stack) = (syscalls::by_number(number as u32).unwrap(), frames(functions));
        let (Actor(task, context), path, stack) = (actor, Some(path.into()), Stack(&stack));
        self.feed(Body::File(FileCall {
            position: self.position,
            id,
            task,
            context,
            call,
            result: 10,
            path,
            destination: None,
            path_cut: false,
            block_requests,
            stack,
        }));
    }

    fn call(&mut self, actor: Actor, functions: &[&str], number: i64, path: &str) {
        self.call_with(
            actor,
            functions,
            number,
            path,
            CallId { thread: 1, start: KernelTime(self.now) },
            0,
        );
    }

    fn write(&mut self, actor: Actor, functions: &[&str], path: &str) {
        self.call(actor, functions, libc::SYS_write, path);
    }

    fn worker(&mut self) -> Actor {
        self.goroutines += 1;
        Actor(Task { slot: self.goroutines, goid: 1 }, Context { draw: self.draw, ..Context::NONE })
    }

    fn pass(&mut self, Actor(task, context): Actor, functions: &[&str], passage: Passage) {
        self.feed(Body::Function(FunctionCall {
            task,
            context,
            stack: Stack(&frames(functions)),
            passage,
        }));
    }

    /// Enters the last of `functions`.
    fn enter(&mut self, actor: Actor, functions: &[&str], argument: &str) {
        let set = index_of(functions[functions.len() - 1]) as u32;
        self.pass(actor, functions, Passage::Entered { set, argument: argument.as_bytes() });
    }

    fn leave(&mut self, actor: Actor, function: &str) {
        self.pass(actor, &[], Passage::Returned { set: index_of(function) as u32 });
    }

    fn block(&mut self, call: CallId, device: &str) {
        let (queued, device) = (KernelTime(self.now), device.into());
        self.feed(Body::Block(BlockRequest {
            call,
            queued,
            issued: None,
            span_name: "disk.write",
            bytes: 512,
            failed: false,
            device,
        }));
    }

    fn after(&mut self, milliseconds: u64, in_flight: &[Actor]) -> Vec<Trace> {
        let start = KernelTime(self.now);
        let in_flight = in_flight.iter().map(|Actor(task, context)| UnfinishedCall {
            pid: 1,
            task: *task,
            context: *context,
            start,
            span_name: "os.fsync",
            arguments: [0; 4],
            path: None,
        });
        self.now += milliseconds * MILLISECOND;
        let now = Moment { kernel: KernelTime(self.now), unix_nanos: self.now };
        self.assembler
            .tick(&Tick { now, lost_before: self.lost, in_flight: in_flight.collect() })
            .collect()
    }

    /// The trees, without times.
    fn trees(&mut self) -> String {
        self.after(1000, &[])
            .iter()
            .flat_map(terminal::outline)
            .map(|(line, _)| line + "\n")
            .collect()
    }
}

#[test]
fn work_three_goroutines_down_hangs_from_its_layers() {
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
    let handler = scene.request(1, "/b/k");
    let slow = scene.spawn(handler, &[]);
    scene.answer(handler);
    assert!(scene.after(20_000, &[slow]).is_empty());
    let traces = scene.after(20_000, &[slow]);
    assert_eq!(traces[0].spans[0].attributes.text(key::INCOMPLETE), Some("call_in_flight"));
    scene.write(slow, &[], "/late");
    assert_eq!(scene.trees(), "os.write  /late  10 B\n");
}

#[test]
fn work_that_no_request_caused_stands_alone() {
    let mut scene = Scene::new();
    let handler = scene.request(1, "/b/k");
    let started_in_passing = scene.spawn(handler, &["PutObject", "initManager"]);
    scene.write(started_in_passing, &["WriteAll"], "/d1/.minio.sys/cache");
    scene.write(
        Actor(Task { slot: 9, goid: 9 }, Context { draw: DETAILED, ..Context::zeroed() }),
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
    let (mut scene, thread) = (Scene::new(), Task { slot: 5, goid: 0 });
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
    let figures = [key::COUNT, key::BYTES, key::SLOWEST].map(|name| fold.number(name).unwrap());
    assert_eq!(
        (figures, fold.text(key::FILE_PATH)),
        ([99_984, 999_840, 50 * MILLISECOND], Some("/777"))
    );
}

#[test]
fn block_requests_fold_apart_for_each_device_of_a_stack() {
    let mut scene = Scene::new();
    let handler = scene.request(1, "/b/k");
    let id = CallId { thread: 1, start: KernelTime(scene.now) };
    for device in ["dm-0", "sda"].repeat(100) {
        scene.block(id, device);
    }
    scene.call_with(handler, &[], libc::SYS_write, "/file", id, 0);
    scene.answer(handler);
    let spans = scene.after(1000, &[]).remove(0).spans;
    let bytes = |device| -> u64 {
        let own = spans.iter().filter(|it| it.attributes.text(key::DEVICE) == Some(device));
        own.filter_map(|it| it.attributes.number(key::BYTES)).sum()
    };
    assert_eq!(["dm-0", "sda"].map(bytes), [51_200; 2]);
}

#[test]
fn work_for_a_lost_request_is_not_given_to_the_one_before() {
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
    let endless_head = format!("GET /{}", "x".repeat(60_000));
    for connection in 1..=1000 {
        scene.socket(Task::zeroed(), connection, SocketAction::Received, &endless_head);
    }
    assert!(scene.assembler.budget.connection_memory <= 32 << 20);
    for connection in 1001..=70_000 {
        scene.socket(Task::zeroed(), connection, SocketAction::Sent, "x");
    }
    assert!(scene.losses.get(Loss::ConnectionTableFull) > 70_000 - 65_536);
    scene.after(3_600_000, &[]);
    let budget = &scene.assembler.budget;
    assert_eq!([budget.connections, budget.connection_memory, budget.drafts, budget.nodes], [0; 4]);
}

#[test]
fn a_slow_request_that_was_not_sampled_gets_its_totals_unless_it_shares_them() {
    let mut scene = Scene::new();
    scene.draw = 1;
    let alone = scene.request(1, "/b/alone");
    scene.write(alone, &["CreateFile"], "/d1/.minio.sys/slow");
    scene.answer(alone);
    scene.draw = 2;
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
    let mut scene = Scene::new();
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
    let mut scene = Scene::new();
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
fn a_request_to_itself_is_adopted_by_its_connection_and_no_other_is() {
    let mut scene = Scene::new();
    let ftp = scene.worker();
    scene.enter(ftp, &["PutFile"], "");
    scene.pass(ftp, &["PutFile"], Passage::RequestSent { method: b"PUT", host: b"127.0.0.1:1" });
    scene.pass(
        ftp,
        &[],
        Passage::RequestConnected {
            connection: 0,
            local_port: 7,
            peer: ([127, 0, 0, 1], 1).into(),
        },
    );
    let [own, other] =
        [(7, "/b/own"), (8, "/b/other")].map(|(connection, path)| scene.request(connection, path));
    scene.write(own, &["CreateFile"], "/part");
    scene.answer(other);
    scene.pass(ftp, &[], Passage::RequestAnswered { status: Some(204) });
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
    assert_eq!((scene.assembler.budget.drafts, scene.assembler.budget.nodes), (0, 0));
}

#[test]
fn a_thread_that_also_has_a_stream_open_links_nothing() {
    let (mut scene, thread) = (Scene::new(), Task { slot: 5, goid: 0 });
    // A request with the literal fields `:method: GET` and `:path: /`.
    let stream = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x08\x01\x05\0\0\0\x01\x02\x03GET\x04\x01/";
    scene.socket(thread, 1, SocketAction::Received, stream);
    let request = scene.request_on(thread, 2, "/b/k");
    scene.write(request, &[], "/whose");
    scene.answer(request);
    assert_eq!(scene.trees(), "s3.PutObject  b/k  204\nos.write  /whose  10 B\n");
}
