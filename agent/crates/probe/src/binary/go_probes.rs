//! Which functions of a Go program are probed: those of its libraries, and those of its profile.

use borehole_common::hooks;
use borehole_model::profile::{self, Kind, Layer, Profile};

use super::{
    Image, Module, Probes, Purpose, call_sites::calls_of, frame::Frame, functions::Named, grid,
    grpc, scheduler, sites::Part, types::Library,
};

/// The first calls the second when Go has made a goroutine, and is about to queue it.
const SPAWN: [&str; 2] = ["runtime.newproc.func1", "runtime.runqput"];
const TLS_READ: &str = "crypto/tls.(*Conn).Read";
const TLS_WRITE: &str = "crypto/tls.(*Conn).Write";
/// `Read` calls the first to hand over plain text, and `Write` calls the second to send it.
const TLS_CALLEES: [&str; 2] = ["runtime.memmove", "crypto/tls.(*Conn).writeRecordLocked"];
/// The first calls the second to close a socket.
const CLOSE: [&str; 2] = ["net.(*netFD).Close", "internal/poll.(*FD).Close"];
const ROUND_TRIP: &str = "net/http.(*Transport).roundTrip";
const CONNECTED: &str = "net/http.(*persistConn).roundTrip";

/// The names in net/http's HTTP/2 server.
pub struct Http2Server {
    pub package: &'static str,
    pub run_handler: &'static str,
    pub connection_type: &'static str,
    pub writer_type: &'static str,
}

const HTTP2_BEFORE_1_27: Http2Server = Http2Server {
    package: "net/http",
    run_handler: "net/http.(*http2serverConn).runHandler",
    connection_type: "*http.http2serverConn",
    writer_type: "*http.http2responseWriter",
};
const HTTP2: Http2Server = Http2Server {
    package: "net/http/internal/http2",
    run_handler: "net/http/internal/http2.(*serverConn).runHandler",
    connection_type: "*http2.serverConn",
    writer_type: "*http2.responseWriter",
};

impl Http2Server {
    pub fn of(named: &Named) -> &'static Self {
        if named.contains_key(HTTP2_BEFORE_1_27.run_handler) { &HTTP2_BEFORE_1_27 } else { &HTTP2 }
    }
}

fn probed_layers(
    profile: &'static Profile,
) -> impl Iterator<Item = (&'static str, &'static Layer)> {
    let layers = profile
        .frame_rules
        .0
        .iter()
        .filter_map(|(function, mark)| Some((function.as_str(), mark.layer()?)));
    layers.filter(|(_, layer)| layer.kind != Kind::Layer)
}

/// All that [`find`] may ask for.
pub fn functions() -> impl Iterator<Item = &'static str> {
    let layers = profile::all().iter().flat_map(probed_layers).map(|(function, _)| function);
    let of_grid = grid::ENDS.into_iter().chain(grid::ENTRIES).map(|(function, _)| function);
    let of_http2 = [HTTP2.run_handler, HTTP2_BEFORE_1_27.run_handler];
    let others = [TLS_READ, TLS_WRITE, ROUND_TRIP, CONNECTED, grid::SERVER];
    let of_calls = [SPAWN, TLS_CALLEES, CLOSE].into_iter().flatten();
    layers
        .chain(of_grid)
        .chain(grpc::FUNCTIONS)
        .chain(of_http2)
        .chain(others)
        .chain(of_calls)
        .chain(scheduler::functions())
}

/// Finds sites in Go functions by their names.
pub struct SiteFinder<'a> {
    pub image: &'a Image<'a>,
    pub module: &'a Module,
    pub named: &'a Named<'a>,
}

impl SiteFinder<'_> {
    fn frame(&self, name: &str) -> Option<Frame> {
        Frame::read(self.image, self.module, self.named.get(name)?)
    }

    fn part(&self, name: &'static str, offsets: Option<Vec<u64>>, hook: u32, detail: u32) -> Part {
        let offsets = offsets.filter(|offsets| !offsets.is_empty()).ok_or(name)?;
        offsets.into_iter().map(|at| self.image.site(at, hook, detail).ok_or(name)).collect()
    }

    pub fn entry(&self, name: &'static str, hook: u32, detail: u32) -> Part {
        let entry = self.frame(name).and_then(|frame| frame.entry());
        self.part(name, entry.map(|at| vec![at]), hook, detail)
    }

    pub fn returns(&self, name: &'static str, hook: u32, detail: u32) -> Part {
        self.part(name, self.frame(name).and_then(|frame| frame.returns()), hook, detail)
    }

    pub fn calls(&self, caller: &'static str, callee: &'static str, hook: u32) -> Part {
        let (from, to) =
            (self.named.get(caller).ok_or(caller)?, self.named.get(callee).ok_or(callee)?);
        self.part(caller, calls_of(self.image, from, to), hook, 0)
    }
}

