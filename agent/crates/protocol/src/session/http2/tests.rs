use borehole_model::{
    event::{
        SocketAction::{self, Received, Sent},
        SocketCall,
    },
    time::KernelTime,
};
use loona_hpack::Encoder;
use proptest::prelude::*;

use crate::session::{Progress, Session};

const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload]
        .concat()
}

/// Plays the kernel, with another implementation's encoder at each end.
struct Wire {
    session: Option<Session>,
    encoders: [Encoder<'static>; 2],
    at: [u32; 2],
    /// Whether the agent has started.
    is_watched: bool,
    out: Vec<Progress>,
}

impl Wire {
    fn new(is_watched: bool) -> Self {
        let mut wire = Self {
            session: None,
            encoders: Default::default(),
            at: [u32::MAX - 30; 2],
            is_watched,
            out: vec![],
        };
        wire.pass(Received, PREFACE, PREFACE.len());
        wire.pass(Sent, &frame(4, 0, 0, &[]), 9);
        wire
    }

    /// Of a call of `length` bytes, only `data` is copied.
    fn pass(&mut self, action: SocketAction, data: &[u8], length: usize) {
        let [read_at, write_at] = self.at;
        let at = &mut self.at[usize::from(action == Sent)];
        *at = at.wrapping_add(length as u32);
        let call = SocketCall {
            local: ([127, 0, 0, 1], 1).into(),
            encrypted: true,
            read_at,
            write_at,
            length: length as u32,
            ..crate::testing::socket_call(action, data)
        };
        if self.is_watched {
            let session =
                self.session.get_or_insert_with(|| Session::new(&call, 0, Default::default()));
            session.feed(&call, KernelTime(1), 0, &mut self.out);
        }
    }

    fn send(&mut self, action: SocketAction, bytes: &[u8]) {
        self.pass(action, bytes, bytes.len());
    }

    fn block(&mut self, action: SocketAction, fields: &[(&str, &str)]) -> Vec<u8> {
        let fields = fields.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        self.encoders[usize::from(action == Sent)].encode(fields)
    }

    fn ask(&mut self, stream: u32, method: &str, path: &str, more: &[(&str, &str)]) {
        let block = self.block(Received, &[&[(":method", method), (":path", path)], more].concat());
        self.send(Received, &frame(1, END_HEADERS | END_STREAM, stream, &block));
    }

    fn answer(&mut self, stream: u32, status: &str, body: &[u8]) {
        let block = self.block(Sent, &[(":status", status)]);
        self.send(
            Sent,
            &[frame(1, END_HEADERS, stream, &block), frame(0, END_STREAM, stream, body)].concat(),
        );
    }

