//! Reports the plain text that a TLS library has read or written, as if the socket had moved it.
//! Every probe is on an instruction of the library. None changes a return address.

use aya_ebpf::{
    EbpfContext,
    macros::{map, uprobe},
    maps::LruHashMap,
    programs::ProbeContext,
};
use borehole_common::{
    hooks,
    maps::{Call, TaskKey, loss, wants},
};
use bytemuck::{Pod, Zeroable};

use crate::{
    calls::{self, Workspace},
    conn_state,
    descriptors::{Descriptor, classify},
    go_values,
    memory::{cookie, entry, kernel, now, user},
    memory_bio,
    preemption::forbid_private_stack,
    processes::selected,
    ring,
    settings::setting,
    sockets,
    tasks::{self, key},
};

/// The read or write that a goroutine or thread is in.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LibraryCall {
    pub session: u64,
    pub buffer: u64,
    /// Where it will put the count of bytes, or 0 if it returns that.
    pub count: u64,
}

#[map]
static LIBRARY_CALLS: LruHashMap<TaskKey, LibraryCall> = LruHashMap::with_max_entries(16_384, 0);

/// The socket of a session of OpenSSL, or of a decrypter of rustls.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Session {
    pub descriptor: u32,
    pub inode: u32,
}

impl Session {
    /// As [`aim`] does. A session that was freed can leave its address to one on another socket.
    #[inline(always)]
    pub fn aim(self, call: &mut Call, buffer: u64, length: u32) -> u32 {
        let length = aim(call, self.descriptor.into(), buffer, length);
        if call.connection == self.inode { length } else { 0 }
    }
}

/// By address. OpenSSL's structs differ by version, so a session's socket is learnt from
/// `SSL_set_fd`, from the system calls that the session makes, or by [`memory_bio`].
#[map]
pub static SESSIONS: LruHashMap<TaskKey, Session> = LruHashMap::with_max_entries(32_768, 0);

#[inline(always)]
pub fn note_call(call: &Call, entered: LibraryCall) -> Option<()> {
    LIBRARY_CALLS.insert(key(call.pid, call.task.slot), entered, 0).ok()
}

#[inline(always)]
pub fn take_call(call: &Call) -> Option<LibraryCall> {
    // SAFETY: RCU keeps the entry's memory until the program ends, and it is plain numbers.
    let entry = unsafe { *LIBRARY_CALLS.get_ptr(key(call.pid, call.task.slot))? };
    let _ = LIBRARY_CALLS.remove(key(call.pid, call.task.slot));
    Some(entry)
}

/// For a system call on a socket, in a process that has OpenSSL.
#[inline(never)]
pub fn note_socket(call: &Call) {
    if let Some(outer) = LIBRARY_CALLS.get_ptr(key(call.pid, call.task.slot)) {
        // SAFETY: as in `take_call`.
        let session = key(call.pid, unsafe { (*outer).session });
        let _ = SESSIONS.insert(
            session,
            Session { descriptor: call.arguments[0] as u32, inode: call.connection },
            0,
        );
    } else if call.wants & wants::RPC != 0 {
        memory_bio::note_call(call);
    }
}

// At the entry of SSL_read(ssl, buffer, size), its kin, or SSL_set_fd(ssl, descriptor)
#[uprobe]
fn tls_entered(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let Some((pid, process)) = selected() else { return 0 };
    let (registers, cookie) = (probe.as_ptr() as u64, cookie(&probe));
    let argument = |index: usize| kernel::<u64>(registers + setting!(registers.c_arguments[index]));
    let [session, second] = [argument(0), argument(1)];
    if cookie as u32 == hooks::OPENSSL_GIVEN_SOCKET {
        let inode = match classify(second) {
            Descriptor::Connection { inode, dialled: false, .. } => inode,
            _ => 0,
        };
        let _ = SESSIONS.insert(key(pid, session), Session { descriptor: second as u32, inode }, 0);
    } else {
        let count = match cookie >> 32 {
            3 => argument(3),
            4 => argument(4),
            _ => 0,
        };
        let _ = LIBRARY_CALLS.insert(
            key(pid, tasks::current(pid, &process, registers).slot),
            LibraryCall { session, buffer: second, count },
            0,
        );
    }
    0
}

// At a return of crypto/tls.(*Conn).Read or Write, or of SSL_read, SSL_write or their kin; and at
// the entry of that Write
#[uprobe]
fn tls_transferred(probe: ProbeContext) -> u32 {
    forbid_private_stack(&probe);
    let _ = report(&probe);
    0
}

