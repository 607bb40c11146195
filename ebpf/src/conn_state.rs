//! Follows the turns of a connection, without parsing it: a request starts at the first read
//! after a response, and there its sampling is decided.

use aya_ebpf::{macros::map, maps::LruHashMap};
use borehole_common::{
    events::SocketEvent,
    maps::{Call, wants},
    policy::DETAILED,
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::blank,
    memory::user,
    sampling, tier,
    trace_headers::{Scan, is_zero},
};

/// After the direction of traffic changes, this much is copied whole: the largest head, and more.
const HEAD_WINDOW: u32 = 68 * 1024;
/// The window of a connection that may carry RPC, whose heads can lie anywhere.
pub const WHOLE: u32 = u32::MAX;
/// The window of a call whose bytes are of no interest.
pub const NOTHING: u32 = u32::MAX - 1;
/// How much is copied of a request that is sent.
const SENT_HEAD_WINDOW: u32 = 8 * 1024;
pub const EAGAIN: i64 = 11;
const FRAME_HEADER: u32 = 9;
const TLS_APPLICATION_DATA: u8 = 0x17;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ConnState {
    sampling: u64,
    /// When a read, and a write, first found the peer not ready; or 0.
    waiting_since: [u64; 2],
    sends: u32,
    window_left: u32,
    answered: u32,
    scanned: u32,
    /// Nanoseconds of such waiting that have not been reported.
    waited: [u64; 2],
    /// [`Call::arrived`] of the last read from the socket. It holds for that read's plain text too.
    arrived: u64,
    /// Set once plain text has been seen. From then on, that is the stream.
    encrypted: u32,
    /// Set once HTTP/2's preface has been seen.
    framed: u32,
    /// How far the plain text has been read, and written.
    plain_text_at: [u32; 2],
    /// What is left of an HTTP/2 DATA frame, in each direction.
    data_left: [u32; 2],
    /// How far io_uring's operations have read, and written; or 0.
    operations_at: [u32; 2],
    /// How many turns in a row have begun like HTTP/1 or TLS. Two, or the first, rule out RPC.
    unframed_turns: u32,
    /// Where in the stream its latest request starts.
    request_at: u32,
    /// While a connection that the process made carries a request that is to be reported, the time
    /// since which the deep tier has been on. Otherwise 0.
    followed: u64,
    /// The address and the length of the plain text that is being sent. The length is 0 without any.
    write_buffer: u64,
    write_length: u32,
    /// How much cipher text the socket has taken for it.
    write_sent: u32,
}

// An evicted connection gets a new window and a new sampling decision; the agent notices the second.
#[map]
static CONN_STATES: LruHashMap<u32, ConnState> = LruHashMap::with_max_entries(32_768, 0);

/// Connections of an RPC server on which the agent finds nothing to read.
#[map]
static NO_COPY_CONNS: LruHashMap<u32, u8> = LruHashMap::with_max_entries(16_384, 0);

/// The bytes that a call moved, and the first of its buffers.
pub struct Traffic {
    pub length: u32,
    pub address: u64,
    pub contiguous: u64,
}

#[inline(always)]
fn known(connection: u32) -> Option<&'static mut ConnState> {
    // SAFETY: RCU keeps the entry's memory until the program ends, and it is plain numbers.
    CONN_STATES.get_ptr_mut(connection).map(|turn| unsafe { &mut *turn })
}

#[inline(always)]
fn known_or_new(connection: u32) -> Option<&'static mut ConnState> {
    known(connection).or_else(|| {
        let _ = CONN_STATES.insert(connection, blank::<ConnState>()?, 0);
        let turn = known(connection)?;
        (turn.window_left, turn.answered, turn.unframed_turns) = (HEAD_WINDOW, 1, 1);
        turn.sends = u32::MAX;
        Some(turn)
    })
}

/// Says whether the request that is about to be sent on a connection is to be reported.
#[inline(never)]
pub fn follow(connection: u32, is_wanted: bool) -> Option<()> {
    let turn = if is_wanted { known_or_new(connection) } else { known(connection) }?;
    turn.followed = if is_wanted { tier::switched() } else { 0 };
    (turn.window_left, turn.write_length) = (SENT_HEAD_WINDOW, 0);
    Some(())
}

#[inline(always)]
pub fn is_followed(connection: u32) -> bool {
    known(connection).is_some_and(|turn| tier::covers(turn.followed))
}

/// Whether this read is the first of a request.
#[inline(always)]
pub fn starts_request(call: &Call) -> bool {
    known(call.connection).is_some_and(|turn| turn.request_at == call.read_at)
}

/// Notes that a call has found the peer not ready.
#[inline(always)]
pub fn note_not_ready(connection: u32, sends: bool) {
    if let Some(turn) = known(connection) {
        let since = &mut turn.waiting_since[usize::from(sends)];
        if *since == 0 {
            *since = crate::memory::now();
        }
    }
}

