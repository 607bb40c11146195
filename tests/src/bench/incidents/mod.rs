//! Re-enacts incidents on real servers, records them as the manual advises, and scores the first
//! findings of `analyze`. docs/analysis.md has the method.

mod clients;
mod cluster;
mod drives;
mod healthy;
mod held_out;
mod limits;
mod run;
mod score;
mod site;

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
};

use anyhow::{Context, Result};
pub use run::{Run, Shape};
pub use score::{Outcome, Verdict};
use serde::{Deserialize, Serialize};

use crate::process::isolate_network;

const TRUTH: &str = "truth.json";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Fault,
    TwoFaults,
    Healthy,
}

#[derive(Clone, Copy)]
pub struct Incident {
    pub name: &'static str,
    pub kind: Kind,
    /// A public report of such an incident, or of one like it.
    pub report: &'static str,
    /// It uses so much CPU that nothing else may run beside it.
    pub fills_machine: bool,
    enact: fn(&mut Run) -> Result<Vec<Expected>>,
}

/// What a finding must say in order to name one fault.
#[derive(Serialize, Deserialize)]
pub struct Expected {
    /// Any one of these.
    causes: Vec<String>,
    /// All of these, in its subject or its sentence.
    names: Vec<String>,
}

/// `causes` are separated by spaces.
fn expect(causes: &str, names: &[&str]) -> Result<Vec<Expected>> {
    let names = names.iter().map(|name| name.to_string()).collect();
    Ok(vec![Expected { causes: causes.split(' ').map(String::from).collect(), names }])
}

/// What is stored beside an incident's recordings.
#[derive(Serialize, Deserialize)]
pub struct Truth {
    expected: Vec<Expected>,
    /// What was drawn from the seed.
    pub parameters: Vec<String>,
    /// What the clients' log shows.
    pub effect: String,
}

pub fn all() -> Vec<Incident> {
    [drives::ALL, limits::ALL, clients::ALL, cluster::ALL, held_out::ALL, healthy::ALL].concat()
}

impl Incident {
    const fn new(
        name: &'static str,
        report: &'static str,
        enact: fn(&mut Run) -> Result<Vec<Expected>>,
    ) -> Self {
        Self { name, kind: Kind::Fault, report, fills_machine: false, enact }
    }

    const fn alone(self) -> Self {
        Self { fills_machine: true, ..self }
    }

    const fn of_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn is_recorded_in(&self, cache: &Path) -> bool {
        cache.join(self.name).join(TRUTH).exists()
    }

    /// Enacts it in a network of its own, and leaves its recordings in `cache`.
    pub fn record(&self, cache: &Path, seed: u64, seconds: u64) -> Result<Truth> {
        let (dir, mut hasher) = (cache.join(self.name), DefaultHasher::new());
        (seed, self.name).hash(&mut hasher);
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        let mut run = Run::new(&dir, hasher.finish(), seconds, self.kind == Kind::Healthy);
        let enact = || isolate_network().and_then(|()| (self.enact)(&mut run));
        let expected = std::thread::scope(|scope| scope.spawn(enact).join());
        let expected = expected.ok().context("it has panicked")??;
        let truth = Truth { expected, parameters: run.parameters, effect: run.effect };
        fs::write(dir.join(TRUTH), serde_json::to_string_pretty(&truth)?)?;
        Ok(truth)
    }

    pub fn score(&self, cache: &Path, shape: Shape) -> Result<Outcome> {
        let dir = cache.join(self.name);
        let truth: Truth = serde_json::from_str(&fs::read_to_string(dir.join(TRUTH))?)?;
        score::judge(&dir, shape, &truth.expected)
    }
}
