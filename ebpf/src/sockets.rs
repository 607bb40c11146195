//! Reports the traffic of accepted TCP connections: every call's place in the stream, and the
//! bytes where a message head can be.

use aya_ebpf::{macros::map, maps::LruHashMap};
use borehole_common::{
    events::{Context, SocketEvent, action, kind},
    maps::Call,
    settings::{NO_ARGUMENT, buffer, effect},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::argument,
    descriptors::AF_INET6,
    memory::{copy_user, fresh, kernel, user},
    ring,
    settings::{member, shape_of},
    tasks,
};

/// The most bytes in one record, and how much of a call is copied once the window has passed.
const PIECE: usize = 4096;
/// After the direction of traffic changes, this much is copied whole: the largest head, and more.
const HEAD_WINDOW: u32 = 68 * 1024;
/// The most buffers and pieces that one call is followed through.
const MOST_STEPS: usize = 128;

const EINTR: i64 = 4;
const EAGAIN: i64 = 11;
/// `MSG_OOB`, `MSG_PEEK` and `MSG_ERRQUEUE`: reads that do not advance the stream.
const NOT_CONSUMING: u64 = 0x1 | 0x2 | 0x2000;
const MSGHDR_IOV: u64 = 16;
const IOVEC_SIZE: u64 = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Record {
    event: SocketEvent,
    // The verifier wants room for the largest copy at the largest offset.
    data: [u8; 2 * PIECE],
    // The state of the copy loop lives here, where the verifier does not track it.
    used: u64,
    wanted: u64,
    unreported: u64,
    source: u64,
    source_length: u64,
    next_vector: u64,
    step: u64,
}

/// A run of calls in one direction.
#[repr(C)]
#[derive(Clone, Copy)]
struct Turn {
    sends: u32,
    window_left: u32,
}

// Evicting an entry loses nothing: the connection only gets a new window.
#[map]
static TURNS: LruHashMap<u32, Turn> = LruHashMap::with_max_entries(16_384, 0);

/// Notes what has to be read before the call: afterwards a FIN may have moved the sequence
/// numbers, and a close has freed the socket.
#[inline(always)]
pub fn begin(call: &mut Call, record: &mut Record) {
    let socket = call.socket;
    call.read_at = kernel(member!(socket, tcp_copied_seq));
    call.write_at = kernel(member!(socket, tcp_write_seq));
    let event = &mut record.event;
    event.local_port = kernel(member!(socket, sock_num));
    event.peer_port = kernel(member!(socket, sock_dport));
    event.peer_address = match kernel(member!(socket, sock_family)) {
        AF_INET6 => kernel(member!(socket, sock_v6_daddr)),
        _ => [0, 0, 0xffff_u32.to_be(), kernel(member!(socket, sock_daddr))],
    };
}

#[inline(always)]
pub fn finish(call: &Call, record: &mut Record, end: u64, result: i64) {
    let shape = shape_of(call.number.into());
    let sends = call.sends != 0;
    let peeks = shape.flags != NO_ARGUMENT && argument(call, shape.flags) & NOT_CONSUMING != 0;
    if peeks || result == -EAGAIN || result == -EINTR || (sends && result == 0) {
        return;
    }
    let event = &mut record.event;
    event.header = ring::header(kind::SOCKET, call.pid, end);
    event.task = call.task;
    event.connection = call.connection;
    event.read_at = call.read_at;
    event.write_at = call.write_at;
    event.continued = 0;
    event.action = match result {
        _ if shape.effect == effect::CLOSE => action::CLOSED,
        ..0 => action::FAILED,
        0 => action::END_OF_INPUT,
        _ if sends => action::SENT,
        _ => action::RECEIVED,
    };
    record.used = 0;
    record.unreported = 0;
    if result > 0 {
        let length = if shape.buffer == buffer::MESSAGES { moved(call) } else { result as u32 };
        if !sends {
            claim(call, length);
        }
        record.unreported = length.into();
        record.wanted = length.min(window(call, length).max(PIECE as u32)).into();
        copy(call, record, shape.buffer);
    } else if shape.effect == effect::CLOSE {
        let _ = TURNS.remove(call.connection);
    }
    send(record, fresh(&record.unreported));
}

#[inline(always)]
fn moved(call: &Call) -> u32 {
    match call.sends {
        0 => kernel::<u32>(member!(call.socket, tcp_copied_seq)).wrapping_sub(call.read_at),
        _ => kernel::<u32>(member!(call.socket, tcp_write_seq)).wrapping_sub(call.write_at),
    }
}

/// Makes the task this connection's reader, unless it only reads on the reader's behalf.
#[inline(always)]
fn claim(call: &Call, length: u32) {
    if call.context.connection != call.connection || call.context.branched == 0 {
        let read_to = call.read_at.wrapping_add(length);
        let context = Context { connection: call.connection, read_to, branched: 0 };
        tasks::bind(call.pid, &call.task, context);
    }
}

/// How much of the head window was left before this call.
#[inline(always)]
fn window(call: &Call, length: u32) -> u32 {
    // SAFETY: RCU keeps the entry's memory until the program ends, and it is plain numbers.
    let turn = TURNS.get_ptr(call.connection).map(|turn| unsafe { *turn });
    let left = turn.filter(|turn| turn.sends == call.sends).map_or(HEAD_WINDOW, |t| t.window_left);
    if left != 0 {
        let turn = Turn { sends: call.sends, window_left: left.saturating_sub(length) };
        let _ = TURNS.insert(call.connection, turn, 0);
    }
    left
}

#[inline(always)]
fn copy(call: &Call, record: &mut Record, layout: u8) {
    let pointer = call.arguments[1];
    record.source = pointer;
    record.source_length = 0;
    match layout {
        buffer::FLAT => record.source_length = record.wanted,
        buffer::VECTOR => record.next_vector = pointer,
        buffer::MESSAGE => record.next_vector = user(pointer + MSGHDR_IOV),
        _ => return,
    }
    for _ in 0..MOST_STEPS {
        if !copy_step(record) {
            break;
        }
    }
}

/// Copies from one buffer into one piece, and returns whether there is more to copy.
#[inline(never)]
fn copy_step(record: &mut Record) -> bool {
    if fresh(&record.used) == PIECE as u64 {
        send(record, PIECE as u64);
    }
    if fresh(&record.source_length) == 0 {
        [record.source, record.source_length] = user(record.next_vector);
        record.next_vector += IOVEC_SIZE;
    }
    let used = fresh(&record.used) as usize % PIECE;
    record.step = fresh(&record.source_length).min(record.wanted).min((PIECE - used) as u64);
    let step = fresh(&record.step);
    if step == 0 {
        return true;
    }
    let last = (fresh(&record.step) as usize).wrapping_sub(1) % PIECE;
    if !copy_user(&mut record.data[used..][..=last], record.source) {
        return false;
    }
    record.used = fresh(&record.used) + step;
    record.source += step;
    record.source_length -= step;
    record.wanted -= step;
    fresh(&record.wanted) != 0
}

/// Sends what has been copied, as the start of the stream's next `length` bytes.
#[inline(always)]
fn send(record: &mut Record, length: u64) {
    record.event.length = length as u32;
    let copied = fresh(&record.used) as usize % (2 * PIECE);
    ring::send(&bytemuck::bytes_of(record)[..size_of::<SocketEvent>() + copied]);
    let event = &mut record.event;
    if event.action == action::SENT {
        event.write_at = event.write_at.wrapping_add(length as u32);
    } else {
        event.read_at = event.read_at.wrapping_add(length as u32);
    }
    event.continued = 1;
    record.unreported -= length;
    record.used = 0;
}
