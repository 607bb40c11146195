//! Copies the datagrams that a selected process exchanges with a name server.

use aya_ebpf::{macros::map, maps::LruHashMap};
use borehole_common::{
    events::{NetworkEvent, step},
    maps::TaskKey,
    settings::{buffer, effect},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    memory::{copy_user, entry, fresh, kernel, user},
    network::{self, Returned},
    ring,
    settings::member,
    sockets::MSGHDR_IOV,
    tasks::key,
};

const PORT: u16 = 53;
const MAX_DATAGRAM_LENGTH: usize = 2048;
const MMSGHDR_SIZE: u64 = 64;

/// The socket of each descriptor that has sent a query.
#[map]
static ASKING: LruHashMap<TaskKey, u64> = LruHashMap::with_max_entries(1024, 0);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct WithDatagram {
    event: NetworkEvent,
    data: [u8; MAX_DATAGRAM_LENGTH],
}

#[inline(always)]
fn key_of(call: &Returned) -> TaskKey {
    key(call.pid, (call.descriptor as u32).into())
}

#[inline(never)]
pub fn moved(call: &Returned) -> Option<()> {
    (kernel::<u16>(member!(call.socket, sock_dport)) == PORT.to_be()).then_some(())?;
    if call.effect == effect::WRITE {
        let _ = ASKING.insert(key_of(call), call.socket, 0);
    }
    let first_buffer = |header: u64| user::<[u64; 2]>(user(header + MSGHDR_IOV));
    let (pointer, count) = (call.second_argument(), call.result as u64);
    match call.buffer {
        buffer::FLAT => copy(call, pointer, count),
        buffer::MESSAGE => copy(call, first_buffer(pointer)[0], count),
        // The C library asks for both kinds of address at once.
        buffer::MESSAGES if call.effect == effect::WRITE => {
            for index in 0..count.min(2) {
                let [address, length] = first_buffer(pointer + index * MMSGHDR_SIZE);
                copy(call, address, length);
            }
        }
        _ => {}
    }
    Some(())
}

#[inline(never)]
fn copy(call: &Returned, address: u64, length: u64) {
    let step = if call.effect == effect::WRITE { step::QUERY_SENT } else { step::ANSWER_READ };
    ring::send_filled(|WithDatagram { event, data }| {
        network::describe(event, call, step);
        event.connection = call.descriptor as u32;
        event.tail_length = length.min(MAX_DATAGRAM_LENGTH as u64);
        let last = (fresh(&event.tail_length) as usize).wrapping_sub(1) % MAX_DATAGRAM_LENGTH;
        if length == 0 || !copy_user(&mut data[..=last], address) {
            event.tail_length = 0;
        }
    });
}

/// Another thread may have been given the descriptor by now, and have sent a query on it.
#[inline(never)]
pub fn closed(call: &Returned) -> Option<()> {
    (*entry(&ASKING, &key_of(call))? != call.socket).then_some(())?;
    let _ = ASKING.remove(key_of(call));
    network::send(call, step::QUERIES_DROPPED, |event| event.connection = call.descriptor as u32);
    Some(())
}
