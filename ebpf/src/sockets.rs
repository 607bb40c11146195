//! Reports the traffic of TCP connections: every call's place in the stream, and the
//! bytes where a message head can be.

use borehole_common::{
    events::{Context, SocketEvent, action, kind},
    maps::{Call, loss, wants},
    settings::{CallShape, NO_ARGUMENT, Operand, buffer, effect},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    arrival,
    calls::{Workspace, argument},
    conn_state::{self, Traffic},
    descriptors::endpoints,
    memory::{copy_user, fresh, kernel, now, user},
    processes::current_thread,
    ring,
    settings::{member, shape_of},
    steps::steps,
    tasks, tier,
};

/// The most bytes in one record, and how much of a call is copied once the window has passed.
const PIECE: usize = 4096;
/// How much is copied of a larger call of a Go server, once the window has passed. Go moves heads
/// and chunk sizes through a buffer of one piece, so only a frame's header can be there.
const START_OF_BULK: u32 = 64;
/// The most buffers and pieces that one program follows a call through.
const MAX_STEPS: usize = 96;
/// How many pieces of a write to a file are copied.
const CONTENT_PIECES: usize = 8;

const UNREPORTED: u8 = 0;
const EINTR: i64 = 4;
const ECANCELED: i64 = 125;
/// `MSG_OOB`, `MSG_PEEK` and `MSG_ERRQUEUE`: reads that do not advance the stream.
const NOT_CONSUMING: u64 = 0x1 | 0x2 | 0x2000;
pub const MSGHDR_IOV: u64 = 16;
const IOVEC_SIZE: u64 = 16;
const PLAIN_TEXT: CallShape = CallShape {
    operands: [Operand { descriptor: NO_ARGUMENT, path: NO_ARGUMENT }; 2],
    effect: effect::READ,
    buffer: buffer::FLAT,
    flags: NO_ARGUMENT,
    opens: 0,
    is_positional: 0,
};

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

impl Record {
    #[inline(always)]
    pub fn has_more_to_copy(&self) -> bool {
        fresh(&self.wanted) != 0
    }
}

/// These are read before the call: afterwards a FIN may have moved them.
#[inline(always)]
pub fn note_positions(call: &mut Call) {
    call.read_at = kernel(member!(call.socket, tcp_copied_seq));
    call.write_at = kernel(member!(call.socket, tcp_write_seq));
    call.arrived = 0;
}

#[inline(always)]
pub fn note_endpoints(call: &Call, record: &mut Record) {
    endpoints(call.socket, &mut record.event.endpoints);
}

/// Takes in how long a call that moved cipher text has waited, and reports nothing.
#[inline(always)]
pub fn note_cipher_text(call: &Call, record: &mut Record) {
    conn_state::place(call, &mut record.event, call.end, call.result);
}

/// To be followed by [`flush`]. The steps share nothing but memory. Older verifiers would
/// otherwise walk each loop once for every path that leads to it, and run out of patience.
#[inline(always)]
pub fn finish(call: &mut Call, workspace: &mut Workspace) {
    describe(call, workspace);
    if fresh(&workspace.socket.event.action) == UNREPORTED {
        return;
    }
    workspace.scan.run();
    settle_sampling(call, workspace);
    copy(&mut workspace.socket);
}

/// The same for a write of plain text from several buffers. The call's third argument is the length
/// of the first buffer, and its fourth is the address of the `iovec`s of the others.
#[inline(always)]
pub fn finish_write_in_pieces(call: &mut Call, workspace: &mut Workspace) {
    describe(call, workspace);
    let record = &mut workspace.socket;
    (record.source_length, record.next_vector) = (call.arguments[2], call.arguments[3]);
    copy(record);
}

#[inline(never)]
pub fn flush(record: &mut Record) {
    if fresh(&record.event.action) != UNREPORTED {
        send(record, fresh(&record.unreported));
    }
}

/// Reports the start of what was written to a file, where a journal names the calls it is for.
#[inline(never)]
pub fn report_content(call: &Call, record: &mut Record) {
    let (shape, end, result) = (shape_of(call.number.into()), call.end, call.result);
    let is_write = shape.effect == effect::WRITE && shape.buffer == buffer::FLAT && result > 0;
    if call.wants & wants::RPC == 0 || call.files == 0 || !is_write {
        return;
    }
    let length = (result as u64).min((CONTENT_PIECES * PIECE) as u64);
    record.event.header = ring::header(kind::CONTENT, call.pid, end);
    (record.event.connection, record.event.continued) = (call.thread, 0);
    (record.used, record.wanted, record.unreported) = (0, length, length);
    aim(call, record, buffer::FLAT, length as u32);
    for _ in steps(CONTENT_PIECES) {
        if !record.has_more_to_copy() {
            break;
        }
        copy_step(record);
    }
    send(record, fresh(&record.used));
}

/// Reports a key that the current thread looks up in its database. It has to fit in one piece.
#[inline(always)]
pub fn report_key(pid: u32, record: &mut Record, key: u64, length: u64) {
    record.event.header = ring::header(kind::DATABASE_KEY, pid, now());
    record.event.connection = current_thread();
    (record.used, record.wanted, record.unreported) = (0, length, length);
    (record.source, record.source_length, record.next_vector) = (key, length, 0);
    copy_step(record);
    send(record, fresh(&record.used));
}