#[inline(always)]
fn report(probe: &ProbeContext) -> Option<()> {
    let (pid, process) = selected()?;
    let (registers, hook) = (probe.as_ptr() as u64, cookie(probe) as u32);
    let (call, workspace) = calls::scratch()?;
    (call.pid, call.wants) = (pid, process.wants & wants::RPC);
    (call.task, call.context) = tasks::current_with_context(pid, &process, registers);
    call.sends =
        matches!(hook, hooks::GO_TLS_WRITING | hooks::GO_TLS_WROTE | hooks::OPENSSL_WROTE).into();
    let length = match hook {
        hooks::GO_TLS_WRITING => go_write_began(call, registers),
        hooks::GO_TLS_READ | hooks::GO_TLS_WROTE => go_transfer(call, registers),
        _ => openssl_transfer(call, registers),
    };
    begin_report(call, workspace, length)?;
    sockets::finish(call, workspace);
    sockets::flush(&mut workspace.socket);
    Some(())
}

/// Makes `call` a socket call that has just moved this much plain text, unless that is none.
#[inline(always)]
pub fn begin_report(call: &mut Call, workspace: &mut Workspace, length: u32) -> Option<()> {
    (length != 0).then_some(())?;
    (call.is_plain_text, call.blocks) = (1, 0);
    sockets::note_positions(call);
    sockets::note_endpoints(call, &mut workspace.socket);
    conn_state::place_plain_text(call, length)?;
    (call.end, call.result) = (now(), length.into());
    call.start = call.end;
    Some(())
}

/// With HTTP/2, a write is reported as it begins. Once the client has its answer and leaves, another
/// goroutine can close the socket before the write has returned. Any other write waits for its result.
#[inline(never)]
fn go_write_began(call: &mut Call, registers: u64) -> u32 {
    let ([session, buffer], length) =
        (go_values::words(registers), go_values::argument(registers, 2));
    let Some(layout) = go_values::layout_of(call.pid) else { return 0 };
    let descriptor = go_values::descriptor_under(layout, session);
    let length = aim(call, descriptor as u64, buffer, length as u32);
    if length != 0 && conn_state::is_http2(call.connection) {
        return length;
    }
    note_call(call, LibraryCall { session, buffer, count: 0 });
    0
}

/// Points `call` at the socket and the buffer, and returns how many bytes are to be reported.
#[inline(never)]
fn go_transfer(call: &mut Call, registers: u64) -> u32 {
    let [connection, buffer]: [u64; 2] = match call.sends {
        // The agent has checked that a read keeps its arguments in their places on the stack.
        0 => user(kernel::<u64>(registers + setting!(registers.stack_pointer)) + 8),
        _ => take_call(call).map_or([0; 2], |write| [write.session, write.buffer]),
    };
    let [length, _] = go_values::words(registers);
    let Some(layout) = go_values::layout_of(call.pid).filter(|_| length as i32 > 0 && buffer != 0)
    else {
        return 0;
    };
    let descriptor = go_values::descriptor_under(layout, connection);
    if descriptor < 0 {
        ring::count_loss(loss::TLS_UNPLACED);
    }
    aim(call, descriptor as u64, buffer, length as u32)
}

#[inline(never)]
fn openssl_transfer(call: &mut Call, registers: u64) -> u32 {
    let Some(LibraryCall { session, buffer, count }) = take_call(call) else { return 0 };
    let result = go_values::argument(registers, 0) as i32;
    if call.sends == 0
        && call.wants != 0
        && let Some([descriptor, inode]) = memory_bio::socket_of(session, result)
    {
        let _ = SESSIONS.insert(key(call.pid, session), Session { descriptor, inode }, 0);
    }
    if result <= 0 {
        return 0;
    }
    let Some(socket) = entry(&SESSIONS, &key(call.pid, session)) else {
        ring::count_loss(loss::TLS_UNPLACED);
        return 0;
    };
    socket.aim(call, buffer, if count == 0 { result as u32 } else { user(count) })
}

/// Points `call` at a connection and a buffer. Returns `length`, or 0 if the connection is not reported.
#[inline(always)]
pub fn aim(call: &mut Call, descriptor: u64, buffer: u64, length: u32) -> u32 {
    let Descriptor::Connection { socket, inode, dialled, .. } = classify(descriptor) else {
        return 0;
    };
    if dialled && call.wants & wants::RPC == 0 && !conn_state::is_followed(inode) {
        return 0;
    }
    call.dialled = dialled.into();
    (call.socket, call.connection, call.arguments[1]) = (socket, inode, buffer);
    length
}
