//! Plays the kernel's events to an assembler, for tests.

pub mod fuzz;

use borehole_common::policy::DETAILED;
use borehole_model::{
    event::{SocketAction, *},
    outline::outline,
    profile::{self, FrameRule, Layer},
    server::Symbols,
    syscalls,
};

use super::*;

pub const MILLISECOND: u64 = 1_000_000;
/// Connections from this number on are those that the server made.
pub const DIALLED: u32 = 1 << 20;
pub const FUNCTIONS: [&str; 10] = [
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
pub struct Actor(pub Task, pub Context);

/// Plays the kernel for one server. Each event comes a millisecond after the last.
pub struct Scene {
    pub assembler: Assembler,
    pub losses: Arc<Losses>,
    pub now: u64,
    pub lost: u64,
    pub positions: BTreeMap<u32, (u32, u32)>,
    pub goroutines: u64,
    pub sampling: u64,
    /// Of the next file call.
    pub position: u64,
    /// When the bytes of the next read arrived in the socket.
    pub arrived: Option<KernelTime>,
    /// When the socket of the next call was first found not to be ready.
    pub waiting_since: Option<KernelTime>,
}

pub fn frame_rule_of(function: &str) -> &'static profile::FrameRule {
    &profile::all()[0].frame_rules.0[&format!("github.com/minio/minio/cmd.{function}")]
}

pub fn index_of(name: &str) -> usize {
    FUNCTIONS.iter().position(|function| function.rsplit('.').next() == Some(name)).unwrap()
}

pub fn frames(functions: &[&str]) -> Vec<[u8; 8]> {
    functions.iter().rev().map(|name| (index_of(name) as u64 * 100 + 50).to_ne_bytes()).collect()
}

/// Each of `FUNCTIONS` takes up 100 addresses, and has the probe set of its index.
struct FakeSymbols(Vec<&'static FrameRule>);

impl Symbols for FakeSymbols {
    fn layer_of(&self, set: u32) -> Option<&'static Layer> {
        self.0.get(set as usize)?.layer()
    }

    fn frame_rules_before(&self, address: u64) -> &[&'static FrameRule] {
        self.0.get(address as usize / 100).map_or(&[], std::slice::from_ref)
    }

    fn function_before(&self, _: u64) -> Option<String> {
        None
    }
}

impl Scene {
    pub fn of_ozone() -> Self {
        let (mut scene, profile) = (Self::of_minio(), &profile::all()[1]);
        scene.assembler.add_server(Arc::new(Server {
            pid: 1,
            name: "s".into(),
            profile: Some(profile),
            role: profile.roles.iter().find(|role| role.serves_s3),
            speaks_rpc: true,
            ..Server::default()
        }));
        scene.assembler.set_reads(1, false, true);
        scene
    }

    pub fn of_minio() -> Self {
        let losses = Arc::<Losses>::default();
        let mut assembler = Assembler::new(1, losses.clone());
        let server = Server {
            pid: 1,
            name: "s".into(),
            profile: Some(&profile::all()[0]),
            symbols: Box::new(FakeSymbols(FUNCTIONS.map(frame_rule_of).into())),
            ..Server::default()
        };
        assembler.add_server(Arc::new(server));
        Self {
            assembler,
            losses,
            now: 0,
            lost: 0,
            positions: BTreeMap::new(),
            goroutines: 1000,
            sampling: DETAILED,
            position: 0,
            arrived: None,
            waiting_since: None,
        }
    }

    pub fn feed(&mut self, body: Body) {
        self.now += MILLISECOND;
        self.assembler.feed(Event {
            pid: 1,
            time: KernelTime(self.now),
            lost_before: self.lost,
            body,
        });
    }

    pub fn socket(
        &mut self,
        task: Task,
        connection: u32,
        action: SocketAction,
        text: &str,
    ) -> Actor {
        self.transfer(task, connection, action, text.as_bytes())
    }

    pub fn transfer(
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
        let (arrived, waiting_since) = (self.arrived.take(), self.waiting_since.take());
        self.feed(Body::Socket(SocketCall {
            task,
            sampling: SamplingDecision(self.sampling),
            connection,
            peer,
            local: ([127, 0, 0, 1], 1).into(),
            action,
            starts_call: true,
            encrypted: false,
            dialled: connection >= DIALLED,
            waiting_since,
            arrived,
            read_at,
            write_at,
            length,
            data,
        }));
        Actor(
            task,
            Context {
                connection,
                read_to: read_at + length,
                sampling: self.sampling,
                ..Context::NONE
            },
        )
    }

    pub fn request_on(&mut self, task: Task, connection: u32, path: &str) -> Actor {
        self.socket(
            task,
            connection,
            SocketAction::Received,
            &format!("PUT {path} HTTP/1.1\r\n\r\n"),
        )
    }

    pub fn request(&mut self, connection: u32, path: &str) -> Actor {
        self.request_on(Task { slot: connection.into(), goid: 1 }, connection, path)
    }

    pub fn answer(&mut self, Actor(task, context): Actor) {
        self.socket(task, context.connection, SocketAction::Sent, "HTTP/1.1 204 OK\r\n\r\n");
    }

    pub fn spawn(&mut self, Actor(parent, mut context): Actor, functions: &[&str]) -> Actor {
        self.goroutines += 1;
        let child = Task { slot: self.goroutines, goid: self.goroutines };
        if context.branched == 0 {
            context.branched = self.now + MILLISECOND;
        }
        self.feed(Body::Spawn(Spawn { parent, child, context, stack: Stack(&frames(functions)) }));
        Actor(child, context)
    }

    pub fn call_with(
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

    pub fn call(&mut self, actor: Actor, functions: &[&str], number: i64, path: &str) {
        self.call_with(
            actor,
            functions,
            number,
            path,
            CallId { thread: 1, start: KernelTime(self.now) },
            0,
        );
    }

    pub fn write(&mut self, actor: Actor, functions: &[&str], path: &str) {
        self.call(actor, functions, libc::SYS_write, path);
    }

    pub fn worker(&mut self) -> Actor {
        self.goroutines += 1;
        Actor(
            Task { slot: self.goroutines, goid: 1 },
            Context { sampling: self.sampling, ..Context::NONE },
        )
    }

    pub fn pass(&mut self, Actor(task, context): Actor, functions: &[&str], uprobe: UprobeEvent) {
        self.feed(Body::Function(FunctionCall {
            task,
            context,
            stack: Stack(&frames(functions)),
            uprobe,
        }));
    }

    /// Enters the last of `functions`.
    pub fn enter(&mut self, actor: Actor, functions: &[&str], argument: &str) {
        let set = index_of(functions[functions.len() - 1]) as u32;
        self.pass(actor, functions, UprobeEvent::Entered { set, argument: argument.as_bytes() });
    }

    pub fn leave(&mut self, actor: Actor, function: &str) {
        self.pass(actor, &[], UprobeEvent::Returned { set: index_of(function) as u32 });
    }

    pub fn block(&mut self, call: CallId, device: &str) {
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

    pub fn after(&mut self, milliseconds: u64, in_flight: &[Actor]) -> Vec<Trace> {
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
    pub fn trees(&mut self) -> String {
        self.after(1000, &[]).iter().flat_map(outline).map(|(line, _)| line + "\n").collect()
    }
}
