//! Reads typed events from the records in the kernel program's ring buffer.

use std::{
    mem::offset_of,
    net::{Ipv6Addr, SocketAddr},
};

use borehole_common::{
    events::{self as raw, action, kind},
    hooks,
};
use bytemuck::Pod;

use super::{
    BlockRequest, Body, CallId, Content, CpuSample, Event, FileCall, FunctionCall, GridCall,
    GrpcStream, SamplingDecision, SocketAction, SocketCall, Spawn, Stack, UprobeEvent, network,
    schedule,
};
use crate::{syscalls, time::KernelTime};

/// The values that differ between kernels, and that records cannot be read without.
#[derive(Clone, Copy, Default)]
pub struct KernelConstants {
    /// The flag of a block request that flushes the drive's cache first.
    pub preflush_mask: u32,
    /// The length of a jiffy.
    pub tick_nanoseconds: u64,
}

pub(super) fn split<T: Pod>(record: &[u8]) -> Option<(T, &[u8])> {
    let (head, tail) = record.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(head), tail))
}

pub fn decode(record: &[u8], kernel: KernelConstants) -> Option<Event<'_>> {
    let (header, _) = split::<raw::Header>(record)?;
    let body = match header.kind {
        kind::SOCKET => Body::Socket(socket(record)?),
        kind::FILE => Body::File(file(record)?),
        kind::CONTENT => Body::Content(content(record)?),
        kind::DATABASE_KEY => Body::DatabaseKey(content(record)?),
        kind::SPAWN => Body::Spawn(spawn(record)?),
        kind::BLOCK => Body::Block(block(record, kernel)?),
        kind::FUNCTION => Body::Function(function(record)?),
        kind::GOROUTINE | kind::THREAD => Body::Schedule(schedule::decode(record)?),
        kind::PAUSE => Body::Pause(schedule::decode(record)?.asleep_since),
        kind::NETWORK => Body::Network(network::decode(record, kernel)?),
        kind::CPU_SAMPLE => Body::CpuSample(cpu_sample(record)?),
        _ => return None,
    };
    let time = KernelTime(header.time);
    Some(Event { pid: header.pid, time, lost_before: header.ring_losses, body })
}

/// Text that ends with a NUL, or with its buffer.
pub fn text_in(buffer: &[u8]) -> String {
    String::from_utf8_lossy(&buffer[..memchr::memchr(0, buffer).unwrap_or(buffer.len())]).into()
}

fn address(words: [u32; 4], port: u16) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>(words)).to_canonical(), port)
}

pub(super) fn peer(endpoints: raw::Endpoints) -> SocketAddr {
    address(endpoints.peer_address, u16::from_be_bytes(endpoints.peer_port))
}

fn function(record: &[u8]) -> Option<FunctionCall<'_>> {
    let (event, _) = split::<raw::FunctionEvent>(record)?;
    let part = |start: usize, length: u64| record[start..].get(..usize::try_from(length).ok()?);
    let text = part(offset_of!(raw::FunctionEvent, text), event.text_length)?;
    let set = (event.cookie >> 32) as u32;
    let (ids, handler, size) = (event.ids, event.value as u8, event.value >> 8);
    let grid = GridCall { ids, handler, size, other: text };
    let (own, other) =
        (address(event.endpoints.local_address, event.endpoints.local_port), peer(event.endpoints));
    let stream =
        |client, server| GrpcStream { address: ids[0], id: ids[1], method: text, client, server };
    let uprobe = match event.cookie as u32 {
        hooks::ENTERED | hooks::NAMED_ENTERED | hooks::UNIT_ENTERED => {
            UprobeEvent::Entered { set, argument: text }
        }
        hooks::RETURNED => UprobeEvent::Returned { set },
        hooks::REQUEST_SENT => {
            let method =
                part(offset_of!(raw::FunctionEvent, value) + 1, (event.value & 0xff).min(7))?;
            UprobeEvent::RequestSent { method, host: text }
        }
        hooks::REQUEST_CONNECTED => UprobeEvent::RequestConnected {
            connection: event.value as u32,
            local_port: event.endpoints.local_port,
            peer: peer(event.endpoints),
        },
        hooks::REQUEST_ANSWERED => UprobeEvent::RequestAnswered {
            status: event.value.try_into().ok().filter(|status| *status != 0),
        },
        hooks::STREAM_STARTED => UprobeEvent::StreamStarted,
        hooks::CALL_QUEUED => UprobeEvent::CallQueued(grid),
        hooks::CALL_AWAITED => UprobeEvent::CallAwaited(grid),
        hooks::CALL_ANSWERED | hooks::STREAM_ANSWERED => {
            UprobeEvent::CallAnswered { size, error: (event.value & 1 != 0).then_some(text) }
        }
        hooks::CALL_RECEIVED => UprobeEvent::CallReceived(grid),
        hooks::CALL_SERVED => UprobeEvent::CallServed,
        hooks::GRPC_OPENED => UprobeEvent::GrpcOpened(stream(own, other)),
        hooks::GRPC_CLOSED => UprobeEvent::GrpcClosed { address: ids[0], code: event.value },
        hooks::GRPC_RECEIVED => UprobeEvent::GrpcReceived(stream(other, own)),
        _ => return None,
    };
    let stack =
        Stack(part(offset_of!(raw::FunctionEvent, stack), event.stack_length)?.as_chunks().0);
    Some(FunctionCall { task: event.task, context: event.context, stack, uprobe })
}

