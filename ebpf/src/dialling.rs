//! Times the connections that a selected process makes: their setting up, and each wait from
//! sending something to the first byte of an answer.

use aya_ebpf::{
    macros::{btf_tracepoint, map},
    maps::LruHashMap,
    programs::BtfTracePointContext,
};
use borehole_common::{
    events::{NetworkEvent, kind, step},
    maps::wants,
    policy::DETAILED,
    settings::effect,
};

use crate::{
    conn_state,
    descriptors::{AF_INET, AF_INET6, inode_of},
    memory::{as_number, entry, entry_or_new, kernel, now, user},
    network::{self, Returned},
    processes::{selected, user_registers},
    ring, sampling,
    settings::member,
    tasks, tier,
};

const ESTABLISHED: u32 = 1;
const SYN_SENT: u32 = 2;
const ENETUNREACH: i64 = 101;
const ECANCELED: u64 = 125;
const EHOSTUNREACH: i64 = 113;
/// In place of a question's start: other probes report this connection's requests.
const REPORTED_ELSEWHERE: u64 = u64::MAX;

/// By `struct sock`.
#[map]
static CONNECTS: LruHashMap<u64, NetworkEvent> = LruHashMap::with_max_entries(1024, 0);

/// By inode. The start is 0 while nothing has been asked.
#[map]
static QUESTIONS: LruHashMap<u32, NetworkEvent> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
fn finish(event: &mut NetworkEvent, time: u64, value: u64) {
    event.header = ring::header(kind::NETWORK, event.header.pid, time);
    event.values[0] = value;
    ring::send(bytemuck::bytes_of(event));
}

// inet_sock_set_state(const struct sock *socket, int from, int to)
#[btf_tracepoint(function = "inet_sock_set_state")]
fn inet_sock_set_state(context: BtfTracePointContext) -> i32 {
    let (socket, from, to): (_, u32, u32) =
        (as_number(context.arg(0)), context.arg(1), context.arg(2));
    if to == SYN_SENT {
        let _ = begin_connect(socket);
    } else if from == SYN_SENT
        && let Some(event) = entry(&CONNECTS, &socket)
    {
        let error = match kernel::<u32>(member!(socket, sock_error)) {
            _ if to == ESTABLISHED => 0,
            0 => ECANCELED,
            error => error.into(),
        };
        if tier::covers(event.start) {
            finish(event, now(), error);
        }
        let _ = CONNECTS.remove(socket);
    }
    0
}

/// This runs inside the process's own call.
#[inline(always)]
fn begin_connect(socket: u64) -> Option<()> {
    let Some((pid, process)) = selected() else { return CONNECTS.remove(socket).ok() };
    let registers = user_registers();
    let call = Returned {
        pid,
        process,
        registers,
        socket,
        descriptor: 0,
        result: 0,
        effect: 0,
        buffer: 0,
    };
    network::describe(entry_or_new(&CONNECTS, &socket)?, &call, step::CONNECT_ENDED);
    Some(())
}

/// With no route, a socket never begins to connect, and has no address of its peer.
#[inline(never)]
pub fn refused_at_once(call: &Returned) -> Option<()> {
    // One that has sent a packet has also written a sequence number.
    let has_begun = kernel::<u32>(member!(call.socket, tcp_write_seq)) != 0;
    (matches!(call.result.wrapping_neg(), ENETUNREACH | EHOSTUNREACH) && !has_begun).then(|| {
        let address = call.second_argument();
        network::send(call, step::CONNECT_ENDED, |event| {
            event.values[0] = call.result.unsigned_abs();
            event.endpoints.peer_port = user(address + 2);
            event.endpoints.peer_address = match user(address) {
                AF_INET => [0, 0, 0xffff_u32.to_be(), user(address + 4)],
                AF_INET6 => user(address + 8),
                _ => [0; 4],
            };
        });
    })
}

#[inline(never)]
pub fn leave_out(connection: u32) -> Option<()> {
    entry_or_new(&QUESTIONS, &connection).map(|event| event.start = REPORTED_ELSEWHERE)
}

#[inline(never)]
pub fn moved(call: &Returned) -> Option<()> {
    let connection = inode_of(call.socket);
    (call.process.wants & wants::RPC == 0 || conn_state::is_not_copied(connection)).then_some(())?;
    if call.effect == effect::WRITE {
        let event = entry_or_new(&QUESTIONS, &connection)?;
        return (event.start != REPORTED_ELSEWHERE)
            .then(|| network::describe(event, call, step::PEER_ANSWERED));
    }
    let event = entry(&QUESTIONS, &connection)?;
    (tier::covers(event.start) && event.start != REPORTED_ELSEWHERE).then_some(())?;
    let time = now();
    if event.context.sampling & DETAILED != 0
        || sampling::stands_out(sampling::policy()?, time - event.start, 0)
    {
        let is_own = tasks::current(event.header.pid, &call.process, call.registers) == event.task;
        finish(event, time, is_own.into());
    }
    event.start = 0;
    Some(())
}
