//! Finds the socket of a TLS session that makes no system calls, as netty's do. Its thread reads
//! cipher text from the socket, and then has the session decrypt it. The lengths have to agree.

use aya_ebpf::{macros::map, maps::LruHashMap};
use borehole_common::maps::Call;
use bytemuck::{Pod, Zeroable};

use crate::{
    conn_state,
    descriptors::{Descriptor, classify},
    memory::{entry, entry_or_new, kernel, user},
    processes::current_thread,
    settings::member,
};

const HANDSHAKE: u32 = 0x16;
const APPLICATION_DATA: u32 = 0x17;
const HEADER: u32 = 5;
/// How much longer than its plain text a record's body is, under any cipher.
const EXPANSION: core::ops::RangeInclusive<u32> = 16..=80;

/// The record that a thread's last reads from a socket began with.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    buffer: u64,
    /// The session that was given a part of it, and asked for more.
    awaited_by: u64,
    descriptor: u32,
    /// It is 0 once the thread has done anything else with a socket.
    connection: u32,
    /// Its TCP sequence number.
    start: u32,
    /// With its header. This and its kind are 0 until the header has been read.
    length: u32,
    kind: u32,
    padding: u32,
}

#[map]
static LAST_RECORDS: LruHashMap<u32, Record> = LruHashMap::with_max_entries(4096, 0);

impl Record {
    /// Whether the socket has been read to its end. Nothing if the read did not begin with a record.
    #[inline(always)]
    fn is_whole(&mut self, read_at: u32) -> Option<bool> {
        let received = read_at.wrapping_sub(self.start);
        if self.length == 0
            && received >= HEADER
            && let [kind @ 0x16..=0x17, 3, 1..=3, high, low] = user::<[u8; 5]>(self.buffer)
        {
            (self.kind, self.length) =
                (kind.into(), HEADER + u32::from(u16::from_be_bytes([high, low])));
        }
        (self.length != 0).then_some(received >= self.length)
    }
}

/// At the entry of a system call on a socket.
#[inline(never)]
pub fn note_call(call: &Call) {
    let Some(last) = entry_or_new(&LAST_RECORDS, &call.thread) else { return };
    if call.sends != 0 {
        last.connection = 0;
    } else if last.connection != call.connection || last.is_whole(call.read_at) != Some(false) {
        (last.descriptor, last.buffer) = (call.arguments[0] as u32, call.arguments[1]);
        (last.connection, last.start) = (call.connection, call.read_at);
        (last.length, last.awaited_by) = (0, 0);
    }
}

/// At a return of `SSL_read`. Returns the session's descriptor and connection, if this read shows them.
#[inline(never)]
pub fn socket_of(session: u64, result: i32) -> Option<[u32; 2]> {
    let last = entry(&LAST_RECORDS, &current_thread()).filter(|last| last.connection != 0)?;
    let Descriptor::Connection { socket, inode, .. } = classify(last.descriptor.into()) else {
        return None;
    };
    let read_at = kernel(member!(socket, tcp_copied_seq));
    if last.is_whole(read_at) == Some(false) && result <= 0 {
        last.awaited_by = session;
        return None;
    }
    (core::mem::take(&mut last.connection) == inode && last.is_whole(read_at)?).then_some(())?;
    let expansion = last.length.wrapping_sub(HEADER).wrapping_sub(result as u32);
    let agrees = match result {
        ..=0 => last.kind == HANDSHAKE,
        // A record that came in pieces can be handed out in pieces too.
        _ => {
            last.kind == APPLICATION_DATA
                && (EXPANSION.contains(&expansion) || last.awaited_by == session)
        }
    };
    agrees.then_some(())?;
    conn_state::begin_plain_text(inode, [read_at, kernel(member!(socket, tcp_write_seq))]);
    Some([last.descriptor, inode])
}
