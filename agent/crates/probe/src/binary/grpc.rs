//! Where to probe grpc-go.

use borehole_common::{hooks, maps::GrpcLayout};

use super::{
    go_probes::{SiteFinder, require},
    sites::Part,
    types::Types,
};

pub const SERVE: &str = "google.golang.org/grpc.(*Server).handleStream";
const OPEN: &str = "google.golang.org/grpc/internal/transport.(*http2Client).NewStream";
const CLOSE: &str = "google.golang.org/grpc/internal/transport.(*http2Client).closeStream";
pub const FUNCTIONS: [&str; 3] = [SERVE, OPEN, CLOSE];
pub const TYPES: [&str; 4] = [
    "*transport.ClientStream",
    "*transport.ServerStream",
    "*transport.http2Server",
    "*status.Status",
];

/// Nothing before grpc-go 1.69, whose clients and servers share one type of stream.
pub fn layout(types: &Types) -> Option<GrpcLayout> {
    let [client, served, server, status] = TYPES;
    let in_both = |field| {
        let offsets = types.of(client, ["Stream", field]).filter(|[common, _]| *common == 0)?;
        (types.of(served, ["Stream", field])? == offsets).then_some(offsets[1])
    };
    let [stream_client, client_connection] = types.of(client, ["ct", "conn"])?;
    let [status_message, message_code] = types.of(status, ["s", "Code"])?;
    Some(GrpcLayout {
        embeds_pointer: types.has_pointer(client, "Stream").into(),
        stream_id: in_both("id")?,
        stream_method: in_both("method")?,
        stream_client,
        client_connection,
        server_connection: types.of(server, ["conn"])?[0],
        status_message,
        message_code,
    })
}

pub fn parts(finder: &SiteFinder, layout: &GrpcLayout) -> [Part; 5] {
    [
        require(layout.is_known(), "transport.ClientStream"),
        finder.returns(SERVE, hooks::CALL_SERVED, 0),
        finder.entry(CLOSE, hooks::GRPC_CLOSED, 0),
        finder.returns(OPEN, hooks::GRPC_OPENED, 0),
        finder.entry(SERVE, hooks::GRPC_RECEIVED, 0),
    ]
}
