//! A selected process, with all that later stages need to know about it.

use std::sync::{Arc, Mutex, PoisonError};

use crate::{
    binary::{BinaryError, GoProgram, GoRuntime, Purpose},
    capture::event::Pid,
    profile::{Layer, Mark, Profile, Role},
    protocol::s3::Domains,
    span::Attributes,
};

#[derive(Debug)]
pub struct Server {
    pub pid: Pid,
    pub name: String,
    pub resource: Resource,
    pub profile: Option<&'static Profile>,
    pub role: Option<&'static Role>,
    /// Any JVM may: HBase, for one, calls Ozone through its client library.
    pub speaks_rpc: bool,
    pub program: Arc<Result<GoProgram, BinaryError>>,
    /// How far from its linked addresses the program was loaded.
    pub load_bias: u64,
    pub domains: Arc<Domains>,
    pub s3_port: Option<u16>,
}

/// The attributes of a server's spans. Those of its pod can come after it was found.
#[derive(Debug, Default)]
pub struct Resource(Mutex<Arc<Attributes>>);

impl Resource {
    pub fn get(&self) -> Arc<Attributes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn set(&self, attributes: Attributes) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = attributes.into();
    }
}

impl Server {
    pub fn go(&self) -> Option<&GoProgram> {
        (*self.program).as_ref().ok()
    }

    pub fn runtime(&self) -> Option<&GoRuntime> {
        self.go()?.runtime.as_ref().ok()
    }

    /// Why its goroutines cannot be followed, if it is a Go program.
    pub fn go_problem(&self) -> Option<&BinaryError> {
        let error = (*self.program).as_ref().and_then(|go| go.runtime.as_ref()).err();
        error.filter(|error| matches!(error, BinaryError::UnsupportedGo | BinaryError::Layout(_)))
    }

    /// Whether a thread can go from one request's work to another's with no sign of it.
    pub fn shares_threads(&self) -> bool {
        self.profile.is_some_and(|profile| profile.shares_threads) || self.go_problem().is_some()
    }

    pub fn has_grid(&self) -> bool {
        self.go().is_some_and(|go| go.layout.grid.is_known())
    }

    pub fn layer_of(&self, set: u32) -> Option<&'static Layer> {
        match self.go()?.probes.sets.get(set as usize)?.purpose {
            Purpose::Layer(layer) => Some(layer),
            _ => None,
        }
    }

    pub fn has_named_code(&self) -> bool {
        self.runtime().is_some() && self.go().is_some_and(|go| !go.code.is_empty())
    }

    /// The linked address of the call that will return to `address`.
    fn call_before(&self, address: u64) -> u64 {
        address.wrapping_sub(self.load_bias).wrapping_sub(1)
    }

    pub fn marks_before(&self, address: u64) -> &[&'static Mark] {
        self.go().map_or(&[], |go| go.code.marks_at(self.call_before(address)))
    }

    pub fn function_before(&self, address: u64) -> Option<String> {
        self.go()?.names.at(self.call_before(address))
    }
}