/// A part with no sites, for something else that a set's probes depend on.
pub fn require(holds: bool, name: &'static str) -> Part {
    holds.then(Vec::new).ok_or(name)
}

/// arm64 emulates a probed return, and so has no need of these.
fn tls_calls(finder: &SiteFinder) -> [Part; 3] {
    let copy = finder.calls(TLS_READ, TLS_CALLEES[0], hooks::GO_TLS_COPYING);
    let is_single = copy.as_ref().is_ok_and(|sites| sites.len() == 1);
    let send = finder.calls(TLS_WRITE, TLS_CALLEES[1], hooks::GO_TLS_SENDING);
    [require(is_single && cfg!(target_arch = "x86_64"), TLS_READ), copy, send]
}

pub fn find(finder: &SiteFinder, library: Library, profile: Option<&'static Profile>) -> Probes {
    let (mut found, has) = (Probes::default(), |name| finder.named.contains_key(name));
    if has(TLS_READ) || has(TLS_WRITE) {
        // A read has no probe at its entry: on an idle connection it began before the agent did.
        let tls = [
            require(library.tls, "tls.Conn"),
            require(finder.frame(TLS_READ).is_some_and(|read| read.keeps_arguments()), TLS_READ),
            finder.returns(TLS_WRITE, hooks::GO_TLS_WROTE, 0),
            finder.entry(TLS_WRITE, hooks::GO_TLS_WRITING, 0),
            finder.returns(TLS_READ, hooks::GO_TLS_READ, 0),
        ];
        found.add(Purpose::Tls, &tls);
        let calls = tls_calls(finder);
        if found.has(Purpose::Tls) && calls.iter().all(Result::is_ok) {
            found.add(Purpose::TlsCalls, &calls);
        }
    }
    let close = finder.calls(CLOSE[0], CLOSE[1], hooks::GO_SOCKET_CLOSING);
    found.add(Purpose::Closes, &[require(library.closes, "net.netFD"), close]);
    let http2 = Http2Server::of(finder.named);
    let streams = [
        require(library.http2_server, &http2.connection_type[1..]),
        finder.entry(http2.run_handler, hooks::STREAM_STARTED, 0),
    ];
    found.add(Purpose::Streams, &streams);
    let requests = [
        require(library.http_client, "http.persistConn"),
        finder.returns(ROUND_TRIP, hooks::REQUEST_ANSWERED, 0),
        finder.entry(CONNECTED, hooks::REQUEST_CONNECTED, 0),
        finder.entry(ROUND_TRIP, hooks::REQUEST_SENT, 0),
    ];
    found.add(Purpose::Requests, &requests);
    if has(grid::SERVER) || has(grid::ENTRIES[0].0) {
        let types = require(library.layout.grid.is_known(), "grid.message");
        let ends = grid::ENDS.map(|(name, hook)| finder.returns(name, hook, 0));
        let entries = grid::ENTRIES.map(|(name, hook)| finder.entry(name, hook, 0));
        found.add(Purpose::Grid, &[&[types][..], &ends, &entries].concat());
    } else if has(grpc::SERVE) {
        found.add(Purpose::Grpc, &grpc::parts(finder, &library.layout.grpc));
    }
    for (name, layer) in profile.into_iter().flat_map(probed_layers) {
        let index = found.sets.len() as u32;
        let (entry, returns) = (
            |hook| finder.entry(name, hook, index),
            || finder.returns(name, hooks::RETURNED, index),
        );
        let parts = match layer.kind {
            Kind::Call => vec![returns(), entry(hooks::ENTERED)],
            Kind::Step => vec![returns(), entry(hooks::NAMED_ENTERED)],
            Kind::Unit | Kind::Layer => vec![entry(hooks::UNIT_ENTERED)],
        };
        found.add(Purpose::Layer(layer), &parts);
    }
    let spawn = finder.calls(SPAWN[0], SPAWN[1], hooks::GOROUTINE_STARTED);
    let is_single = spawn.as_ref().is_ok_and(|sites| sites.len() == 1);
    found.add(Purpose::Goroutines, &[spawn, require(is_single, SPAWN[0])]);
    scheduler::add_go_probes(finder, library, &mut found);
    found
}
