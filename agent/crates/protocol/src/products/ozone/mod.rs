//! What Apache Ozone's messages mean. Fields are read by number, from an allow-list: tokens,
//! secrets and data are never looked at.

mod datanode;
pub mod journal;
mod manager;
mod names;
mod ratis;
mod replication;
mod scm;
mod trace_id;

use borehole_model::hop::HopKey;
pub use ratis::stream_command;

use crate::{
    CorrelationKey,
    call::{Command, Reply},
    protobuf::Message,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Manager,
    ScmBlocks,
    ScmContainers,
    ScmDatanodes,
    Recon,
    Datanode,
    RatisClient,
    RatisAppend,
    RatisVote,
    Replication,
}

impl Service {
    pub fn of_hadoop(protocol: &str) -> Option<Self> {
        Some(match protocol.strip_prefix("org.apache.hadoop.")? {
            "ozone.om.protocol.OzoneManagerProtocol" => Self::Manager,
            "hdds.scm.protocol.ScmBlockLocationProtocol" => Self::ScmBlocks,
            "hdds.scm.protocol.StorageContainerLocationProtocol" => Self::ScmContainers,
            "ozone.protocol.StorageContainerDatanodeProtocol" => Self::ScmDatanodes,
            "ozone.protocol.ReconDatanodeProtocol" => Self::Recon,
            _ => return None,
        })
    }

    pub fn of_grpc(method: &str) -> Option<Self> {
        Some(match method {
            "hadoop.ozone.OzoneManagerService/submitRequest" => Self::Manager,
            "hadoop.hdds.datanode.XceiverClientProtocolService/send" => Self::Datanode,
            "ratis.grpc.RaftClientProtocolService/ordered"
            | "ratis.grpc.RaftClientProtocolService/unordered" => Self::RatisClient,
            "ratis.grpc.RaftServerProtocolService/appendEntries" => Self::RatisAppend,
            "ratis.grpc.RaftServerProtocolService/requestVote" => Self::RatisVote,
            "hadoop.hdds.datanode.IntraDatanodeProtocolService/upload"
            | "hadoop.hdds.datanode.IntraDatanodeProtocolService/download" => Self::Replication,
            _ => return None,
        })
    }

    /// The service that a request over gRPC must be for.
    pub fn of_shape(request: Message) -> Option<Self> {
        match request.number(1) {
            None => ratis::service_of(request),
            Some(_) if request.number(3).is_some() && request.get(4).is_some() => {
                Some(Self::Datanode)
            }
            Some(_) => (request.get(3).is_some() && manager::body(request).is_some())
                .then_some(Self::Manager),
        }
    }

    /// Whether a request or a reply of any service can start like this.
    pub fn may_start(start: Message) -> bool {
        match start.0 {
            [0x08, 1..0x80, 0x12 | 0x18 | 0x1a, ..]
            | [0x08, 0x80..=0xff, 1, 0x12 | 0x18 | 0x1a, ..] => true,
            [0x0a, ..] => ratis::has_header(start),
            _ => false,
        }
    }

    /// `call_id` is Hadoop's.
    pub fn command(self, request: Message, call_id: u64) -> Command {
        match self {
            Self::Manager => manager::command(request, call_id),
            Self::Datanode => datanode::command(request, call_id),
            Self::RatisClient => ratis::client_command(request),
            Self::RatisAppend => ratis::heartbeat(request),
            Self::RatisVote => ratis::vote(request),
            Self::Replication => replication::command(request),
            _ => scm::command(self, request),
        }
    }

    /// Those of a gRPC message.
    pub fn commands(self, request: Message) -> Vec<Command> {
        match request.get(ratis::ENTRIES).filter(|_| self == Self::RatisAppend) {
            Some(_) => ratis::appended(request),
            None => vec![self.command(request, 0)],
        }
    }

    pub fn reply(self, reply: Message) -> Reply {
        match self {
            Self::Manager => manager::reply(reply),
            Self::Datanode => datanode::reply(reply),
            Self::RatisClient => ratis::client_reply(reply),
            Self::RatisAppend => ratis::append_reply(reply),
            Self::RatisVote => Reply::success("OK"),
            _ => scm::reply(self, reply),
        }
    }

    /// Whether its first request begins a call that lasts as long as the stream.
    pub fn has_one_call_per_stream(self) -> bool {
        self == Self::Replication
    }

    /// Nothing for a service that answers in order.
    pub fn request_id(self, request: Message) -> Option<u64> {
        ratis::call_id(self, request, request.get(ratis::ENTRIES).is_none())
    }

    /// Names the command at `index` of a request, for a service that has ids of its own.
    pub fn request_key(self, request: Message, index: u64) -> Option<HopKey> {
        let (call, header) = (self.request_id(request)?, request.at(&[1]));
        // Who sends it, to whom, and in which group. Calls are numbered anew in each term.
        let parties = [&[1][..], &[2], &[3, 1]].map(|path| header.at(path).0).concat();
        Some(HopKey::of(&parties, &[call, index, request.number(2).unwrap_or(0)]))
    }

    pub fn reply_id(self, reply: Message) -> Option<u64> {
        ratis::call_id(self, reply, reply.number(7) == Some(1))
    }
}

/// Every envelope starts with its command's number and a trace context.
fn envelope(request: Message, names: &'static names::Names) -> Command {
    Command {
        name: names.of(request.number(1).unwrap_or(0)),
        caller: request.text(2).and_then(|context| trace_id::caller(&context)),
        ..Command::default()
    }
}

/// In every table of statuses, 1 is success.
fn status(code: Option<u64>, names: &'static names::Names) -> Reply {
    let is_refusal = code.is_some_and(|code| code != 1);
    let status = code.map(|code| names.of(code));
    let is_fault = is_refusal && status.as_deref().is_some_and(names::is_fault);
    Reply { status, is_refusal, is_fault, ..Reply::default() }
}

/// The right to read or write a block.
fn grant(block: u64) -> CorrelationKey {
    CorrelationKey::of(("block", block))
}

/// A container that a reply has made or listed.
fn known_container(container: u64) -> CorrelationKey {
    CorrelationKey::of(("container", container))
}

/// `ids` each hold a container's id and a block's.
fn granting<'a>(mut reply: Reply, ids: impl Iterator<Item = Message<'a>>) -> Reply {
    for id in ids {
        reply.container = reply.container.or(id.number(1));
        reply.block = reply.block.or(id.number(2));
        reply.grants.extend(id.number(2).map(grant));
    }
    reply
}
