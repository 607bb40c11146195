//! Plays any bytes as a server's traffic, through to the encoded spans. An input is a script of
//! steps, each an action byte and its data, so that cuts, gaps and pauses are searched too.

use borehole_common::{events as raw, hooks};
use borehole_model::span::Incomplete;
use borehole_protocol::testing::{frames as grpc, *};
use bytemuck::Zeroable;

use super::*;

const BETWEEN_STEPS: &[u8] = b"\xf5\xf5";

/// The low bits of an action.
const READ: u8 = 0;
const WRITE: u8 = 1;
const SECOND_CONNECTION: u8 = 2;
const DIALS: u8 = 4;
const TLS: u8 = 8;
/// Its high bits.
const LOST: u8 = 0x10;
const PARTLY_COPIED: u8 = 0x20;
const CONTINUED: u8 = 0x30;
const ENDS: u8 = 0x40;
const PAUSE: u8 = 0x50;
const JOURNAL: u8 = 0x60;
const PROBE: u8 = 0x70;

pub fn to_minio(script: &[u8]) -> Vec<Trace> {
    Scene::of_minio().play(script)
}

pub fn to_ozone(script: &[u8]) -> Vec<Trace> {
    Scene::of_ozone().play(script)
}

impl Scene {
    fn play(mut self, script: &[u8]) -> Vec<Trace> {
        let (mut traces, mut start) = (Vec::new(), 0);
        for end in memchr::memmem::find_iter(script, BETWEEN_STEPS).chain([script.len()]) {
            let step = &script[std::mem::replace(&mut start, end + BETWEEN_STEPS.len())..end];
            let Some((&action, data)) = step.split_first() else { continue };
            match action & 0xf0 {
                PAUSE => traces.extend(self.after(100 << (action & 15), &[])),
                JOURNAL => self.write_journal(action, data),
                PROBE => _ = self.pass_probe(action, data),
                _ => self.move_bytes(action, data),
            }
        }
        traces.extend(self.after(1000, &[]));
        let now = Moment { kernel: KernelTime(self.now), unix_nanos: self.now };
        traces.extend(self.assembler.remove_server(1, Incomplete::ServerExited, now));
        let quotas = &self.assembler.quotas;
        assert_eq!(
            [quotas.open_traces.get(), quotas.connections.get(), quotas.connection_memory.get()],
            [0; 3]
        );
        traces
    }

    fn move_bytes(&mut self, action: u8, data: &[u8]) {
        let (kind, dialled) = (action & 0xf0, action & DIALS != 0);
        let connection = 1 + u32::from(action & SECOND_CONNECTION) + u32::from(dialled) * DIALLED;
        let (how, data) = match (kind, action & WRITE != 0) {
            (ENDS, true) => (SocketAction::Closed, &[][..]),
            (ENDS, false) => (SocketAction::EndOfInput, &[][..]),
            (_, true) => (SocketAction::Sent, data),
            (_, false) => (SocketAction::Received, data),
        };
        let unseen = if kind == PARTLY_COPIED { 1 << (data.len() % 31) } else { 0 };
        let length = data.len() as u32 + unseen;
        let (read, written) = self.positions.entry(connection).or_insert((u32::MAX - 40, 7));
        let (read_at, write_at) = (*read, *written);
        let position = if how == SocketAction::Sent { written } else { read };
        *position = position.wrapping_add(length);
        if kind == LOST {
            self.lost += 1;
            return;
        }
        self.feed(Body::Socket(SocketCall {
            task: Task { slot: 1, goid: 1 },
            sampling: SamplingDecision(self.sampling),
            connection,
            peer: ([127, 0, 0, 1], 2).into(),
            local: ([127, 0, 0, 1], 1).into(),
            action: how,
            starts_call: kind != CONTINUED,
            encrypted: action & TLS != 0,
            dialled,
            waiting_since: None,
            arrived: None,
            read_at,
            write_at,
            length,
            data,
        }));
    }

    fn write_journal(&mut self, action: u8, data: &[u8]) {
        let path = ["/r/log_inprogress_0", "/om.db/000001.log", "/c/7.block"][action as usize % 3];
        let worker = Actor(Task { slot: 2, goid: 0 }, Context::NONE);
        self.feed(Body::Content(Content { thread: 1, starts_call: true, data }));
        self.write(worker, &[], path);
        self.call(worker, &[], libc::SYS_fdatasync, path);
    }