#[inline(never)]
fn describe(call: &mut Call, workspace: &mut Workspace) {
    let (record, end, result) = (&mut workspace.socket, call.end, call.result);
    (record.event.action, record.wanted) = (UNREPORTED, 0);
    workspace.scan.aim(0, 0);
    let shape = shape_of(call.number.into());
    let shape = if call.is_plain_text != 0 { PLAIN_TEXT } else { shape };
    let sends = call.sends != 0;
    let peeks = shape.flags != NO_ARGUMENT && argument(call, shape.flags) & NOT_CONSUMING != 0;
    if peeks || result == -EINTR || result == -ECANCELED || (sends && result == 0) {
        return;
    }
    arrival::note_after_read(call);
    if !conn_state::place(call, &mut record.event, end, result) {
        return;
    }
    let event = &mut record.event;
    event.header = ring::header(kind::SOCKET, call.pid, end);
    event.task = call.task;
    event.connection = call.connection;
    event.continued = 0;
    event.dialled = call.dialled;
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
        aim(call, record, shape.buffer, length);
        let contiguous = fresh(&record.source_length).min(length.into());
        let traffic = Traffic { length, address: record.source, contiguous };
        let (sampling, mut window) =
            conn_state::advance(call, &traffic, &mut workspace.scan).unwrap_or_default();
        record.event.sampling = sampling;
        record.unreported = length.into();
        // The answer can be read, on another thread, before the call that asked has returned.
        if window == conn_state::WHOLE && sends && call.blocks == 0 {
            record.event.header.time = call.start;
        }
        if window == conn_state::WHOLE && length > PIECE as u32 && ring::is_crowded() {
            ring::count_loss(loss::RING_CROWDED);
            window = 0;
        }
        if window != conn_state::NOTHING
            && matches!(shape.buffer, buffer::FLAT | buffer::VECTOR | buffer::MESSAGE)
        {
            let is_bulk =
                window == 0 && length > PIECE as u32 && call.wants & wants::SOCKET_TRACEPOINTS != 0;
            let most = if is_bulk { START_OF_BULK } else { window.max(PIECE as u32) };
            record.wanted = length.min(most).into();
        }
    } else if shape.effect == effect::CLOSE {
        conn_state::forget(call.connection);
    }
}

#[inline(never)]
fn settle_sampling(call: &Call, workspace: &mut Workspace) {
    let Record { event, unreported, .. } = &mut workspace.socket;
    if workspace.scan.may_be_wanted()
        && let Some(sampling) = conn_state::follow_caller(call.connection, event.header.time)
    {
        event.sampling = sampling;
    }
    if event.action == action::RECEIVED && call.dialled == 0 {
        claim(call, *unreported as u32, event.sampling);
    }
}

#[inline(never)]
pub fn copy(record: &mut Record) {
    for _ in steps(MAX_STEPS) {
        if !record.has_more_to_copy() {
            break;
        }
        copy_step(record);
    }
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
fn claim(call: &Call, length: u32, sampling: u64) {
    let is_reader = match call.context.connection == call.connection {
        true => call.context.branched == 0,
        // Between slots, no probe sees a handler start the goroutine that reads its body.
        false => call.task.goid == 0 || !tier::uses_slots() || conn_state::starts_request(call),
    };
    if is_reader {
        let read_to = call.read_at.wrapping_add(length);
        let context = Context { connection: call.connection, read_to, sampling, ..Context::NONE };
        tasks::bind(call.pid, &call.task, context);
    }
}

/// Points the copy at the call's first buffer, or at 0 when its bytes are not in memory.
#[inline(always)]
fn aim(call: &Call, record: &mut Record, layout: u8, length: u32) {
    let pointer = call.arguments[1];
    (record.source, record.source_length) = (0, 0);
    record.next_vector = match layout {
        buffer::FLAT => return (record.source, record.source_length) = (pointer, length.into()),
        buffer::VECTOR => pointer,
        buffer::MESSAGE => user(pointer + MSGHDR_IOV),
        _ => return,
    };
    next_buffer(record);
}

#[inline(always)]
fn next_buffer(record: &mut Record) {
    [record.source, record.source_length] = user(record.next_vector);
    record.next_vector += IOVEC_SIZE;
}

/// Copies from one buffer into one piece.
#[inline(never)]
fn copy_step(record: &mut Record) {
    if fresh(&record.used) == PIECE as u64 {
        send(record, PIECE as u64);
    }
    if fresh(&record.source_length) == 0 {
        next_buffer(record);
    }
    let used = fresh(&record.used) as usize % PIECE;
    record.step = fresh(&record.source_length).min(record.wanted).min((PIECE - used) as u64);
    let step = fresh(&record.step);
    if step == 0 {
        return;
    }
    let last = (fresh(&record.step) as usize).wrapping_sub(1) % PIECE;
    if !copy_user(&mut record.data[used..][..=last], record.source) {
        record.wanted = 0;
        return;
    }
    record.used = fresh(&record.used) + step;
    record.source += step;
    record.source_length -= step;
    record.wanted -= step;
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
    event.waiting_since = 0;
    record.unreported -= length;
    record.used = 0;
}
