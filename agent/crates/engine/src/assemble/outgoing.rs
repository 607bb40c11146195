//! The requests and calls that a Go server sends. One that it sends to itself adopts the trace of
//! serving it, on the evidence of the connection's two ports.

use std::{collections::VecDeque, net::SocketAddr};

use borehole_model::{
    event::{Draw, FunctionCall, Task},
    hop::Hop,
    loss::Loss,
    profile::Mark,
    span::{Attr, Attributes},
    time::KernelTime,
    trace_type::TraceType::{Bootstrap, Internal, Network, Object, Storage},
};
use borehole_protocol::products::REST_SYSTEM;
use foldhash::HashMap;

use super::{
    budget::Budget,
    draft::DraftId,
    errno::Failure,
    lineage::Place,
    process::Process,
    tree::{Leaf, NodeId},
};
use borehole_model::span::Evidence;
use borehole_model::span::Incomplete;

const MOST_OPEN: usize = 16_384;
const MOST_DISPLACED: usize = 256;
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
#[derive(Clone, Default)]
pub struct Sent {
    pub method: Option<&'static str>,
    /// With its port, if the URL had one.
    pub host: String,
    pub status: Option<u16>,
    /// The rest are for a call to another node of its cluster.
    pub system: Option<&'static str>,
    pub operation: Option<&'static str>,
    pub hop: Option<Hop>,
    /// Of the request, and of the response.
    pub sizes: [u64; 2],
}

pub fn split_host(host: &str) -> (String, Option<u64>) {
    let with_port =
        host.rsplit_once(':').and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
    let (host, port) = with_port.unwrap_or((host, None));
    (host.trim_matches(['[', ']']).to_owned(), port)
}

impl Sent {
    pub fn describe(self, attributes: &mut Attributes) {
        let (host, port) = split_host(&self.host);
        attributes.set_some(Attr::Method, self.method);
        attributes.set(Attr::ServerAddress, host);
        attributes.set_some(Attr::ServerPort, port);
        attributes.set_some(Attr::Status, self.status.map(u64::from));
        attributes.set_some(Attr::RpcSystem, self.system);
        attributes.set_some(Attr::RpcMethod, self.operation);
        for (name, size) in
            [Attr::RpcRequestSize, Attr::RpcResponseSize].into_iter().zip(self.sizes)
        {
            attributes.set_some(name, Some(size).filter(|size| *size > 0));
        }
    }
}

pub struct Open {
    task: Task,
    pub leaf: Leaf,
    place: Place,
    pub draft: Option<DraftId>,
    request: Option<DraftId>,
    connection: u32,
    /// Its own port and the server's, when it goes over loopback.
    ports: Option<[u16; 2]>,
}

#[derive(Default)]
pub struct Outgoing {
    /// By the slot of the task that waits for the answer.
    waiting: HashMap<u64, Open>,
    /// Calls whose sender has gone on to another: streams, until a task takes them over.
    displaced: VecDeque<Open>,
}

impl Outgoing {
    pub fn all(&self) -> impl Iterator<Item = &Open> {
        self.waiting.values()
    }

    pub fn of(&mut self, task: Task) -> Option<&mut Open> {
        self.waiting.get_mut(&task.slot).filter(|open| open.task == task)
    }

    pub fn finish(&mut self, task: Task) -> Option<Open> {
        self.of(task)?;
        self.waiting.remove(&task.slot)
    }

    fn insert(&mut self, open: Open) {
        self.displaced.extend(self.waiting.insert(open.task.slot, open));
        self.displaced.drain(..self.displaced.len().saturating_sub(MOST_DISPLACED));
    }

    pub fn hand_over(&mut self, hop: Hop, task: Task) -> Option<()> {
        let is_it = |open: &Open| open.leaf.hop() == Some(hop);
        let open = self.waiting.extract_if(|_, open| is_it(open)).next().map(|(_, open)| open);
        let open =
            open.or_else(|| self.displaced.remove(self.displaced.iter().position(is_it)?))?;
        self.insert(Open { task, ..open });
        Some(())
    }
}

