//! The probes that a program can take, in sets that are of use only whole.

use std::fs::File;

use borehole_model::profile::Layer;

use super::{Site, tokio::Candidates};

/// The sites in one function, or the name of the function or type that prevents them.
pub type Part = Result<Vec<Site>, &'static str>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Goroutines,
    Tls,
    /// A cheaper form of `Tls`, which depends on the socket tracepoints.
    TlsCalls,
    Rustls,
    /// The closing of sockets, which those tracepoints do not see.
    Closes,
    Streams,
    Requests,
    Grid,
    Grpc,
    Tokio(Candidates),
    Scheduler,
    Pauses,
    RocksDb,
    Layer(&'static Layer),
}

impl Purpose {
    pub fn reads_tls(self) -> bool {
        matches!(self, Self::Tls | Self::TlsCalls | Self::Rustls)
    }

    /// Whether its probes are of use only in a Go program whose goroutines can be followed.
    pub fn needs_goroutines(self) -> bool {
        !matches!(self, Self::Tls | Self::Rustls | Self::Pauses | Self::RocksDb | Self::Tokio(_))
    }

    /// Whether its probes are attached only while the deep tier is.
    pub fn is_deep(self) -> bool {
        !self.reads_tls()
            && !matches!(self, Self::Closes | Self::Streams | Self::Pauses | Self::RocksDb)
    }
}

/// Ends come before their beginnings.
#[derive(Clone, Debug)]
pub struct Sites {
    pub purpose: Purpose,
    pub sites: Vec<Site>,
}

impl Sites {
    /// Whether `file` has the analysed bytes at every site.
    pub fn matches(&self, file: &File) -> bool {
        self.sites.iter().all(|site| site.matches(file))
    }
}

/// Functions or types that are absent, or in a form that takes no probe.
#[derive(Debug)]
pub struct Missing {
    pub purpose: Purpose,
    pub names: Vec<&'static str>,
}

#[derive(Debug, Default)]
pub struct Probes {
    /// A layer's probes have their set's index here as their detail.
    pub sets: Vec<Sites>,
    pub missing: Vec<Missing>,
}

impl Probes {
    /// Adds the set if it has all its parts, and otherwise notes those that it lacks.
    pub(super) fn add(&mut self, purpose: Purpose, parts: &[Part]) {
        if parts.iter().all(Result::is_ok) {
            let sites = parts.iter().flatten().flatten().copied().collect();
            self.sets.push(Sites { purpose, sites });
        }
        self.note_missing(purpose, parts);
    }

    pub(super) fn note_missing(&mut self, purpose: Purpose, parts: &[Part]) {
        let mut names: Vec<_> = parts.iter().filter_map(|it| it.as_ref().err().copied()).collect();
        names.sort_unstable();
        names.dedup();
        if !names.is_empty() {
            self.missing.push(Missing { purpose, names });
        }
    }

    pub fn has(&self, purpose: Purpose) -> bool {
        self.sets.iter().any(|set| set.purpose == purpose)
    }

    pub fn lacks(&self, purpose: Purpose) -> bool {
        self.missing.iter().any(|missing| missing.purpose == purpose)
    }
}
