//! Reads the calls that Go servers multiplex over one connection. One goroutine writes them all
//! to the socket, so each is read where it is queued, and where it is handed to its handler.

use borehole_common::{events::FunctionEvent, hooks, maps::GridLayout};

use crate::{
    go_values::{argument, field},
    memory::{kernel, user},
    settings::setting,
};

/// Where Go puts the first argument that does not fit the registers, once the frame pointer is set.
const STACK_ARGUMENTS: u64 = 16;

/// The id and the handler of the message that follows a receiver and a context.
#[inline(always)]
fn received(layout: &GridLayout, registers: u64) -> (u64, u8) {
    if setting!(registers.go_argument_count) >= 12 {
        return (argument(registers, 3), argument(registers, 6) as u8);
    }
    let message = kernel::<u64>(registers + setting!(registers.stack_pointer)) + STACK_ARGUMENTS;
    (user(message), user(message + u64::from(layout.message_handler)))
}

/// Whether the call at this probe is a subscription, which has no end worth waiting for.
#[inline(never)]
pub fn is_endless(layout: &GridLayout, registers: u64, hook: u32) -> bool {
    let handler = match hook {
        hooks::CALL_RECEIVED => received(layout, registers).1,
        hooks::CALL_QUEUED => argument(registers, 1) as u8,
        _ => return false,
    };
    handler < 64 && layout.endless_handlers >> handler & 1 != 0
}

/// Fills in the event, and the address and length of its text.
#[inline(never)]
pub fn read(event: &mut FunctionEvent, layout: &GridLayout, registers: u64, text: &mut [u64; 2]) {
    let (hook, first) = (event.cookie as u32, argument(registers, 0));
    if hook == hooks::CALL_ANSWERED {
        // The results are bytes and an error, whose value starts with its text if it has one.
        let has_failed = argument(registers, 3) != 0;
        event.value = argument(registers, 1) << 8 | u64::from(has_failed);
        if has_failed {
            *text = user(argument(registers, 4));
        }
        return;
    }
    let is_received = hook == hooks::CALL_RECEIVED;
    let connection = if is_received { first } else { field(first, layout.call_connection) };
    let own = field(connection, layout.connection_id);
    let other = user(field(connection, layout.connection_remote_id));
    *text = user(connection + u64::from(layout.connection_remote));
    if is_received {
        let (id, handler) = received(layout, registers);
        (event.ids, event.value) = ([other, own, id], handler.into());
    } else {
        event.ids = [own, other, field(first, layout.call_id)];
        event.value = argument(registers, 3) << 8 | argument(registers, 1) & 0xff;
    }
}