    /// The values in a probe's record are read from the server's memory, so they can be anything.
    fn pass_probe(&mut self, action: u8, data: &[u8]) -> Option<()> {
        let (&[hook, stream, call], rest) = data.split_first_chunk()?;
        let (value, text) = rest.split_first_chunk()?;
        let mut event = raw::FunctionEvent::zeroed();
        let text = &text[..text.len().min(event.text.len())];
        event.header.kind = raw::kind::FUNCTION;
        event.task = Task { slot: 1 + u64::from(action & 7), goid: 1 };
        let connection = if action & 8 == 0 { Context::SERVES_CALL } else { 1 };
        let read_to = self.positions.get(&connection).map_or(0, |(read, _)| *read);
        event.context = Context {
            connection,
            read_to,
            stream: stream.into(),
            branched: 0,
            sampling: self.sampling,
        };
        (event.cookie, event.value) = (hook.into(), u64::from_le_bytes(*value));
        (event.ids, event.text_length) = ([1, 2, call.into()], text.len() as u64);
        event.text[..text.len()].copy_from_slice(text);
        self.feed(decode(bytemuck::bytes_of(&event), KernelConstants::default())?.body);
        Some(())
    }
}

fn script(steps: &[(u8, &[u8])]) -> Vec<u8> {
    let steps = steps.iter().map(|(action, data)| [&[*action], *data].concat());
    steps.collect::<Vec<_>>().join(BETWEEN_STEPS)
}

const NO_KEY: &[u8] = b"<Error><Code>NoSuchKey</Code><RequestId>1</RequestId></Error>";

pub fn http_seeds() -> Vec<Vec<u8>> {
    let upload = b"PUT /b/a%20k?partNumber=1&uploadId=u HTTP/1.1\r\nHost: b.example:9000\r\n\
        Authorization: AWS4-HMAC-SHA256 Credential=id/1/r/s3/aws4_request, Signature=00ff\r\n\
        traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01\r\n\
        tracestate: ot=th:8;rv:00000000000001\r\nExpect: 100-continue\r\n\
        X-Amz-Decoded-Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n";
    let download = b"GET /b/k?X-Amz-Credential=id%2F1&versionId=2 HTTP/1.1\r\nRange: bytes=0-9\r\nX-Forwarded-For: ::1, 10.0.0.1:2\r\n\
        b3: 80f198ee56343ba864fe8b2a57d3eff7-e457b5a2e4d86bd1-1\r\nUser-Agent: a\r\n\r\n";
    let done = b"HTTP/1.1 200 OK\r\nX-Amz-Request-Id: 1\r\nContent-Length: 2\r\n\r\nok";
    let copy = b"PUT /b/k HTTP/1.1\r\nx-amz-copy-source: /c/d\r\nAuthorization: AWS id:s\r\n\
        Content-Length: 4\r\n\r\nbodyHEAD /b?list-type=2&prefix=p HTTP/1.0\r\n\r\n";
    let table = b"POST /_iceberg/v1/w/namespaces/n/tables/t HTTP/1.1\r\n\r\n";
    let upgrade =
        b"GET /minio/grid/v1 HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    vec![
        script(&[
            (READ, upload),
            (WRITE, b"HTTP/1.1 100 Continue\r\n\r\n"),
            (READ, b"3;x=1\r\nabc\r\n0\r\nsum: 1\r\n\r\n"),
            (WRITE, done),
        ]),
        script(&[
            (READ | TLS, download),
            (WRITE | TLS, b"HTTP/1.1 404 Not Found\r\nContent-Length: 61\r\n\r\n"),
            (WRITE | TLS | CONTINUED, NO_KEY),
            (ENDS | WRITE, b""),
        ]),
        script(&[
            (READ, copy),
            (WRITE | PARTLY_COPIED, done),
            (READ | LOST, table),
            (PAUSE | 9, b""),
        ]),
        script(&[
            (READ, table),
            (WRITE, done),
            (READ, upgrade),
            (WRITE, b"HTTP/1.1 101 S\r\n\r\n"),
        ]),
    ]
}

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub fn http2_seeds() -> Vec<Vec<u8>> {
    let mut encoder = loona_hpack::Encoder::new();
    let fields =
        [(":method", "PUT"), (":path", "/b/k?tagging"), (":authority", "h"), ("range", "1")];
    let mut request = || encoder.encode(fields.map(|(name, it)| (name.as_bytes(), it.as_bytes())));
    let (first, second) = (request(), request());
    let opening = [PREFACE, &frame(4, 0, 0, &[0, 1, 0, 0, 0x20, 0])].concat();
    // A resized table, and a path of "/" in Huffman's code.
    let coded = b"\x3f\xe1\x1f\x82\x44\x81\x63";
    let padded = [&[2, 0, 0, 0, 0, 1][..], &second, &[0, 0]].concat();
    let steps: [(u8, &[u8]); 11] = [
        (READ, &opening),
        (WRITE, &frame(4, 0, 0, &[])),
        (READ, &[frame(1, 0, 1, &first[..5]), frame(9, 4, 1, &first[5..])].concat()),
        (READ, &frame(0, 1, 1, b"body")),
        (READ, &frame(1, 0x2d, 3, &padded)),
        (WRITE, &[headers(1, 0, &[(":status", "404")]), frame(0, 1, 1, NO_KEY)].concat()),
        (READ, &frame(1, 5, 5, coded)),
        (WRITE, &frame(1, 5, 5, b"\x88")),
        (READ, &frame(3, 0, 3, &[0, 0, 0, 8])),
        (WRITE, &frame(7, 0, 0, &[0; 8])),
        (ENDS | WRITE, b""),
    ];
    let steps = steps.map(|(action, data)| (action | TLS, data));
    vec![script(&steps), script(&steps[2..])]
}

