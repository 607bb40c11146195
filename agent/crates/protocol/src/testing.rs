//! Builds protobuf, DNS, Hadoop RPC, gRPC and Ratis messages for tests, and the socket calls
//! that carry them.

use borehole_model::event::{SocketAction, SocketCall, Task};
use prost::encoding::encode_varint;

/// A call that moves all of `data`, at the start of an accepted plain-text connection.
pub fn socket_call(action: SocketAction, data: &[u8]) -> SocketCall<'_> {
    SocketCall {
        task: Task { slot: 1, goid: 1 },
        sampling: Default::default(),
        connection: 1,
        peer: ([127, 0, 0, 1], 1).into(),
        local: ([127, 0, 0, 1], 9000).into(),
        action,
        starts_call: true,
        encrypted: false,
        dialled: false,
        waiting_since: None,
        arrived: None,
        read_at: 0,
        write_at: 0,
        length: data.len() as u32,
        data,
    }
}

pub fn number(field: u64, value: u64) -> Vec<u8> {
    let mut out = Vec::new();
    [field << 3, value].into_iter().for_each(|it| encode_varint(it, &mut out));
    out
}

pub fn delimited(content: &[u8]) -> Vec<u8> {
    [&number(0, content.len() as u64)[1..], content].concat()
}

pub fn nested(field: u64, parts: &[&[u8]]) -> Vec<u8> {
    [&number(0, field << 3 | 2)[1..], &delimited(&parts.concat())].concat()
}

/// About `kms.test`. The flags' second byte holds the result.
pub fn datagram(id: u8, flags: [u8; 2]) -> Vec<u8> {
    [&[0, id][..], &flags, &[0, 1, 0, 0, 0, 0, 0, 0], b"\x03kms\x04test\0\0\x01\0\x01"].concat()
}

pub fn sized(parts: &[&[u8]]) -> Vec<u8> {
    [&(parts.concat().len() as u32).to_be_bytes()[..], &parts.concat()].concat()
}

/// A request to the Ozone Manager about a key, with a secret beside it.
pub fn om_request(command: u64, key: &str) -> Vec<u8> {
    let names = [nested(1, &[b"v"]), nested(2, &[b"b"]), nested(3, &[key.as_bytes()])].concat();
    let signed = nested(95, &[&nested(2, &[b"5ec7e7"])]);
    [number(1, command), nested(3, &[b"client"]), nested(31, &[&nested(1, &[&names])]), signed]
        .concat()
}

pub fn om_call(id: u64, request: &[u8]) -> Vec<u8> {
    let header = [number(1, 2), number(2, 0), number(3, id << 1), nested(4, &[&[7; 16]])].concat();
    let protocol = nested(2, &[b"org.apache.hadoop.ozone.om.protocol.OzoneManagerProtocol"]);
    sized(&[
        &delimited(&header),
        &delimited(&[nested(1, &[b"submitRequest"]), protocol].concat()),
        &delimited(request),
    ])
}

/// A reply to CreateKey that grants this block.
pub fn om_reply(id: u64, status: u64, block: u64) -> Vec<u8> {
    let location = nested(2, &[&nested(1, &[&nested(1, &[&number(1, 1), &number(2, block)])])]);
    let reply =
        [number(1, 31), number(5, status), nested(31, &[&nested(2, &[&nested(7, &[&location])])])];
    sized(&[
        &delimited(&[number(1, id), number(2, 0), number(3, 9)].concat()),
        &delimited(&reply.concat()),
    ])
}

pub fn ratis_header(id: u64) -> Vec<u8> {
    let group = nested(3, &[&nested(1, &[&[9; 16]])]);
    nested(
        1,
        &[&nested(1, &[&[8; 16]]), &nested(2, &[b"node"]), &group, &number(4, id), &number(15, 1)],
    )
}

pub fn write_chunk(block: u64, offset: u64, size: usize) -> Vec<u8> {
    let id = nested(1, &[&number(1, 1), &number(2, block)]);
    let chunk = nested(2, &[&number(2, offset), &number(3, size as u64)]);
    [number(1, 12), number(3, 1), nested(4, &[b"node"]), nested(17, &[&id, &chunk])].concat()
}

pub fn ordered_write(id: u64, block: u64, offset: u64, data: &[u8]) -> Vec<u8> {
    let content = nested(1, &[&sized(&[&write_chunk(block, offset, data.len())]), data]);
    [ratis_header(id), nested(2, &[&content]), nested(3, &[])].concat()
}

pub fn ordered_reply(id: u64, result: u64) -> Vec<u8> {
    [ratis_header(id), nested(2, &[&nested(1, &[&number(1, 12), &number(3, result)])])].concat()
}

pub fn log_entry(block: u64, offset: u64, size: usize, data: &[u8]) -> Vec<u8> {
    let inner =
        [nested(1, &[&write_chunk(block, offset, size)]), nested(2, &[&nested(1, &[data])])];
    [number(2, 5), nested(3, &[&inner.concat()])].concat()
}

pub fn log_record(entry: &[u8]) -> Vec<u8> {
    [&delimited(entry)[..], b"sum!"].concat()
}

pub fn vote(id: u64) -> Vec<u8> {
    [ratis_header(id), number(2, 1)].concat()
}

/// A leader always says what its group has committed.
pub fn append(id: u64, entries: &[Vec<u8>]) -> Vec<u8> {
    let entries = entries.iter().map(|entry| nested(4, &[entry]));
    [vote(id)].into_iter().chain(entries).chain([nested(15, &[])]).collect::<Vec<_>>().concat()
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

/// Messages share frames, as they do when a sender has a backlog.
pub fn frames(stream: u32, messages: &[Vec<u8>]) -> Vec<u8> {
    let bytes: Vec<_> = messages.iter().flat_map(|it| [&[0], &sized(&[it])[..]].concat()).collect();
    bytes.chunks(16_384).flat_map(|payload| frame(0, 0, stream, payload)).collect()
}

pub fn headers(stream: u32, flags: u8, fields: &[(&str, &str)]) -> Vec<u8> {
    let literal = |(name, value): &(&str, &str)| {
        [&[0], &delimited(name.as_bytes())[..], &delimited(value.as_bytes())].concat()
    };
    frame(1, 4 | flags, stream, &fields.iter().flat_map(literal).collect::<Vec<_>>())
}

/// A data stream's requests and replies: its opening, some data, and its close.
pub fn data_stream(size: usize) -> [Vec<u8>; 2] {
    let (opening, bulk) = (ordered_write(1, 5, 0, b""), vec![0x0a; size]);
    let closing = [number(2, 1), number(4, size as u64 + 1), nested(6, &[&[1]])].concat();
    let packets = [(Vec::new(), &opening[..]), (number(2, 1), &bulk), (closing, b"end")];
    let header =
        |more: &[u8], length| nested(1, &[&nested(1, &[&[8; 16]]), more, &number(5, length)]);
    let request = |(more, data): &(Vec<u8>, &[u8])| {
        let header = header(more, data.len() as u64);
        [&((header.len() + data.len()) as u64).to_be_bytes()[..], &sized(&[&header]), data].concat()
    };
    let reply = |(more, _): &(Vec<u8>, _)| sized(&[&header(more, 0), &number(3, 1)]);
    [packets.iter().flat_map(request).collect(), packets.iter().flat_map(reply).collect()]
}
