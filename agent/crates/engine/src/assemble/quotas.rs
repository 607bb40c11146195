//! The limits that all traced processes share, so that memory does not grow with their number.

use std::{cell::Cell, sync::Arc};

use borehole_model::loss::{Loss, Losses};

const MAX_CONNECTIONS: usize = 65_536;
const MAX_CONNECTION_MEMORY: usize = 32 << 20;
const MAX_OPEN_TRACES: usize = 65_536;
const MAX_NODES: usize = 500_000;

/// How much of one thing is in use.
#[derive(Default)]
pub struct Gauge(Cell<usize>);

impl Gauge {
    pub fn get(&self) -> usize {
        self.0.get()
    }

    /// Notes that one user's share has gone from `before` to `after`.
    pub fn change(&self, before: usize, after: usize) {
        self.0.set(self.get() - before + after);
    }
}

#[derive(Default)]
pub struct Quotas {
    pub connections: Gauge,
    pub connection_memory: Gauge,
    pub open_traces: Gauge,
    pub nodes: Gauge,
    pub losses: Arc<Losses>,
}

impl Quotas {
    fn allows(&self, within: bool, otherwise: Loss) -> bool {
        if !within {
            self.losses.add(otherwise, 1);
        }
        within
    }

    pub fn allows_connection(&self) -> bool {
        self.allows(self.connections.get() < MAX_CONNECTIONS, Loss::ConnectionTableFull)
    }

    pub fn allows_buffers(&self) -> bool {
        self.allows(
            self.connection_memory.get() <= MAX_CONNECTION_MEMORY,
            Loss::ConnectionTableFull,
        )
    }

    pub fn allows_open_trace(&self) -> bool {
        self.allows(self.open_traces.get() < MAX_OPEN_TRACES, Loss::TraceTableFull)
    }

    pub fn allows_node(&self, tree_is_full: bool) -> bool {
        self.allows(!tree_is_full && self.nodes.get() < MAX_NODES, Loss::SpanLimit)
    }
}