fn socket(record: &[u8]) -> Option<SocketCall<'_>> {
    let (event, data) = split::<raw::SocketEvent>(record)?;
    Some(SocketCall {
        task: event.task,
        sampling: SamplingDecision(event.sampling),
        connection: event.connection,
        peer: peer(event.endpoints),
        local: address(event.endpoints.local_address, event.endpoints.local_port),
        action: match event.action {
            action::RECEIVED => SocketAction::Received,
            action::SENT => SocketAction::Sent,
            action::END_OF_INPUT => SocketAction::EndOfInput,
            action::FAILED => SocketAction::Failed,
            action::CLOSED => SocketAction::Closed,
            _ => return None,
        },
        dialled: event.dialled != 0,
        starts_call: event.continued == 0,
        encrypted: event.encrypted != 0,
        waiting_since: (event.waiting_since != 0).then_some(KernelTime(event.waiting_since)),
        arrived: (event.arrived != 0 && event.action == action::RECEIVED)
            .then_some(KernelTime(event.arrived)),
        read_at: event.read_at,
        write_at: event.write_at,
        length: event.length,
        data: Some(data).filter(|data| data.len() <= event.length as usize)?,
    })
}

fn content(record: &[u8]) -> Option<Content<'_>> {
    let (event, data) = split::<raw::SocketEvent>(record)?;
    Some(Content { thread: event.connection, starts_call: event.continued == 0, data })
}

fn file(record: &[u8]) -> Option<FileCall<'_>> {
    let (event, tail) = split::<raw::FileEvent>(record)?;
    let (first, tail) = tail.split_at_checked(event.path_lengths[0] as usize)?;
    let (second, stack) = tail.split_at_checked(event.path_lengths[1] as usize)?;
    let call = syscalls::by_number(event.number)?;
    let (first_cut, second_cut) = (event.cut_paths & 1 != 0, event.cut_paths & 2 != 0);
    let second = (!second.is_empty()).then(|| join_path(second, second_cut));
    // A copy from a socket has only its second path. Otherwise no pieces mean the root directory.
    let (path, destination) = match (first.is_empty(), second) {
        (true, Some(second)) => (Some(second), None),
        (true, None) if first_cut => (None, None),
        (_, second) => (Some(join_path(first, first_cut)), second),
    };
    Some(FileCall {
        id: CallId { thread: event.thread, start: KernelTime(event.start) },
        task: event.task,
        context: event.context,
        call,
        result: event.result,
        position: event.position,
        path,
        destination,
        path_cut: first_cut || second_cut,
        block_requests: event.bios,
        stack: Stack(stack.as_chunks().0),
    })
}

