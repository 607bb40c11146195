//! The limits that all traced processes share, so that memory does not grow with their number.

use std::sync::Arc;

use borehole_model::loss::{Loss, Losses};

const MOST_CONNECTIONS: usize = 65_536;
const MOST_CONNECTION_MEMORY: usize = 32 << 20;
const MOST_DRAFTS: usize = 65_536;
const MOST_NODES: usize = 500_000;

pub struct Budget {
    pub connections: usize,
    pub connection_memory: usize,
    pub drafts: usize,
    pub nodes: usize,
    pub losses: Arc<Losses>,
}

impl Budget {
    pub fn new(losses: Arc<Losses>) -> Self {
        Self { connections: 0, connection_memory: 0, drafts: 0, nodes: 0, losses }
    }

    fn allows(&self, within: bool, otherwise: Loss) -> bool {
        if !within {
            self.losses.add(otherwise, 1);
        }
        within
    }

    pub fn allows_connection(&self) -> bool {
        self.allows(self.connections < MOST_CONNECTIONS, Loss::ConnectionTableFull)
    }

    pub fn allows_buffers(&self) -> bool {
        self.allows(self.connection_memory <= MOST_CONNECTION_MEMORY, Loss::ConnectionTableFull)
    }

    pub fn allows_draft(&self) -> bool {
        self.allows(self.drafts < MOST_DRAFTS, Loss::TraceTableFull)
    }

    pub fn allows_node(&self, tree_is_full: bool) -> bool {
        self.allows(!tree_is_full && self.nodes < MOST_NODES, Loss::SpanLimit)
    }
}