impl Process {
    /// Notes that the task now waits for an answer. `leaf` is given the place where it does.
    pub fn send(
        &mut self,
        call: &FunctionCall,
        time: KernelTime,
        budget: &mut Budget,
        leaf: impl FnOnce(&Place) -> Leaf,
    ) {
        let (task, waiting) = (call.task, &self.outgoing.waiting);
        if waiting.len() >= MOST_OPEN && !waiting.contains_key(&task.slot) {
            return budget.losses.add(Loss::TaskTableFull, 1);
        }
        let sighting = self.sighting(task, call.context, call.stack, time);
        let (request, place) = (sighting.purpose, self.lineage.locate(&self.server, &sighting));
        let draft = self.draft_for(request, &place, task, Draw(call.context.draw), time, budget);
        let leaf = leaf(&place);
        self.outgoing.insert(Open {
            task,
            leaf,
            place,
            draft,
            request,
            connection: 0,
            ports: None,
        });
    }

    pub fn add_answered(
        &mut self,
        Open { mut leaf, place, request, task, .. }: Open,
        draw: Draw,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<(DraftId, NodeId)> {
        leaf.end = time;
        let request = request.filter(|request| self.drafts.contains_key(request));
        let id = self.draft_for(request, &place, task, draw, leaf.start, budget)?;
        let parent = self.drafts.get_mut(&id)?.node_of(&place, None, budget)?;
        Some((id, self.add(id, parent, leaf, budget)?))
    }

    /// Gives a span to each call between nodes that will not be seen to end.
    pub fn end_outgoing(&mut self, reason: Incomplete, now: KernelTime, budget: &mut Budget) {
        for mut open in std::mem::take(&mut self.outgoing.waiting).into_values() {
            let draft = open.draft.and_then(|id| self.drafts.get(&id));
            if let Some(draw) = draft.map(|draft| draft.draw).filter(|_| open.leaf.hop().is_some())
            {
                open.leaf.incomplete = Some(reason);
                self.add_answered(open, draw, now, budget);
            }
        }
    }

    pub fn request_sent(
        &mut self,
        call: &FunctionCall,
        method: &[u8],
        host: &[u8],
        time: KernelTime,
        budget: &mut Budget,
    ) {
        // To Go, no method is GET.
        let known =
            METHODS.into_iter().find(|(known, _)| known.as_bytes() == method || method.is_empty());
        let (method, mut name) = known.unwrap_or(("_OTHER", "http.Request"));
        let mut own_type = None;
        for mark in call
            .stack
            .outermost_first()
            .flat_map(|address| self.server.symbols.marks_before(address))
        {
            if let Mark::Client { name: own, trace_type } = mark {
                (name, own_type) = (own, trace_type.or(own_type));
            }
        }
        let sent = Sent {
            method: Some(method),
            host: String::from_utf8_lossy(host).into(),
            system: (own_type == Some(Internal) && self.server.has_internode_calls)
                .then_some(REST_SYSTEM),
            ..Sent::default()
        };
        self.send(call, time, budget, |place| {
            let mut around = place.outwards().map(|scope| scope.trace_type);
            let of_work = around.find(|work| !matches!(work, Object | Storage | Bootstrap));
            let trace_type = own_type.or(of_work).unwrap_or(Network);
            Leaf {
                sent: Some(sent.into()),
                ..Leaf::new(name, trace_type, Evidence::Goroutine, time, time)
            }
        });
    }

    pub fn request_connected(
        &mut self,
        task: Task,
        connection: u32,
        local_port: u16,
        peer: SocketAddr,
    ) -> Option<()> {
        self.dialled.forget(connection);
        let open = self.outgoing.of(task)?;
        open.ports = peer.ip().is_loopback().then_some([local_port, peer.port()]);
        open.leaf.sent.as_ref()?.system?;
        open.connection = connection;
        self.dialled.begin(connection, task);
        Some(())
    }

    pub fn request_answered(
        &mut self,
        call: &FunctionCall,
        status: Option<u16>,
        time: KernelTime,
        budget: &mut Budget,
    ) -> Option<()> {
        let mut open = self.outgoing.finish(call.task)?;
        open.leaf.sent.as_mut()?.status = status;
        open.leaf.failure = match status {
            None => Some(Failure { name: "no_response", is_fault: true }),
            Some(500..) => Some(Failure { name: "5xx", is_fault: true }),
            Some(_) => None,
        };
        let (start, connection, ports) = (open.leaf.start, open.connection, open.ports);
        let span = self.add_answered(open, Draw(call.context.draw), time, budget);
        self.dialled.answered(connection, call.task, span);
        self.adopt_own_request(ports?, start, span?)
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
        self.adopt(adopter, child, Evidence::Connection)
    }
}
