//! Reports the plain text of rustls, at the methods that decrypt and encrypt one record. They are
//! called through trait objects, so no build inlines them or changes their arguments.
//!
//! Rust promises no layout for their structs. So a decrypted record has to agree with its header
//! from the wire, and nothing is reported of a connection until one has.

use aya_ebpf::{
    EbpfContext,
    macros::{map, uprobe},
    maps::LruHashMap,
    programs::ProbeContext,
};
use borehole_common::{
    hooks,
    maps::{CALLEE_SAVED_REGISTERS, Call, TaskKey},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::{self, Workspace},
    memory::{cookie, copy_user, entry, entry_or_new, fresh, kernel, user},
    preemption::forbid_private_stack,
    processes::{current_thread, selected},
    settings::setting,
    sockets,
    steps::steps,
    tasks::{self, key},
    tls::{self, LibraryCall, SESSIONS, Session},
    trace_headers::is_zero,
};

/// The places of `ContentType::ApplicationData`, and of TLS 1.2 and 1.3, in their enums.
const APPLICATION_DATA: u8 = 3;
const VERSIONS: core::ops::RangeInclusive<u16> = 4..=5;
/// The most bytes that a record's body has besides its plain text.
const MAX_EXPANSION: u64 = 256;
const MAX_PLAIN_TEXT: u64 = 16_384;
/// The sizes in words that are searched for an encrypter: of a connection's state, of the part
/// of that which has the ciphers, and of the stack frame of the encrypter's caller.
const CONNECTION_WORDS: usize = 256;
const RECORD_LAYER_WORDS: usize = 16;
const FRAME_WORDS: usize = 32;
/// How many words are read at once.
const RUN: usize = 8;
/// hyper writes no more buffers at once.
const MAX_CHUNKS: usize = 64;
const SLICE_SIZE: u64 = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Encrypter {
    /// Where its connection's state points to it.
    field: u64,
    /// The sequence number that its next record will have.
    next_record: u64,
}

/// By address. One that is evicted is searched for again.
#[map]
static ENCRYPTERS: LruHashMap<TaskKey, Encrypter> = LruHashMap::with_max_entries(4096, 0);

/// A message ends with a word that has its content type and its protocol version, in either order.
#[inline(always)]
fn is_application_data(last_word: u64) -> bool {
    let content_type =
        if VERSIONS.contains(&(last_word as u16)) { last_word >> 32 } else { last_word };
    content_type as u8 == APPLICATION_DATA
}

/// Both methods take the address of their result, `self`, the message and its sequence number.
#[inline(always)]
fn argument(registers: u64, index: usize) -> u64 {
    kernel(registers + setting!(registers.c_arguments[index]))
}

// At the entry or a return of MessageDecrypter::decrypt
#[uprobe]
fn rustls_decrypt(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = report_read(&probe);
    0
}

// At the entry of MessageEncrypter::encrypt
#[uprobe]
fn rustls_encrypt(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = report_write(probe.as_ptr() as u64);
    0
}

#[inline(always)]
fn begin_call(registers: u64, sends: bool) -> Option<(&'static mut Call, &'static mut Workspace)> {
    let (pid, process) = selected()?;
    let (call, workspace) = calls::scratch()?;
    (call.pid, call.wants, call.sends) = (pid, 0, sends.into());
    (call.task, call.context) = tasks::current_with_context(pid, &process, registers);
    Some((call, workspace))
}

#[inline(always)]
fn report_read(probe: &ProbeContext) -> Option<()> {
    let registers = probe.as_ptr() as u64;
    let (call, workspace) = begin_call(registers, false)?;
    if cookie(probe) as u32 == hooks::RUSTLS_DECRYPTING {
        return note_decrypting(call, registers);
    }
    let length = decrypted(call)?;
    tls::begin_report(call, workspace, length)?;
    sockets::finish(call, workspace);
    sockets::flush(&mut workspace.socket);
    Some(())
}

#[inline(always)]
fn report_write(registers: u64) -> Option<()> {
    let (call, workspace) = begin_call(registers, true)?;
    let length = encrypting(call, registers)?;
    tls::begin_report(call, workspace, length)?;
    sockets::finish_write_in_pieces(call, workspace);
    sockets::flush(&mut workspace.socket);
    Some(())
}

#[inline(never)]
fn note_decrypting(call: &Call, registers: u64) -> Option<()> {
    let [body, length, last_word]: [u64; 3] = user(argument(registers, 2));
    let [0x17, 3, 3, high, low] = user::<[u8; 5]>(body.wrapping_sub(5)) else { return None };
    (length == u16::from_be_bytes([high, low]).into() && is_application_data(last_word))
        .then_some(())?;
    let (session, count) = (argument(registers, 1), argument(registers, 0));
    tls::note_call(call, LibraryCall { session, buffer: body, count })
}

