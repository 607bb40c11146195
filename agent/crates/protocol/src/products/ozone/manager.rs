//! The Ozone Manager's requests and replies (OmClientProtocol.proto).

use super::{envelope, granting, names, status};
use crate::{
    CorrelationKey,
    call::{Command, Reply},
    protobuf::Message,
};

const S3_AUTHENTICATION: u64 = 95;
const LOCK_DETAILS: u64 = 131;

/// Its field's number is not always the command's.
pub fn body(envelope: Message) -> Option<Message> {
    envelope.inner().find(|(number, _)| *number > 10 && *number != S3_AUTHENTICATION).map(|it| it.1)
}

/// The id that a key has from its creation to its commit.
fn open_key(id: u64) -> CorrelationKey {
    CorrelationKey::of(("open key", id))
}

pub fn command(request: Message, call_id: u64) -> Command {
    let (body, s3) = (body(request).unwrap_or_default(), request.at(&[S3_AUTHENTICATION]));
    let mut command = Command {
        user: s3.text(3).or_else(|| request.at(&[4]).text(1)),
        sent_for: s3.get(2).map(|signature| CorrelationKey::signature(signature.0)),
        logged_as: Some(CorrelationKey::of((request.at(&[3]).0, call_id))),
        is_run_by_replier: true,
        ..envelope(request, &names::OM_COMMANDS)
    };
    if command.sent_for.is_none() && command.caller.is_none() {
        match request.number(1).unwrap_or(0) {
            31 | 72 => command.begins = Some("client.WriteKey"),
            32 | 73 | 111 => command.begins = Some("client.ReadKey"),
            36 | 37 | 46 => command.sent_for = body.number(2).map(open_key),
            _ => {}
        }
    }
    let first = body.at(&[1]);
    (command.volume, command.bucket) = match request.number(1).unwrap_or(0) {
        31..=34 | 36 | 37 | 45..=48 | 70..=74 | 111 | 129 | 140..=142 => {
            let block = first.at(&[7, 1, 1]);
            (command.key, command.size) = (first.text(3), first.number(4).filter(|size| *size > 0));
            (command.container, command.block) = (block.number(1), block.number(2));
            (first.text(1), first.text(2))
        }
        35 | 126 => {
            command.prefix = body.text(4);
            (body.text(1), body.text(2))
        }
        21 | 23 | 38 | 39 => (first.text(1), first.text(2)),
        22 | 24 | 50 | 82 => (body.text(1), body.text(2)),
        12..=15 | 25 => (body.text(1), None),
        11 => (first.text(3), None),
        _ => (None, None),
    };
    command
}

pub fn reply(envelope: Message) -> Reply {
    let lock_times = envelope.get(LOCK_DETAILS).map(|locks| {
        let [wait, read, write] = [2, 3, 4].map(|field| locks.number(field).unwrap_or(0));
        [wait, read.max(write)]
    });
    let reply = Reply { lock_times, ..status(envelope.number(5), &names::OM_STATUSES) };
    let body = body(envelope).unwrap_or_default();
    let key = match envelope.number(1).unwrap_or(0) {
        37 => return granting(reply, body.all(2).map(|location| location.at(&[1, 1]))),
        31 | 32 => body.at(&[2]),
        72 | 73 | 111 => body.at(&[1]),
        _ => return reply,
    };
    let open = match envelope.number(1) {
        Some(31) => body.number(3),
        Some(72) => body.number(2),
        _ => None,
    };
    let locations = key.all(7).flat_map(|version| version.all(2));
    let reply = Reply {
        grants: open.map(open_key).into_iter().collect(),
        size: key.number(4).filter(|size| *size > 0),
        ..reply
    };
    granting(reply, locations.map(|location| location.at(&[1, 1])))
}