pub fn hadoop_seeds() -> Vec<Vec<u8>> {
    let call = om_call(1, &om_request(31, "k"));
    let exchange = |side| {
        script(&[
            (side, b"hrpc\x09\0\0"),
            (side, &call[..4]),
            (side, &call[4..]),
            (JOURNAL | 1, b"#TRANSACTIONINFO\x031#5"),
            (side ^ WRITE, &om_reply(1, 1, 7)),
        ])
    };
    let sealed = b"\x17\x03\x03\x00\x01x";
    vec![
        exchange(READ),
        exchange(DIALS | WRITE),
        script(&[(DIALS | WRITE, sealed), (DIALS, sealed)]),
    ]
}

pub fn grpc_seeds() -> Vec<Vec<u8>> {
    let opening = |path| {
        [PREFACE, &headers(3, 0, &[(":path", path), ("content-type", "application/grpc")])].concat()
    };
    let exchange = |side, path, request: Vec<u8>| {
        script(&[
            (side, &opening(path)),
            (side, &grpc(3, &[request])),
            (JOURNAL, &log_record(&log_entry(7, 0, 4, b""))),
            (JOURNAL | 2, b"data"),
            (side ^ WRITE, &grpc(3, &[ordered_reply(1, 1)])),
            (side ^ WRITE, &headers(3, 1, &[("grpc-status", "14")])),
        ])
    };
    let (ordered, write) =
        ("/ratis.grpc.RaftClientProtocolService/ordered", ordered_write(1, 7, 0, b"data"));
    let entries = append(1, &[log_entry(7, 0, 4, b"data")]);
    let [requests, replies] = data_stream(20);
    vec![
        exchange(READ, ordered, write.clone()),
        exchange(DIALS | WRITE, ordered, write),
        exchange(READ, "/ratis.grpc.RaftServerProtocolService/appendEntries", entries),
        exchange(READ, "/hadoop.ozone.OzoneManagerService/submitRequest", om_request(31, "k")),
        script(&[(READ, &requests), (WRITE, &replies)]),
    ]
}

pub fn grid_seeds() -> Vec<Vec<u8>> {
    let probe = |hook: u32, value: u64, text: &[u8]| {
        [&[hook as u8, 1, 1][..], &value.to_le_bytes(), text].concat()
    };
    let (node, for_request) = (b"http://node2:9000", PROBE | 8);
    let bulk =
        b"POST /minio/storage/d1/v63/cfile?fp=a HTTP/1.1\r\nHost: n:9\r\nX-Minio-Time: 5\r\n\r\n";
    let done = b"HTTP/1.1 204 OK\r\n\r\n";
    vec![
        script(&[
            (PROBE, &probe(hooks::CALL_RECEIVED, 73, node)),
            (PROBE, &probe(hooks::CALL_QUEUED, 1, node)),
            (PROBE | 1, &probe(hooks::CALL_AWAITED, 0, node)),
            (PROBE | 1, &probe(hooks::STREAM_ANSWERED, 1, b"file not found")),
            (PROBE, &probe(hooks::CALL_SERVED, 0, b"")),
        ]),
        script(&[
            (READ, b"PUT /b/k HTTP/1.1\r\n\r\n"),
            (for_request, &probe(hooks::CALL_QUEUED, 0x101, node)),
            (for_request, &probe(hooks::CALL_ANSWERED, 0x900, b"")),
            (
                for_request,
                &probe(hooks::REQUEST_SENT, u64::from_le_bytes(*b"\x04POST\0\0\0"), b"n:9"),
            ),
            (for_request, &probe(hooks::REQUEST_CONNECTED, u64::from(DIALLED) + 1, b"")),
            (DIALS | WRITE, bulk),
            (for_request, &probe(hooks::REQUEST_ANSWERED, 200, b"")),
            (WRITE, done),
        ]),
        script(&[(READ, bulk), (WRITE, done)]),
    ]
}
