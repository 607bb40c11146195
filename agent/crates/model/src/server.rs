//! A selected process, with all that later stages need to know about it.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    domains::Domains,
    event::Pid,
    profile::{FrameRule, Layer, Profile, Role},
    span::Resource,
};

#[derive(Default)]
pub struct Server {
    pub pid: Pid,
    pub name: String,
    pub resource: SharedResource,
    pub profile: Option<&'static Profile>,
    pub role: Option<&'static Role>,
    /// Any JVM may: HBase, for one, calls Ozone through its client library.
    pub speaks_rpc: bool,
    /// It is a Go program whose goroutines can be followed.
    pub has_goroutines: bool,
    /// A thread can go from one request's work to another's with no sign of it.
    pub shares_threads: bool,
    /// Probes can report its calls to the other nodes of its cluster.
    pub has_internode_calls: bool,
    /// Probes can report its gRPC calls, and its HTTP requests are joined across processes too.
    pub has_grpc: bool,
    pub symbols: Box<dyn Symbols>,
    pub domains: Arc<Domains>,
    pub s3_port: Option<u16>,
}

impl Server {
    /// Whether probes in its code can report its calls to other processes.
    pub fn has_probed_calls(&self) -> bool {
        self.has_internode_calls || self.has_grpc
    }
}

/// Says what the addresses and the probes in a server's code stand for.
pub trait Symbols: Send + Sync {
    /// The layer whose function has the probes of this set.
    fn layer_of(&self, set: u32) -> Option<&'static Layer>;

    /// What the profile says of the functions that a call with this return address is in.
    fn frame_rules_before(&self, address: u64) -> &[&'static FrameRule];

    /// The name of the function that a call with this return address is in.
    fn function_before(&self, address: u64) -> Option<String>;
}

/// The symbols of a program that has none.
struct NoSymbols;

impl Symbols for NoSymbols {
    fn layer_of(&self, _: u32) -> Option<&'static Layer> {
        None
    }

    fn frame_rules_before(&self, _: u64) -> &[&'static FrameRule] {
        &[]
    }

    fn function_before(&self, _: u64) -> Option<String> {
        None
    }
}

impl Default for Box<dyn Symbols> {
    fn default() -> Self {
        Box::new(NoSymbols)
    }
}

/// The attributes of a server's spans. Those of its pod can come after it was found.
#[derive(Debug, Default)]
pub struct SharedResource(Mutex<Arc<Resource>>);

impl SharedResource {
    pub fn get(&self) -> Arc<Resource> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set(&self, attributes: Resource) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = attributes.into();
    }
}
