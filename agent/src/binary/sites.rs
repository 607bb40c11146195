//! The probes that a program can take, in sets that are of use only whole.

use borehole_common::hooks;

use super::{Image, Module, frame::Frame, functions::Named, grid, types::Library};
use crate::profile::{self, Kind, Layer, Profile};

const TLS_READ: &str = "crypto/tls.(*Conn).Read";
const TLS_WRITE: &str = "crypto/tls.(*Conn).Write";
const ROUND_TRIP: &str = "net/http.(*Transport).roundTrip";
const CONNECTED: &str = "net/http.(*persistConn).roundTrip";
const STREAM: &str = "net/http.(*http2serverConn).runHandler";

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub file_offset: u64,
    pub hook: u32,
    /// The high half of its cookie.
    pub detail: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Goroutines,
    Tls,
    Streams,
    Requests,
    Grid,
    Scheduler,
    Pauses,
    Layer(&'static Layer),
}

/// Ends come before their beginnings.
#[derive(Debug)]
pub struct Sites {
    pub purpose: Purpose,
    pub sites: Vec<Site>,
}

#[derive(Debug, Default)]
pub struct Probes {
    /// A layer's probes have their set's index here as their detail.
    pub sets: Vec<Sites>,
    /// The profile's functions that can be seen on stacks only, although they should be probed.
    pub unprobed: Vec<&'static str>,
    /// It has crypto/tls, in a form that cannot be read.
    pub has_odd_tls: bool,
}

fn probed_layers(
    profile: &'static Profile,
) -> impl Iterator<Item = (&'static str, &'static Layer)> {
    let layers = profile
        .marks
        .0
        .iter()
        .filter_map(|(function, mark)| Some((function.as_str(), mark.layer()?)));
    layers.filter(|(_, layer)| layer.kind != Kind::Layer)
}

/// All that [`find`] may ask for.
pub fn functions() -> impl Iterator<Item = &'static str> {
    let layers = profile::all().iter().flat_map(probed_layers).map(|(function, _)| function);
    let of_grid = grid::ENDS.into_iter().chain(grid::ENTRIES).map(|(function, _)| function);
    layers.chain(of_grid).chain([TLS_READ, TLS_WRITE, ROUND_TRIP, CONNECTED, STREAM])
}

pub fn find(
    image: &Image,
    module: &Module,
    named: &Named,
    library: Library,
    profile: Option<&'static Profile>,
) -> Probes {
    let frame = |name: &str| Frame::read(image, module, named.get(name)?);
    let entry =
        |name, hook, detail| Some(vec![Site { file_offset: frame(name)?.entry()?, hook, detail }]);
    let returns = |name, hook, detail| {
        Some(
            frame(name)?
                .returns()?
                .into_iter()
                .map(|file_offset| Site { file_offset, hook, detail })
                .collect(),
        )
    };

    let mut found = Probes::default();
    // A read has no probe at its entry: on an idle connection it began before the agent did.
    let can_read = library.tls && frame(TLS_READ).is_some_and(|read| read.keeps_arguments());
    let tls = [
        returns(TLS_WRITE, hooks::GO_TLS_WROTE, 0),
        entry(TLS_WRITE, hooks::GO_TLS_WRITING, 0),
        returns(TLS_READ, hooks::GO_TLS_READ, 0).filter(|_| can_read),
    ];
    found.has_odd_tls = !found.add(Purpose::Tls, &tls) && named.contains_key(TLS_READ);
    found.add(
        Purpose::Streams,
        &[entry(STREAM, hooks::STREAM_STARTED, 0).filter(|_| library.http2_server)],
    );
    let requests = [
        returns(ROUND_TRIP, hooks::REQUEST_ANSWERED, 0).filter(|_| library.http_client),
        entry(CONNECTED, hooks::REQUEST_CONNECTED, 0),
        entry(ROUND_TRIP, hooks::REQUEST_SENT, 0),
    ];
    found.add(Purpose::Requests, &requests);
    let ends = grid::ENDS.map(|(name, hook)| returns(name, hook, 0));
    let entries = grid::ENTRIES
        .map(|(name, hook)| entry(name, hook, 0).filter(|_| library.layout.grid.is_known()));
    if !found.add(Purpose::Grid, &[&ends[..], &entries].concat()) {
        found.unprobed.extend(Some(grid::ENTRIES[0].0).filter(|name| named.contains_key(name)));
    }
    for (name, layer) in profile.into_iter().flat_map(probed_layers) {
        let index = found.sets.len() as u32;
        let parts = match layer.kind {
            Kind::Call => {
                vec![returns(name, hooks::RETURNED, index), entry(name, hooks::ENTERED, index)]
            }
            Kind::Step => vec![
                returns(name, hooks::RETURNED, index),
                entry(name, hooks::NAMED_ENTERED, index),
            ],
            Kind::Unit | Kind::Layer => vec![entry(name, hooks::UNIT_ENTERED, index)],
        };
        if !found.add(Purpose::Layer(layer), &parts) {
            found.unprobed.push(name);
        }
    }
    found
}

impl Probes {
    /// Adds the set if it has all its parts, and returns whether it did.
    pub(super) fn add(&mut self, purpose: Purpose, parts: &[Option<Vec<Site>>]) -> bool {
        let whole = parts.iter().cloned().collect::<Option<Vec<_>>>();
        whole.map(|parts| self.sets.push(Sites { purpose, sites: parts.concat() })).is_some()
    }
}