/// Notes plain text that a TLS library is about to encrypt and send.
#[inline(always)]
pub fn expect_write(connection: u32, buffer: u64, length: u32) -> Option<()> {
    let turn = known(connection)?;
    (turn.write_buffer, turn.write_length, turn.write_sent) = (buffer, length, 0);
    Some(())
}

/// Takes a write of cipher text. If that has sent the last of the expected plain text, it points
/// the call at that plain text and returns its length. Otherwise it returns 0.
///
/// Each record is longer than its plain text. So a write can seem done one short record early.
#[inline(never)]
pub fn finish_write(call: &mut Call) -> u32 {
    let Some(turn) = known(call.connection).filter(|turn| turn.write_length != 0) else { return 0 };
    if call.result < 0 {
        turn.write_length = 0;
        return 0;
    }
    turn.write_sent = turn.write_sent.saturating_add(call.result as u32);
    if turn.write_sent < turn.write_length || call.result as u64 != call.arguments[2] {
        return 0;
    }
    call.arguments[1] = turn.write_buffer;
    core::mem::take(&mut turn.write_length)
}

#[inline(always)]
pub fn is_http2(connection: u32) -> bool {
    known(connection).is_some_and(|turn| turn.framed != 0)
}

#[inline(always)]
pub fn is_not_copied(connection: u32) -> bool {
    NO_COPY_CONNS.get_ptr(connection).is_some()
}

/// From now on, a connection's stream is its plain text. That is counted from where TCP has read
/// and written to, so it cannot seem to go back if the connection is evicted.
#[inline(always)]
pub fn begin_plain_text(connection: u32, positions: [u32; 2]) -> Option<()> {
    let turn = known_or_new(connection).filter(|turn| turn.encrypted == 0)?;
    (turn.encrypted, turn.window_left, turn.answered) = (1, HEAD_WINDOW, 1);
    (turn.plain_text_at, turn.unframed_turns, turn.sends) = (positions, 1, u32::MAX);
    NO_COPY_CONNS.remove(connection).ok()
}

/// Gives a TLS library's call its place in the plain text.
#[inline(never)]
pub fn place_plain_text(call: &mut Call, length: u32) -> Option<()> {
    begin_plain_text(call.connection, [call.read_at, call.write_at]);
    let turn = known(call.connection)?;
    [call.read_at, call.write_at] = turn.plain_text_at;
    let at = &mut turn.plain_text_at[usize::from(call.sends) % 2];
    *at = at.wrapping_add(length);
    Some(())
}

/// Operations that were submitted together saw one position, so each follows the one before it.
#[inline(never)]
pub fn place_operation(call: &mut Call, length: u32) -> Option<()> {
    let last = &mut known_or_new(call.connection)?.operations_at[usize::from(call.sends) % 2];
    let at = if call.sends == 0 { &mut call.read_at } else { &mut call.write_at };
    if *last != 0 && last.wrapping_sub(*at) as i32 > 0 {
        *at = *last;
    }
    *last = at.wrapping_add(length);
    Some(())
}

/// Fills in a call's place in the stream, and how long it waited for the peer. Returns whether it
/// is to be reported, which one that moved nothing yet, or only cipher text, is not.
#[inline(never)]
pub fn place(call: &Call, event: &mut SocketEvent, end: u64, result: i64) -> bool {
    (event.read_at, event.write_at, event.waiting_since, event.encrypted) =
        (call.read_at, call.write_at, 0, 0);
    event.arrived = call.arrived;
    let Some(turn) = known(call.connection) else { return result != -EAGAIN };
    let direction = usize::from(call.sends) % 2;
    if call.is_plain_text == 0 {
        let since = if call.blocks != 0 { call.start } else { turn.waiting_since[direction] };
        if result == -EAGAIN {
            turn.waiting_since[direction] = if since == 0 { call.start } else { since };
            return false;
        }
        turn.waiting_since[direction] = 0;
        if direction == 0 {
            turn.arrived = call.arrived;
        }
        turn.waited[direction] += if since == 0 { 0 } else { end - since };
        if turn.encrypted != 0 {
            [event.read_at, event.write_at] = turn.plain_text_at;
            if result > 0 {
                return false;
            }
        }
    }
    (event.encrypted, event.arrived) = (turn.encrypted as u8, turn.arrived);
    let waited = core::mem::take(&mut turn.waited[direction]);
    event.waiting_since = if waited == 0 { 0 } else { end - waited };
    true
}

