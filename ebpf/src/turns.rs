//! Follows the turns of a connection, without parsing it: a request starts at the first read
//! after a response, and there its sampling is drawn.

use aya_ebpf::{macros::map, maps::LruHashMap};
use borehole_common::{maps::Call, policy::DETAILED};
use bytemuck::{Pod, Zeroable};

use crate::{memory::user, sampling, trace_headers::Scan};

/// After the direction of traffic changes, this much is copied whole: the largest head, and more.
const HEAD_WINDOW: u32 = 68 * 1024;
const TLS_APPLICATION_DATA: u8 = 0x17;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Turn {
    draw: u64,
    /// When a read, and a write, first found the peer not ready; or 0.
    waiting_since: [u64; 2],
    sends: u32,
    window_left: u32,
    answered: u32,
    scanned: u32,
}

// An evicted connection gets a new window and a new draw; the agent notices the second.
#[map]
static TURNS: LruHashMap<u32, Turn> = LruHashMap::with_max_entries(32_768, 0);

/// The bytes that a call moved, and the first of its buffers.
pub struct Traffic {
    pub length: u32,
    pub address: u64,
    pub contiguous: u64,
}

/// Returns the connection's draw, and how much of the head window was left before this call.
/// Aims `scan` at the call if it may hold a caller's wish.
#[inline(always)]
pub fn advance(call: &Call, traffic: &Traffic, scan: &mut Scan) -> Option<(u64, u32)> {
    let turn = match TURNS.get_ptr_mut(call.connection) {
        Some(turn) => turn,
        None => {
            let new = Turn {
                draw: 0,
                waiting_since: [0; 2],
                sends: call.sends.into(),
                window_left: HEAD_WINDOW,
                answered: 1,
                scanned: 0,
            };
            let _ = TURNS.insert(call.connection, new, 0);
            TURNS.get_ptr_mut(call.connection)?
        }
    };
    // SAFETY: RCU keeps the entry's memory until the program ends, and it is plain numbers.
    let turn = unsafe { &mut *turn };
    if turn.sends != u32::from(call.sends) {
        (turn.sends, turn.window_left) = (call.sends.into(), HEAD_WINDOW);
    }
    let window = turn.window_left;
    turn.window_left = window.saturating_sub(traffic.length);
    if call.sends == 0 {
        read(turn, traffic, scan)?;
    } else if turn.answered == 0 {
        // "HTTP/1.1 100 Continue" is not the answer.
        let is_interim =
            traffic.length < 64 && user::<u32>(traffic.address + 8) == u32::from_ne_bytes(*b" 100");
        turn.answered = (!is_interim).into();
    }
    Some((turn.draw, window))
}

#[inline(always)]
fn read(turn: &mut Turn, traffic: &Traffic, scan: &mut Scan) -> Option<()> {
    let policy = sampling::policy()?;
    if turn.answered != 0 {
        turn.answered = 0;
        // With pipelining, what follows a response can be the body of a request that has begun.
        let [first, second]: [u8; 2] = user(traffic.address);
        let is_method =
            first.is_ascii_uppercase() && (traffic.length == 1 || second.is_ascii_uppercase());
        if is_method || turn.draw == 0 || first == TLS_APPLICATION_DATA {
            (turn.draw, turn.scanned) =
                (sampling::draw_request(policy, first), (!is_method).into());
        }
    }
    // Go can read a request's first byte apart from the rest.
    if turn.scanned == 0 && traffic.length > 1 {
        turn.scanned = 1;
        if turn.draw & DETAILED == 0 && policy.caller_limit != 0 {
            scan.aim(traffic.address, traffic.contiguous);
        }
    }
    Some(())
}

/// Notes whether the peer was ready for a call. Returns since when the call has waited, or 0.
#[inline(never)]
pub fn note_readiness(call: &Call, was_ready: bool) -> u64 {
    if call.blocks != 0 {
        return call.start;
    }
    let Some(turn) = TURNS.get_ptr_mut(call.connection) else { return 0 };
    // SAFETY: as in `advance`.
    let since = unsafe { &mut (*turn).waiting_since[usize::from(call.sends) % 2] };
    if !was_ready && *since == 0 {
        *since = call.start;
    }
    if was_ready { core::mem::take(since) } else { 0 }
}

/// Has the connection's request reported in detail after all, if the limit allows.
#[inline(always)]
pub fn follow_caller(connection: u32, time: u64) -> Option<u64> {
    sampling::may_follow_caller(sampling::policy()?, time).then_some(())?;
    // SAFETY: as in `advance`.
    let turn = unsafe { &mut *TURNS.get_ptr_mut(connection)? };
    turn.draw |= DETAILED;
    Some(turn.draw)
}

#[inline(always)]
pub fn forget(connection: u32) {
    let _ = TURNS.remove(connection);
}
