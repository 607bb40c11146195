//! Where to probe MinIO's grid, the library that multiplexes the calls between its nodes.

use borehole_common::{hooks, maps::GridLayout};

use super::types::Types;

/// The handlers NSScanner, Trace, Listen and ConsoleLog stream for as long as the caller likes.
const ENDLESS_HANDLERS: u64 = 1 << 10 | 1 << 22 | 1 << 23 | 1 << 63;

/// A program that has this function is expected to have a grid.
pub const SERVER: &str = "github.com/minio/minio/cmd.serverMain";
pub const TYPES: [&str; 3] = ["*grid.muxClient", "*grid.Connection", "*grid.message"];

macro_rules! function {
    ($name:literal) => {
        concat!("github.com/minio/minio/internal/grid.", $name)
    };
}

/// Functions that are probed where they return.
pub const ENDS: [(&str, u32); 5] = [
    (function!("(*Connection).handleRequest.func1"), hooks::CALL_SERVED),
    (function!("(*muxServer).handleRequests"), hooks::CALL_SERVED),
    (function!("(*muxClient).roundtrip"), hooks::CALL_ANSWERED),
    (function!("(*muxClient).handleOneWayStream"), hooks::STREAM_ANSWERED),
    (function!("(*muxClient).handleTwowayResponses"), hooks::STREAM_ANSWERED),
];

pub const ENTRIES: [(&str, u32); 6] = [
    (function!("(*muxClient).handleOneWayStream"), hooks::CALL_AWAITED),
    (function!("(*muxClient).handleTwowayResponses"), hooks::CALL_AWAITED),
    (function!("(*muxClient).roundtrip"), hooks::CALL_QUEUED),
    (function!("(*muxClient).RequestStream"), hooks::CALL_QUEUED),
    (function!("(*Connection).handleRequest"), hooks::CALL_RECEIVED),
    (function!("(*Connection).handleConnectMux"), hooks::CALL_RECEIVED),
];

pub fn layout(types: &Types) -> Option<GridLayout> {
    let [call, connection, message] = TYPES;
    let at = |name, field| types.of(name, [field]).map(|[offset]| offset);
    // A message is passed by value, so another shape would put it in other registers.
    let shape = ["MuxID", "Seq", "DeadlineMS", "Handler", "Op", "Flags", "Payload"];
    (shape.map(|field| at(message, field)) == [0, 8, 12, 16, 17, 18, 24].map(Some)).then_some(())?;
    Some(GridLayout {
        endless_handlers: ENDLESS_HANDLERS,
        call_id: at(call, "MuxID")?,
        call_connection: at(call, "parent")?,
        connection_id: at(connection, "id")?,
        connection_remote_id: at(connection, "remoteID")?,
        connection_remote: at(connection, "Remote")?,
        message_handler: at(message, "Handler")?,
    })
}