/// Returns the connection's sampling decision, and how much of the call has to be copied for its heads.
/// Aims `scan` at the call if it may hold a caller's wish.
#[inline(always)]
pub fn advance(call: &Call, traffic: &Traffic, scan: &mut Scan) -> Option<(u64, u32)> {
    let turn = known_or_new(call.connection)?;
    if call.wants & wants::RPC != 0 && may_carry_rpc(turn, call, traffic) {
        turn.sampling = sampling::decide(0);
        return Some((turn.sampling, if is_not_copied(call.connection) { 0 } else { WHOLE }));
    }
    if turn.followed != 0 {
        let window = if call.sends != 0 { turn.window_left } else { 0 };
        turn.window_left -= window.min(traffic.length);
        return Some((0, if window == 0 { NOTHING } else { window }));
    }
    if turn.framed != 0 {
        let is_data =
            is_inside_data_frame(&mut turn.data_left[usize::from(call.sends) % 2], traffic);
        return Some((turn.sampling, if is_data { 0 } else { traffic.length }));
    }
    if turn.sends != u32::from(call.sends) {
        (turn.sends, turn.window_left) = (call.sends.into(), HEAD_WINDOW);
    }
    let window = turn.window_left;
    turn.window_left = window.saturating_sub(traffic.length);
    if call.sends == 0 {
        if turn.answered != 0 {
            turn.request_at = call.read_at;
        }
        read(turn, traffic, scan)?;
        // Its caller decides whether it is sampled.
        if call.wants & wants::GRPC != 0 && sampling::policy()?.hop_path != 0 {
            turn.sampling |= DETAILED;
        }
    } else if turn.answered == 0 {
        // "HTTP/1.1 100 Continue" is not the answer.
        let is_interim =
            traffic.length < 64 && user::<u32>(traffic.address + 8) == u32::from_ne_bytes(*b" 100");
        turn.answered = (!is_interim).into();
    }
    Some((turn.sampling, window))
}

#[inline(never)]
fn may_carry_rpc(turn: &mut ConnState, call: &Call, traffic: &Traffic) -> bool {
    if turn.unframed_turns < 2 && turn.sends != u32::from(call.sends) {
        let is_unframed = matches!(
            &user::<[u8; 4]>(traffic.address),
            b"GET "
                | b"PUT "
                | b"POST"
                | b"HEAD"
                | b"DELE"
                | b"OPTI"
                | b"HTTP"
                | [0x14..=TLS_APPLICATION_DATA, 3, 1..=3, _]
        );
        turn.unframed_turns = if is_unframed { turn.unframed_turns + 1 } else { 0 };
        turn.sends = call.sends.into();
    }
    turn.unframed_turns < 2
}

/// HTTP/2 can have a head anywhere, so only a call that one DATA frame covers is spared a full
/// copy. If a body passes for such a frame, the agent finds a gap and counts the loss.
#[inline(never)]
fn is_inside_data_frame(left: &mut u32, traffic: &Traffic) -> bool {
    if *left == 0 && traffic.length >= FRAME_HEADER {
        // A length below 1 MiB, type 0, no flag but END_STREAM, and an odd stream below 2^24.
        let start = u64::from_be_bytes(user(traffic.address));
        if start & 0xf000_00ff_feff_0000 == 0 && user::<u8>(traffic.address + 8) & 1 == 1 {
            *left = (start >> 40) as u32 + FRAME_HEADER;
        }
    }
    let is_inside = *left >= traffic.length;
    *left = left.saturating_sub(traffic.length);
    is_inside
}

#[inline(always)]
fn read(turn: &mut ConnState, traffic: &Traffic, scan: &mut Scan) -> Option<()> {
    let policy = sampling::policy()?;
    if turn.answered != 0 {
        turn.answered = 0;
        // With pipelining, what follows a response can be the body of a request that has begun.
        let start: [u8; 4] = user(traffic.address);
        let [first, second, ..] = start;
        turn.framed = (u32::from_ne_bytes(start) == u32::from_ne_bytes(*b"PRI ")).into();
        let is_method =
            first.is_ascii_uppercase() && (traffic.length == 1 || second.is_ascii_uppercase());
        if is_method || turn.sampling == 0 || first == TLS_APPLICATION_DATA {
            (turn.sampling, turn.scanned) =
                (sampling::decide_request(policy, first), (!is_method).into());
        }
    }
    // Go can read a request's first byte apart from the rest.
    if turn.scanned == 0 && traffic.length > 1 {
        turn.scanned = 1;
        turn.sampling |= is_hop(traffic.address, policy.hop_path) * DETAILED;
        if turn.sampling & DETAILED == 0 && policy.caller_limit != 0 {
            scan.aim(traffic.address, traffic.contiguous);
        }
    }
    Some(())
}

/// 1 when `path` follows a method of three or four letters, whose first may have been read apart.
#[inline(never)]
fn is_hop(address: u64, path: u64) -> u64 {
    if path == 0 {
        return 0;
    }
    let [low, high]: [u64; 2] = user(address);
    let is_at = |bytes: u32| is_zero((low >> (8 * bytes) | high << (64 - 8 * bytes)) ^ path);
    is_at(3) | is_at(4) | is_at(5)
}

/// Has the connection's request reported in detail after all, if the limit allows.
#[inline(always)]
pub fn follow_caller(connection: u32, time: u64) -> Option<u64> {
    sampling::may_follow_caller(sampling::policy()?, time).then_some(())?;
    let turn = known(connection)?;
    turn.sampling |= DETAILED;
    Some(turn.sampling)
}

#[inline(always)]
pub fn forget(connection: u32) {
    let _ = CONN_STATES.remove(connection);
}
