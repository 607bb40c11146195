//! A server's executable, at the address where it was loaded.

use std::sync::Arc;

use borehole_model::{
    profile::{FrameRule, Layer},
    server::Symbols,
};

use crate::binary::{BinaryError, GoProgram, GoRuntime, Purpose};

#[derive(Clone)]
pub struct LoadedProgram {
    pub analysis: Arc<Result<GoProgram, BinaryError>>,
    /// How far from its linked addresses the program was loaded.
    pub load_bias: u64,
}

impl LoadedProgram {
    pub fn go(&self) -> Option<&GoProgram> {
        (*self.analysis).as_ref().ok()
    }

    pub fn runtime(&self) -> Option<&GoRuntime> {
        self.go()?.runtime.as_ref().ok()
    }

    /// Why its goroutines cannot be followed, if it is a Go program.
    pub fn go_problem(&self) -> Option<&BinaryError> {
        let error = (*self.analysis).as_ref().and_then(|go| go.runtime.as_ref()).err();
        error.filter(|error| matches!(error, BinaryError::UnsupportedGo | BinaryError::Layout(_)))
    }

    pub fn has_named_code(&self) -> bool {
        self.runtime().is_some() && self.go().is_some_and(|go| !go.code.is_empty())
    }

    /// The linked address of the call that will return to `address`.
    fn call_before(&self, address: u64) -> u64 {
        address.wrapping_sub(self.load_bias).wrapping_sub(1)
    }
}

impl Symbols for LoadedProgram {
    fn layer_of(&self, set: u32) -> Option<&'static Layer> {
        match self.go()?.probes.sets.get(set as usize)?.purpose {
            Purpose::Layer(layer) => Some(layer),
            _ => None,
        }
    }

    fn frame_rules_before(&self, address: u64) -> &[&'static FrameRule] {
        self.go().map_or(&[], |go| go.code.frame_rules_at(self.call_before(address)))
    }

    fn function_before(&self, address: u64) -> Option<String> {
        self.go()?.names.at(self.call_before(address))
    }
}