/// Points `call` at the socket and the plain text, and returns the length of that.
#[inline(never)]
fn decrypted(call: &mut Call) -> Option<u32> {
    let LibraryCall { session, buffer: body, count: result } = tls::take_call(call)?;
    let [_, text, length, last_word]: [u64; 4] = user(result);
    let body_length = u64::from(u16::from_be_bytes(user(body - 2)));
    let is_inside = text.wrapping_sub(body) <= 8 && length < body_length;
    if !is_inside || body_length - length > MAX_EXPANSION || !is_application_data(last_word) {
        // After a handshake message it can be replaced, and leave its address to another connection's.
        let _ = SESSIONS.remove(key(call.pid, session));
        return None;
    }
    // rustls decrypts in the buffer that it reads into, and mostly as soon as a record is whole.
    let has_brought_it = |read: &&mut Call| {
        let last_byte = (body + body_length - 1).wrapping_sub(read.arguments[1]);
        read.socket != 0 && read.sends == 0 && read.result > 0 && last_byte < read.result as u64
    };
    let read = calls::of(current_thread()).filter(has_brought_it);
    // One on a connection that is not reported is noted too, so that it is searched for only once.
    let socket = entry_or_new(&SESSIONS, &key(call.pid, session))?;
    if let Some(read) = read {
        *socket = Session { descriptor: read.arguments[0] as u32, inode: read.connection };
    }
    Some(socket.aim(call, text, length as u32))
}

/// The same for a record that is about to be encrypted.
#[inline(never)]
fn encrypting(call: &mut Call, registers: u64) -> Option<u32> {
    let length = find_plain_text(call, argument(registers, 2))?;
    let (encrypter, number) = (key(call.pid, argument(registers, 1)), argument(registers, 3));
    // Any other number shows that a new encrypter has the address of an old one.
    let known = entry(&ENCRYPTERS, &encrypter).filter(|it| it.next_record == number);
    let socket = match known.and_then(|it| Some((socket_beside(&encrypter, it.field)?, it))) {
        Some((socket, known)) => {
            known.next_record += 1;
            socket
        }
        None => {
            find_field(&encrypter, registers, &mut call.position);
            let field = Some(fresh(&call.position)).filter(|field| *field != 0)?;
            let _ = ENCRYPTERS.insert(encrypter, Encrypter { field, next_record: number + 1 }, 0);
            socket_beside(&encrypter, field)?
        }
    };
    Some(socket.aim(call, call.arguments[1], length))
}

/// A connection's state has its encrypter and then its decrypter, each with a vtable.
#[inline(always)]
fn socket_beside(encrypter: &TaskKey, field: u64) -> Option<&'static mut Session> {
    let [own, _, decrypter]: [u64; 3] = user(field);
    (own == encrypter.slot).then_some(())?;
    entry(&SESSIONS, &TaskKey { slot: decrypter, ..*encrypter })
}

/// The caller keeps the address of the connection's state across the call: in a register, or on
/// its stack if it is not optimised. `field` is left 0 if the encrypter is not found.
#[inline(never)]
fn find_field(encrypter: &TaskKey, registers: u64, field: &mut u64) {
    let stack: u64 = kernel(registers + setting!(registers.stack_pointer));
    *field = 0;
    for index in steps(CALLEE_SAVED_REGISTERS) {
        search(encrypter, kernel(registers + 8 * index as u64), CONNECTION_WORDS, field);
    }
    for index in steps(FRAME_WORDS) {
        search(encrypter, user(stack + 8 * index as u64), RECORD_LAYER_WORDS, field);
    }
}

/// Unless `field` is known, looks for a word that holds the encrypter beside a known decrypter.
#[inline(never)]
fn search(encrypter: &TaskKey, start: u64, words: usize, field: &mut u64) {
    // Each read of a number that is no address would cost a page fault.
    if fresh(field) != 0 || !copy_user(&mut [0; 8], start) {
        return;
    }
    // It has no branches, which an older verifier would walk one by one.
    for run in steps(words / RUN).map(|run| start + (8 * RUN * run) as u64) {
        let words = (0..).zip(user::<[u64; RUN]>(run)).map(|(index, word)| (run + 8 * index, word));
        let found: u64 = words.map(|(at, word)| at * is_zero(word ^ encrypter.slot)).sum();
        *field += found * is_zero(fresh(field));
    }
    if fresh(field) != 0 && socket_beside(encrypter, *field).is_none() {
        *field = 0;
    }
}

/// Reads an `OutboundPlainMessage`, which is one slice, or a range of the bytes of several.
#[inline(never)]
fn find_plain_text(call: &mut Call, message: u64) -> Option<u32> {
    let [chunks, only, start, end, last_word]: [u64; 5] = user(message);
    let length = if chunks == 0 { start } else { end.wrapping_sub(start) };
    (is_application_data(last_word) && length <= MAX_PLAIN_TEXT).then_some(())?;
    if chunks == 0 {
        (call.arguments[1], call.arguments[2], call.arguments[3]) = (only, length, 0);
        return Some(length as u32);
    }
    // The bytes that are still to be skipped, and the next chunk. The verifier does not track them here.
    (call.arguments[0], call.arguments[3]) = (start, chunks);
    for _ in steps(MAX_CHUNKS) {
        let (skipped, [address, size]) =
            (fresh(&call.arguments[0]), user::<[u64; 2]>(call.arguments[3]));
        call.arguments[3] += SLICE_SIZE;
        if skipped < size {
            (call.arguments[1], call.arguments[2]) = (address + skipped, size - skipped);
            return Some(length as u32);
        }
        call.arguments[0] = skipped - size;
    }
    None
}
