//! The HTTP requests that a process sends. One that it sends to itself adopts the trace of
//! serving it, on the evidence of the connection's two ports.

use std::{collections::HashMap, net::SocketAddr};

use super::{
    budget::Budget,
    draft::DraftId,
    errno::Failure,
    lineage::Place,
    process::Process,
    tree::{Leaf, NodeId},
};
use crate::{
    capture::{
        KernelTime,
        event::{Draw, FunctionCall, Task},
    },
    loss::Loss,
    profile::Mark,
    trace_type::TraceType::{Bootstrap, Network, Object, Storage},
};

const MOST_OPEN: usize = 16_384;
const METHODS: [(&str, &str); 7] = [
    ("GET", "http.GET"),
    ("PUT", "http.PUT"),
    ("POST", "http.POST"),
    ("HEAD", "http.HEAD"),
    ("DELETE", "http.DELETE"),
    ("PATCH", "http.PATCH"),
    ("OPTIONS", "http.OPTIONS"),
];

/// What a client span says of its request.
pub struct Sent {
    pub method: &'static str,
    /// With its port, if the URL had one.
    pub host: String,
    pub status: Option<u16>,
}

pub struct Open {
    goid: u64,
    leaf: Leaf,
    place: Place,
    pub draft: Option<DraftId>,
    request: Option<DraftId>,
    /// Its own port and the server's, when it goes over loopback.
    ports: Option<[u16; 2]>,
}

/// By the slot of the task that waits for the answer.
pub type Outgoing = HashMap<u64, Open>;

impl Process {
    pub fn request_sent(
        &mut self,
        call: &FunctionCall,
        method: &[u8],
        host: &[u8],
        time: KernelTime,
        budget: &mut Budget,
    ) {
        if self.outgoing.len() >= MOST_OPEN && !self.outgoing.contains_key(&call.task.slot) {
            return budget.losses.add(Loss::TaskTableFull, 1);
        }
        let sighting = self.sighting(call.task, call.context, call.stack, time);
        let place = self.lineage.locate(&self.server, &sighting);
        // To Go, no method is GET.
        let known =
            METHODS.into_iter().find(|(known, _)| known.as_bytes() == method || method.is_empty());
        let (method, mut name) = known.unwrap_or(("_OTHER", "http.Request"));
        let mut trace_type = place
            .outwards()
            .map(|scope| scope.trace_type)
            .find(|work| !matches!(work, Object | Storage | Bootstrap));
        for mark in
            call.stack.outermost_first().flat_map(|address| self.server.marks_before(address))
        {
            if let Mark::Client { name: own, trace_type: own_type } = mark {
                (name, trace_type) = (own, own_type.or(trace_type));
            }
        }
        let sent = Sent { method, host: String::from_utf8_lossy(host).into(), status: None };
        let leaf = Leaf {
            sent: Some(sent.into()),
            ..Leaf::new(name, trace_type.unwrap_or(Network), "goroutine", time, time)
        };
        let draft = self.draft_for(
            sighting.purpose,
            &place,
            call.task,
            Draw(call.context.draw),
            time,
            budget,
        );
        let open = Open {
            goid: call.task.goid,
            leaf,
            place,
            draft,
            request: sighting.purpose,
            ports: None,
        };
        self.outgoing.insert(call.task.slot, open);
    }

    pub fn request_connected(&mut self, task: Task, local_port: u16, peer: SocketAddr) {
        if let Some(open) = self.outgoing.get_mut(&task.slot).filter(|open| open.goid == task.goid)
        {
            open.ports = peer.ip().is_loopback().then_some([local_port, peer.port()]);
        }
    }

    pub fn request_answered(
        &mut self,
        call: &FunctionCall,
        status: Option<u16>,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        let Open { mut leaf, place, request, ports, .. } =
            self.outgoing.remove(&call.task.slot).filter(|open| open.goid == call.task.goid)?;
        let start = leaf.start;
        (leaf.end, leaf.sent.as_mut()?.status) = (time, status);
        leaf.failure = match status {
            None => Some(Failure { name: "no_response", is_fault: true }),
            Some(500..) => Some(Failure { name: "5xx", is_fault: true }),
            Some(_) => None,
        };
        let request = request.filter(|request| self.drafts.contains_key(request));
        let id =
            self.draft_for(request, &place, call.task, Draw(call.context.draw), start, budget)?;
        let parent = self.drafts.get_mut(&id)?.node_of(&place, None, budget)?;
        let node = self.add(id, parent, leaf, budget)?;
        self.adopt_own_request(ports?, start, (id, node))
    }

    fn adopt_own_request(
        &mut self,
        ports: [u16; 2],
        sent: KernelTime,
        adopter: (DraftId, NodeId),
    ) -> Option<()> {
        let served = self.connections.values().find(|served| {
            let ends = served.endpoints;
            !served.closed
                && ends.client.ip().is_loopback()
                && [ends.client.port(), ends.server_port] == ports
        });
        let child = served?.last_draft()?;
        self.drafts.get(&child).filter(|child| child.opened >= sent)?;
        self.adopt(adopter, child, "connection")
    }
}