    fn summary(&self) -> Vec<String> {
        let line = |progress: &Progress| {
            let Progress::Ended(exchange) = progress else { return None };
            let (request, response) = (&exchange.request, exchange.response.as_ref());
            let parts = [
                Some(request.operation.to_owned()),
                request.key.clone(),
                response.map(|it| format!("{} {}/{}", it.status, exchange.request_bytes, it.bytes)),
                response.and_then(|it| it.reply.error_code()),
                exchange.broken.map(|side| format!("{side:?}")),
                exchange.incomplete.map(|it| it.to_string()),
            ];
            Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
        };
        self.out.iter().filter_map(line).collect()
    }
}

#[test]
fn streams_end_in_any_order_and_a_reset_is_the_clients() {
    let mut wire = Wire::new(true);
    [(1, "/b/one"), (3, "/b/two"), (5, "/b/three")]
        .into_iter()
        .for_each(|(stream, path)| wire.ask(stream, "GET", path, &[]));
    wire.ask(7, "POST", "/pkg.Service/Call", &[("content-type", "application/grpc")]);
    wire.answer(3, "404", b"<Error><Code>NoSuchKey</Code></Error>");
    wire.send(Received, &frame(3, 0, 5, &[0, 0, 0, 8]));
    wire.answer(7, "200", b"");
    wire.answer(1, "200", b"meow");
    assert_eq!(
        wire.summary(),
        [
            "s3.GetObject two 404 0/37 NoSuchKey",
            "s3.GetObject three Client",
            "s3.GetObject one 200 0/4"
        ]
    );
}

#[test]
fn a_client_that_leaves_with_the_whole_body_did_not_fail() {
    let mut wire = Wire::new(true);
    for (stream, body) in [(1, "meow"), (3, "me"), (5, "meow")] {
        wire.ask(stream, "GET", &format!("/b/{stream}"), &[]);
        let block = wire.block(Sent, &[(":status", "200"), ("content-length", "4")]);
        wire.send(Sent, &frame(1, END_HEADERS, stream, &block));
        wire.send(Sent, &frame(0, 0, stream, body.as_bytes()));
    }
    [1, 3].into_iter().for_each(|stream| wire.send(Received, &frame(3, 0, stream, &[0, 0, 0, 8])));
    wire.send(SocketAction::EndOfInput, &[]);
    wire.send(SocketAction::Closed, &[]);
    assert_eq!(
        wire.summary(),
        ["s3.GetObject 1 200 0/4", "s3.GetObject 3 200 0/2 Client", "s3.GetObject 5 200 0/4"]
    );
}

#[test]
fn a_header_that_was_indexed_before_the_agent_came_is_not_guessed() {
    let (mut wire, source) = (Wire::new(false), [("x-amz-copy-source", "/b/k")]);
    wire.ask(1, "PUT", "/b/first", &source);
    wire.answer(1, "200", b"");
    wire.is_watched = true;
    wire.ask(3, "PUT", "/b/second", &source);
    wire.answer(3, "200", b"");
    for stream in [5, 7] {
        wire.ask(stream, "GET", "/b/third", &[("x-new", "known")]);
        wire.answer(stream, "200", b"x");
    }
    let whole = "s3.GetObject third 200 0/1";
    assert_eq!(wire.summary(), ["s3.Unknown second 200 0/0 header_table_unknown", whole, whole]);
}

#[test]
fn after_a_gap_no_stale_entry_names_a_request() {
    let mut wire = Wire::new(true);
    wire.ask(1, "GET", "/b/k", &[("x-amz-meta-a", "1")]);
    wire.answer(1, "200", b"");
    wire.is_watched = false;
    wire.ask(3, "PUT", "/b/k", &[("x-amz-copy-source", "/b/j")]);
    wire.is_watched = true;
    wire.ask(5, "PUT", "/b/k", &[("x-amz-copy-source", "/b/j")]);
    wire.answer(5, "200", b"");
    assert_eq!(wire.summary()[1], "s3.Unknown k 200 0/0 header_table_unknown");
    assert!(wire.out.iter().any(|progress| matches!(progress, Progress::LostTrack(_))));
}

#[test]
fn an_upload_that_holds_frames_is_not_taken_for_http_2() {
    let mut wire = Wire::new(false);
    wire.is_watched = true;
    wire.ask(1, "GET", "/b/smuggled", &[]);
    wire.send(Sent, b"HTTP/1.1 204 No Content\r\n\r\n");
    wire.send(Received, b"HEAD /b/real HTTP/1.1\r\n\r\n");
    wire.send(Sent, b"HTTP/1.1 200 OK\r\n\r\n");
    assert_eq!(wire.summary(), ["s3.HeadObject real 200 0/0"]);
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn padding_continuation_and_any_split_change_nothing(split in 1..40usize, cut in 0..12usize, padding in 0..9u8) {
        let mut wire = Wire::new(true);
        let block = wire.block(Received, &[(":method", "PUT"), (":path", "/b/key")]);
        let padded = |payload: &[u8]| [&[padding], payload, &vec![0; padding.into()]].concat();
        let frames = [
            frame(1, 0x28, 1, &padded(&[&[0; 5], &block[..cut]].concat())),
            frame(9, END_HEADERS, 1, &block[cut..]),
            frame(0, 0x8, 1, &padded(&frame(1, END_HEADERS, 3, &block))),
        ];
        frames.concat().chunks(split).for_each(|piece| wire.send(Received, piece));
        wire.pass(Received, &frame(0, END_STREAM, 1, &[0; 1000])[..9], 1009);
        let interim = wire.block(Sent, &[(":status", "100")]);
        wire.send(Sent, &frame(1, END_HEADERS, 1, &interim));
        wire.answer(1, "200", b"");
        prop_assert_eq!(wire.summary(), [format!("s3.PutObject key 200 {}/0", 1009 + block.len())]);
    }

    #[test]
    fn any_frames_leave_bounded_memory_and_end_what_they_began(
        frames in prop::collection::vec((any::<bool>(), 0..11u8, any::<u8>(), 0..6u32, prop::collection::vec(any::<u8>(), 0..30)), 0..40),
    ) {
        let mut wire = Wire::new(true);
        wire.ask(1, "GET", "/b/k", &[]);
        for (sends, kind, flags, stream, payload) in frames {
            wire.send(if sends { Sent } else { Received }, &frame(kind, flags, stream, &payload));
        }
        wire.pass(SocketAction::Closed, &[], 0);
        let count = |is: fn(&Progress) -> bool| wire.out.iter().filter(|progress| is(progress)).count();
        let ended = count(|it| matches!(it, Progress::Ended(_) | Progress::Withdrawn { .. }));
        prop_assert_eq!(count(|it| matches!(it, Progress::Began { .. })), ended);
        prop_assert!(wire.session.unwrap().memory() < 64 << 10);
    }
}
