//! Reports what TCP knows of the connections that a selected process has accepted: their time in
//! the accept queue, lost packets, and a client's full window.

use aya_ebpf::{
    helpers::generated::bpf_ktime_get_ns,
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use borehole_common::{
    events::{NetworkEvent, kind, step},
    settings::effect,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    descriptors::inode_of,
    memory::{as_number, entry, kernel, now},
    network::{self, Returned},
    ring,
    settings::{member, setting},
};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Flow {
    pid: u32,
    /// The kernel's counts of packets out of order and of ticks with a full window, as last read.
    counts: [u32; 2],
    retransmitted: u32,
}

/// By inode. An evicted connection is counted anew from its next call.
#[map]
static FLOWS: LruHashMap<u32, Flow> = LruHashMap::with_max_entries(16_384, 0);

#[inline(never)]
pub fn accepted(call: &Returned) -> Option<()> {
    let _ = FLOWS.insert(inode_of(call.socket), Flow { pid: call.pid, ..Flow::zeroed() }, 0);
    (setting!(offsets.tcp_established) != 0).then_some(())?;
    let established = kernel::<u64>(member!(call.socket, tcp_established)) * 1000;
    // SAFETY: the helper takes no arguments.
    let waited = unsafe { bpf_ktime_get_ns() }.checked_sub(established);
    let waited = waited.filter(|_| established != 0)?;
    network::send(call, step::ACCEPTED, |event| event.start -= waited);
    Some(())
}

#[inline(never)]
pub fn moved(call: &Returned) -> Option<()> {
    let read = |offset: u64| if offset == 0 { 0 } else { kernel::<u32>(call.socket + offset) };
    let counts =
        [read(setting!(offsets.tcp_out_of_order)), read(setting!(offsets.tcp_window_full))];
    let connection = inode_of(call.socket);
    let Some(flow) = entry(&FLOWS, &connection) else {
        let retransmitted = kernel(member!(call.socket, tcp_retransmitted));
        return FLOWS.insert(connection, Flow { pid: call.pid, counts, retransmitted }, 0).ok();
    };
    let side = usize::from(call.effect == effect::WRITE);
    let added = counts[side].wrapping_sub(core::mem::replace(&mut flow.counts[side], counts[side]));
    let values = if side == 0 { [added.into(), 0] } else { [0, added.into()] };
    (added != 0).then(|| network::send(call, step::FLOW_DISTURBED, |event| event.values = values))
}

// tcp_retransmit_skb(const struct sock *socket, const struct sk_buff *, ...)
#[btf_tracepoint(function = "tcp_retransmit_skb")]
fn tcp_retransmit_skb(context: BtfTracePointContext) -> i32 {
    let socket = as_number(context.arg(0));
    let connection = inode_of(socket);
    if let Some(flow) = entry(&FLOWS, &connection) {
        // One call can send many packets, or fail to send any.
        let all: u32 = kernel(member!(socket, tcp_retransmitted));
        let values = [all.wrapping_sub(core::mem::replace(&mut flow.retransmitted, all)).into(), 0];
        let (header, step) = (ring::header(kind::NETWORK, flow.pid, now()), step::RETRANSMITTED);
        let event = NetworkEvent { header, connection, step, values, ..Zeroable::zeroed() };
        ring::send(bytemuck::bytes_of(&event));
    }
    0
}
