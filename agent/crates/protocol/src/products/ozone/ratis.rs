//! Ratis, the replicated log that carries writes (Raft.proto). A field that is 0 is absent.

use super::{Service, datanode, manager};
use crate::{
    CorrelationKey,
    call::{Command, RaftMessage, Reply},
    protobuf::Message,
};

pub const ENTRIES: u64 = 4;
const WATCH: u64 = 6;
const COMMIT_INFOS: u64 = 15;

/// Every message starts with who sent it, to whom, and in which group.
pub fn has_header(message: Message) -> bool {
    let header = message.at(&[1]);
    header.get(1).is_some() && header.get(2).is_some() && header.at(&[3, 1]).0.len() == 16
}

pub fn service_of(request: Message) -> Option<Service> {
    has_header(request).then_some(())?;
    if request.number(2).is_some() {
        // A request for a vote has a term too, but says nothing of commits.
        let appends = request.get(ENTRIES).or(request.get(COMMIT_INFOS)).is_some();
        return Some(if appends { Service::RatisAppend } else { Service::RatisVote });
    }
    let has_content = request.at(&[2, 1]).0.starts_with(&[0]);
    (has_content || request.get(WATCH).is_some()).then_some(Service::RatisClient)
}

/// Heartbeats are numbered apart from entries.
pub fn call_id(service: Service, message: Message, is_heartbeat: bool) -> Option<u64> {
    let id = message.at(&[1]).number(4).unwrap_or(0);
    match service {
        Service::RatisClient => Some(id),
        Service::RatisAppend => Some(id << 1 | u64::from(is_heartbeat)),
        _ => None,
    }
}

fn place_in_log(message: Message, index: u64) -> CorrelationKey {
    CorrelationKey::of((message.at(&[1, 3, 1]).0, index))
}

pub fn client_command(request: Message) -> Command {
    if let Some(watch) = request.get(WATCH) {
        let log_index = watch.number(1);
        return Command {
            name: "ratis.Watch".into(),
            log_index,
            // A client opens its stream with a watch for nothing.
            is_routine: log_index.is_none(),
            sent_for: log_index.map(|index| place_in_log(request, index)),
            ..Command::default()
        };
    }
    let header = request.at(&[2, 1]).0.split_first_chunk().map(|(length, rest)| {
        Message(&rest[..rest.len().min(u32::from_be_bytes(*length) as usize)])
    });
    match header.filter(|header| Service::of_shape(*header) == Some(Service::Datanode)) {
        Some(header) => datanode::command(header, request.at(&[1]).number(4).unwrap_or(0)),
        None => Command { name: "ratis.Request".into(), ..Command::default() },
    }
}

pub fn client_reply(reply: Message) -> Reply {
    if reply.at(&[1]).number(15).is_none() {
        return Reply::fault(match reply.inner().find(|(number, _)| (3..=12).contains(number)) {
            Some((3, _)) => "NotLeaderException".into(),
            Some((4, _)) => "NotReplicatedException".into(),
            Some((5, thrown)) => thrown.text(1).unwrap_or_else(|| "StateMachineException".into()),
            Some((6, _)) => "LeaderNotReadyException".into(),
            Some((7, _)) => "AlreadyClosedException".into(),
            _ => "RaftException".into(),
        });
    }
    let Some(inner) = reply.at(&[2]).get(1) else { return Reply::success("SUCCESS") };
    let log_index = reply.number(14);
    let grants = log_index.map(|index| place_in_log(reply, index)).into_iter().collect();
    Reply { log_index, grants, ..datanode::reply(inner) }
}

/// The request that opens a data stream stands for all of it.
pub fn stream_command(request: Message) -> Option<Command> {
    let command = client_command(request);
    command.block?;
    // A datanode passes the stream on to the next one.
    let (name, logged_as) = ("datanode.StreamWrite".into(), command.sent_for);
    Some(Command {
        name,
        logged_as,
        offset: None,
        size: None,
        writes: true,
        is_stream: true,
        ..command
    })
}

fn group_of(message: Message) -> CorrelationKey {
    CorrelationKey::of(message.at(&[1, 3, 1]).0)
}

pub fn heartbeat(request: Message) -> Command {
    let raft = Some(RaftMessage::Append(group_of(request)));
    Command { name: "ratis.Heartbeat".into(), is_routine: true, raft, ..Command::default() }
}

pub fn vote(request: Message) -> Command {
    let raft = Some(RaftMessage::Vote(group_of(request)));
    Command { name: "ratis.RequestVote".into(), raft, ..Command::default() }
}

/// The command in a log entry. Entries that are Ratis's own bookkeeping have none.
pub fn logged(entry: Message) -> Option<Command> {
    let (inner, log_index) = (entry.get(3)?, entry.number(2));
    let (data, call_id) = (inner.at(&[1]), inner.number(15).unwrap_or(0));
    let command = match Service::of_shape(data) {
        Some(Service::Datanode) => datanode::command(data, call_id),
        Some(Service::Manager) => manager::command(data, call_id),
        _ => Command { name: APPEND.into(), ..Command::default() },
    };
    Some(Command {
        log_index,
        sent_for: command.logged_as,
        continues: None,
        is_run_by_replier: false,
        ..command
    })
}

pub const APPEND: &str = "ratis.AppendEntries";

pub fn appended(request: Message) -> Vec<Command> {
    let mut commands: Vec<_> = request.all(ENTRIES).filter_map(logged).collect();
    if commands.is_empty() {
        commands.push(Command { name: APPEND.into(), ..heartbeat(request) });
    }
    for command in &mut commands {
        (command.sent_as, command.raft) =
            (Some(APPEND), Some(RaftMessage::Append(group_of(request))));
    }
    commands
}

pub fn append_reply(reply: Message) -> Reply {
    match reply.number(4) {
        None => Reply::success("SUCCESS"),
        Some(1) => Reply::fault("NOT_LEADER"),
        Some(_) => Reply::fault("INCONSISTENCY"),
    }
}
