//! A datanode's container commands (DatanodeClientProtocol.proto).

use borehole_model::span::name;

use super::{envelope, grant, known_container, names, status};
use crate::{
    CorrelationKey,
    call::{Command, Reply},
    protobuf::Message,
};

const PUT_BLOCK: u64 = 6;
const LIST_BLOCK: u64 = 9;
const WRITE_CHUNK: u64 = 12;
const PUT_SMALL_FILE: u64 = 15;
const READ_BLOCK: u64 = 24;

/// A block's row in the datanode's database.
pub fn row(block: u64) -> CorrelationKey {
    CorrelationKey::of(("row", block))
}

/// `call_id` is that of Ratis's client.
pub fn command(request: Message, call_id: u64) -> Command {
    let number = request.number(1).unwrap_or(0);
    let (id, chunk): (&[u64], &[u64]) = match number {
        PUT_BLOCK => (&[12, 1, 1], &[0]),
        7 => (&[13, 1], &[0]),
        10 => (&[16, 1], &[16, 2]),
        WRITE_CHUNK | 19 => (&[17, 1], &[17, 2]),
        PUT_SMALL_FILE => (&[20, 1, 1, 1], &[20, 2]),
        16 => (&[21, 1, 1], &[0]),
        18 => (&[22, 1], &[0]),
        21 => (&[25, 1], &[0]),
        READ_BLOCK => (&[28, 1], &[28]),
        _ => (&[0], &[0]),
    };
    let (container, block, chunk) =
        (request.number(3), request.at(id).number(2), request.at(chunk));
    let (offset, size) = (chunk.number(2), chunk.number(3));
    // Only the call's id tells one PutBlock from the next. In a log entry that follows the
    // command, so it is not used for one whose last field was too far in to be kept.
    let call_id = request.at(&[12]).number(2).map(|_| call_id);
    let stores = matches!(number, PUT_BLOCK | PUT_SMALL_FILE) || request.at(&[17]).get(4).is_some();
    Command {
        container,
        block,
        offset,
        size,
        writes: matches!(number, WRITE_CHUNK | PUT_SMALL_FILE),
        is_stream: number == READ_BLOCK,
        logged_as: Some(CorrelationKey::of((number, container, block, offset, size, call_id))),
        stored_as: block.filter(|_| stores).map(row),
        sent_for: block.map(grant),
        continues: container.map(known_container),
        // Only a datanode that rebuilds an erasure-coded container lists its blocks.
        begins: (number == LIST_BLOCK).then_some(name::RECONSTRUCTION),
        ..envelope(request, &names::DATANODE_COMMANDS)
    }
}

pub fn reply(reply: Message) -> Reply {
    let size = reply.at(&[11, 1]).number(2).or(reply.at(&[12, 1]).number(5));
    let grants = reply.at(&[14, 1, 1]).number(1).map(known_container).into_iter().collect();
    Reply { size, grants, ..status(reply.number(3), &names::DATANODE_RESULTS) }
}
