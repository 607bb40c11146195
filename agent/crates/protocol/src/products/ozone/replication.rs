//! The copy of a whole container from one datanode to another, which is one stream.

use borehole_model::span::name;

use crate::{CorrelationKey, call::Command, protobuf::Message};

/// Takes the stream's first request, whether that offers the container or asks for it.
pub fn command(request: Message) -> Command {
    let container = request.number(1);
    Command {
        name: name::REPLICATION.into(),
        container,
        copies: container.map(CorrelationKey::container_files),
        is_stream: true,
        ..Command::default()
    }
}