/// Joins pieces that come last first. `..` stays: past a symbolic link it cannot be undone.
fn join_path(pieces: &[u8], cut: bool) -> String {
    let (mut path, mut rest) = (Vec::with_capacity(pieces.len() + 1), pieces);
    while !rest.is_empty() {
        let split = memchr::memrchr(0, rest);
        let (piece, mut start) = (&rest[split.map_or(0, |at| at + 1)..], 0);
        rest = &rest[..split.unwrap_or(0)];
        for end in memchr::memchr_iter(b'/', piece).chain([piece.len()]) {
            let name = &piece[std::mem::replace(&mut start, end + 1)..end];
            if !matches!(name, b"" | b".") {
                if !(cut && path.is_empty()) {
                    path.push(b'/');
                }
                path.extend_from_slice(name);
            }
        }
    }
    if path.is_empty() && !cut {
        path.push(b'/');
    }
    String::from_utf8(path).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}

fn spawn(record: &[u8]) -> Option<Spawn<'_>> {
    let (event, stack) = split::<raw::SpawnEvent>(record)?;
    let stack = Stack(stack.as_chunks().0);
    Some(Spawn { parent: event.parent, child: event.child, context: event.context, stack })
}

fn cpu_sample(record: &[u8]) -> Option<CpuSample<'_>> {
    let (event, _) = split::<raw::CpuSampleEvent>(record)?;
    let frames = &record[offset_of!(raw::CpuSampleEvent, stack)..];
    let stack = Stack(frames.get(..usize::try_from(event.stack_length).ok()?)?.as_chunks().0);
    Some(CpuSample { task: event.task, parent_goid: event.parent_goid, stack })
}

pub fn block(record: &[u8], kernel: KernelConstants) -> Option<BlockRequest> {
    let (event, _) = split::<raw::BlockEvent>(record)?;
    Some(BlockRequest {
        call: CallId { thread: event.thread, start: KernelTime(event.call_start) },
        queued: KernelTime(event.queued),
        issued: (event.issued >= event.queued).then_some(KernelTime(event.issued)),
        span_name: match event.operation & 0xff {
            0 => "disk.read",
            1 if event.bytes == 0 && event.operation & kernel.preflush_mask != 0 => "disk.flush",
            1 => "disk.write",
            2 => "disk.flush",
            3 => "disk.discard",
            _ => "disk.other",
        },
        bytes: event.bytes,
        failed: event.status != 0,
        device: text_in(&event.device),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn paths_are_absolute_unless_they_were_cut() {
        assert_eq!(join_path(b"./a//b/\0d1\0mnt\0", false), "/mnt/d1/a/b");
        assert_eq!(join_path(b"/mnt/d1/../x\0", false), "/mnt/d1/../x");
        assert_eq!(join_path(b"", false), "/");
        assert_eq!(join_path(b"b\0a\0", true), "a/b");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_record_never_claims_more_than_it_holds(kind in 0..13u32, tail in prop::collection::vec(0..3u8, 0..900)) {
            let record = [&kind.to_ne_bytes()[..], &tail].concat();
            match decode(&record, KernelConstants::default()).map(|event| event.body) {
                Some(Body::Socket(call)) => prop_assert!(call.data.len() <= call.length as usize),
                Some(Body::File(call)) => prop_assert!(call.stack.0.len() * 8 < record.len()),
                Some(Body::Spawn(spawn)) => prop_assert!(spawn.stack.0.len() * 8 < record.len()),
                Some(Body::Block(request)) => prop_assert!(request.device.len() <= 3 * 32),
                Some(Body::Function(call)) => prop_assert!(call.stack.0.len() * 8 < record.len()),
                Some(Body::Content(it) | Body::DatabaseKey(it)) => prop_assert!(it.data.len() < record.len()),
                Some(Body::Schedule(it)) => prop_assert!(it.stack.0.len() * 8 < record.len()),
                Some(Body::Network(it)) => prop_assert!(it.peer.port() < 0x300),
                Some(Body::CpuSample(it)) => prop_assert!(it.stack.0.len() * 8 < record.len()),
                Some(Body::Pause(_)) | None => {}
            }
        }
    }
}
