//! Reads a stream of grpc-go where a client opens or closes it, and where a server hands it to its
//! handler. Both ends know it by its connection and its id.

use borehole_common::{events::FunctionEvent, hooks, maps::GoLayout};

use crate::{
    descriptors::{Descriptor, classify, endpoints},
    go_values::{argument, descriptor_under, field},
    memory::user,
};

/// Fills in the event, and the address and length of the stream's method.
#[inline(never)]
pub fn read(event: &mut FunctionEvent, layout: &GoLayout, registers: u64, method: &mut [u64; 2]) {
    let grpc = &layout.grpc;
    let (stream, connection) = match event.cookie as u32 {
        // closeStream(transport, stream, error, resets, code, status, ...)
        hooks::GRPC_CLOSED => {
            let status = field(argument(registers, 6), grpc.status_message);
            event.ids[0] = argument(registers, 1);
            event.value = user::<u32>(status + u64::from(grpc.message_code)).into();
            return;
        }
        // The result of NewStream, which is nil after an error.
        hooks::GRPC_OPENED => {
            let stream = argument(registers, 0);
            (stream, field(stream, grpc.stream_client) + u64::from(grpc.client_connection))
        }
        // handleStream(server, transport, stream), whose transport takes two words.
        _ => (argument(registers, 3), argument(registers, 2) + u64::from(grpc.server_connection)),
    };
    let common = if grpc.embeds_pointer != 0 { user(stream) } else { stream };
    event.ids[0] = stream;
    event.ids[1] = user::<u32>(common + u64::from(grpc.stream_id)).into();
    *method = user(common + u64::from(grpc.stream_method));
    event.value = descriptor_under(layout, connection) as u64;
}

/// Follows [`read`], which has left the connection's descriptor in the event's value.
#[inline(never)]
pub fn add_endpoints(event: &mut FunctionEvent) {
    if matches!(event.cookie as u32, hooks::GRPC_OPENED | hooks::GRPC_RECEIVED)
        && let Descriptor::Connection { socket, .. } = classify(event.value)
    {
        endpoints(socket, &mut event.endpoints);
    }
}
