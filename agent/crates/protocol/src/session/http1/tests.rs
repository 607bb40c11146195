use borehole_model::{
    event::{
        SocketAction::{self, *},
        SocketCall,
    },
    span::Incomplete,
    time::KernelTime,
};
use proptest::prelude::*;

use super::*;

/// Plays the kernel for one connection. Time advances by one with each call.
struct Wire {
    connection: Option<Connection>,
    read_at: u32,
    write_at: u32,
    time: u64,
    lost: u64,
    waiting_since: Option<KernelTime>,
    out: Vec<Progress>,
}

impl Wire {
    fn new() -> Self {
        // Sequence numbers wrap early in every scenario.
        Self {
            connection: None,
            read_at: u32::MAX - 9,
            write_at: u32::MAX - 3,
            time: 0,
            lost: 0,
            waiting_since: None,
            out: vec![],
        }
    }

    fn call(&mut self, action: SocketAction, data: &[u8], length: usize) -> &mut Self {
        let call = SocketCall {
            waiting_since: self.waiting_since.take(),
            read_at: self.read_at,
            write_at: self.write_at,
            length: length as u32,
            ..crate::testing::socket_call(action, data)
        };
        self.time += 1;
        let connection =
            self.connection.get_or_insert_with(|| Connection::new(&call, 0, Default::default()));
        connection.feed(&call, KernelTime(self.time), self.lost, &mut self.out);
        self.pass(action, length)
    }

    fn pass(&mut self, action: SocketAction, length: usize) -> &mut Self {
        let at = if action == Sent { &mut self.write_at } else { &mut self.read_at };
        *at = at.wrapping_add(length as u32);
        self
    }

    fn lose(&mut self, action: SocketAction, text: &str) -> &mut Self {
        self.lost += 1;
        self.pass(action, text.len())
    }

    fn read(&mut self, text: &str) -> &mut Self {
        self.call(Received, text.as_bytes(), text.len())
    }

    fn write(&mut self, text: &str) -> &mut Self {
        self.call(Sent, text.as_bytes(), text.len())
    }

    fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.out.iter().filter_map(|progress| match progress {
            Progress::Ended(exchange) => Some(&**exchange),
            _ => None,
        })
    }

    /// Method, key, status, bytes in, bytes out and any remarks of each finished exchange.
    fn summary(&self) -> Vec<String> {
        let line = |exchange: &Exchange| {
            let (request, response) = (&exchange.request, exchange.response.as_ref());
            let (status, bytes) =
                response.map_or((0, 0), |response| (response.status, response.bytes));
            let key = request.key.as_deref().unwrap_or("-");
            let remarks = [
                response.and_then(|response| response.reply.error_code()),
                exchange.broken.map(|side| format!("{side:?}")),
                exchange.incomplete.map(|it| it.to_string()),
            ];
            let line =
                format!("{} {key} {status} {} {bytes}", request.method, exchange.request_bytes);
            remarks.into_iter().flatten().fold(line, |line, remark| format!("{line} {remark}"))
        };
        self.exchanges().map(line).collect()
    }
}

fn get(key: &str) -> String {
    format!("GET /b/{key} HTTP/1.1\r\nHost: h\r\n\r\n")
}

fn put(key: &str, headers: &str) -> String {
    format!("PUT /b/{key} HTTP/1.1\r\n{headers}\r\n\r\n")
}

fn answer(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

const CHUNKED_OK: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

#[test]
fn only_a_wait_that_holds_the_request_up_is_the_clients() {
    let mut wire = Wire::new();
    // Each call comes 100 after the one before, and claims to have waited since time 1.
    let mut late = |action, text: &str| {
        (wire.time, wire.waiting_since) = (wire.time + 99, Some(KernelTime(1)));
        wire.call(action, text.as_bytes(), text.len());
    };
    late(Received, &put("k", "Content-Length: 2"));
    late(Received, "h");
    late(Received, "i");
    late(Received, "G");
    wire.write("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n");
    (wire.time, wire.waiting_since) = (499, Some(KernelTime(470)));
    wire.write("x");
    assert_eq!(wire.exchanges().map(|exchange| exchange.client_wait).collect::<Vec<_>>(), [230]);
}

#[test]
fn continue_is_not_the_answer() {
    let mut wire = Wire::new();
    wire.read(&put("k", "Expect: 100-continue\r\nContent-Length: 2"))
        .write("HTTP/1.1 100 Continue\r\n\r\n");
    wire.read("hi").write(&answer(200, ""));
    assert_eq!(wire.summary(), ["PUT k 200 2 0"]);
    assert_eq!(
        wire.exchanges().next().unwrap().response.as_ref().unwrap().first_byte,
        KernelTime(4)
    );
}

#[test]
fn a_refusal_can_come_before_the_body() {
    let mut wire = Wire::new();
    let smuggled = get("smuggled");
    wire.read(&put("k", &format!("Expect: 100-continue\r\nContent-Length: {}", smuggled.len())));
    wire.write(&answer(403, "<Error><Code>AccessDenied</Code></Error>"));
    wire.read(&smuggled).read(&get("next")).write(&answer(200, "x"));
    assert_eq!(wire.summary(), ["PUT k 403 0 40 AccessDenied", "GET next 200 0 1"]);
}

#[test]
fn a_download_ends_at_its_last_byte_and_needs_no_further_event() {
    let mut wire = Wire::new();
    wire.read(&get("k"))
        .write("HTTP/1.1 206 X\r\nContent-Length: 2000000\r\n\r\n")
        .call(Sent, b"abc", 1_999_999);
    assert!(wire.summary().is_empty());
    wire.call(Sent, b"", 1);
    assert_eq!(wire.summary(), ["GET k 206 0 2000000"]);
    assert_eq!(wire.exchanges().next().unwrap().end, KernelTime(4));
}

#[test]
fn bodies_that_look_like_http_are_skipped() {
    let mut wire = Wire::new();
    let (request, response) = (get("fake"), answer(500, ""));
    wire.read(&put("k", &format!("Content-Length: {}", request.len())))
        .read(&request)
        .write(&answer(200, ""));
    wire.read(&get("k"))
        .write(&format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", response.len()))
        .write(&response);
    assert_eq!(wire.summary(), ["PUT k 200 33 0", "GET k 200 0 37"]);
}

#[test]
fn pipelined_requests_are_each_seen_and_some_answers_promise_no_body() {
    let mut wire = Wire::new();
    wire.read(
        &["HEAD /b/a HTTP/1.1\r\n\r\n", &get("b"), "DELETE /b/c HTTP/1.1\r\n\r\n", &get("d")]
            .concat(),
    );
    let bodiless = |status| format!("HTTP/1.1 {status} X\r\nContent-Length: 50\r\n\r\n");
    wire.write(&[bodiless(200), bodiless(304), bodiless(204), answer(200, "d")].concat());
    assert_eq!(
        wire.summary(),
        ["HEAD a 200 0 0", "GET b 304 0 0", "DELETE c 204 0 0", "GET d 200 0 1"]
    );
}

#[test]
fn a_header_is_found_at_the_end_of_a_64_kib_head() {
    let head = put("k", &format!("{}Content-Length: 3", "X-Pad: 0123456\r\n".repeat(4090)));
    let mut wire = Wire::new();
    head.as_bytes().chunks(4096).for_each(|piece| _ = wire.call(Received, piece, piece.len()));
    wire.read("GET").write(&answer(200, ""));
    assert_eq!(wire.summary(), ["PUT k 200 3 0"]);
}

#[test]
fn a_head_past_the_limit_is_marked_and_not_held() {
    let mut wire = Wire::new();
    wire.read("GET /b/k HTTP/1.1\r\n");
    (0..100).for_each(|_| _ = wire.read(&"X-Pad: 0123456\r\n".repeat(256)));
    assert!(wire.connection.as_ref().unwrap().memory() < 1024);
    wire.write(&answer(431, "")).read(&get("next")).write(&answer(200, ""));
    assert_eq!(wire.summary(), ["GET k 431 0 0 head_cut", "GET next 200 0 0"]);
}

#[test]
fn a_head_that_was_lost_but_for_one_byte_gets_its_own_answer_and_no_later_one() {
    let mut wire = Wire::new();
    wire.read("G").lose(Received, &get("first")[1..]).write(&answer(404, ""));
    wire.read("G").lose(Received, &get("second")[1..]).lose(Sent, &answer(404, ""));
    wire.lose(Received, &get("third")).write(&answer(403, ""));
    let read = |it: &Exchange| {
        (it.request.key.clone(), it.response.as_ref().map(|it| it.status), it.incomplete)
    };
    let expected = [
        (None, Some(404), Some(Incomplete::HeadCut)),
        (None, None, Some(Incomplete::ResponseUnseen)),
    ];
    assert_eq!(wire.exchanges().map(read).collect::<Vec<_>>(), expected);
}

#[test]
fn chunks_are_counted_without_their_framing() {
    let mut wire = Wire::new();
    wire.read(&put("k", "Transfer-Encoding: Chunked"))
        .read("3;x=1\r\nabc\r\n10000\r\n")
        .call(Received, b"z", 0x10002);
    wire.read("0\r\nChecksum: 1\r\n\r\n").write(CHUNKED_OK).write("2\r\nok\r\n0\r\n\r\n");
    assert_eq!(wire.summary(), ["PUT k 200 65539 2"]);
}

#[test]
fn a_response_with_unseen_chunk_sizes_ends_in_silence_and_says_so() {
    let mut wire = Wire::new();
    wire.read(&get("k")).write(CHUNKED_OK).call(Sent, b"2\r\nok\r\n", 5007);
    wire.connection.as_mut().unwrap().tick(KernelTime(3_000_000_000), &mut wire.out);
    assert_eq!(wire.summary(), ["GET k 200 0 5002 framing_unseen"]);
}

#[test]
fn a_response_without_a_length_ends_with_the_connection() {
    let mut wire = Wire::new();
    wire.read("GET /b/k HTTP/1.0\r\n\r\n").write("HTTP/1.0 200 OK\r\n\r\nabc").call(Closed, b"", 0);
    assert_eq!(wire.summary(), ["GET k 200 0 3"]);
}

#[test]
fn a_client_that_hangs_up_is_told_from_one_that_half_closes() {
    let mut upload = Wire::new();
    upload
        .read(&put("k", "Content-Length: 9"))
        .read("abc")
        .call(EndOfInput, b"", 0)
        .write(&answer(400, ""));
    assert_eq!(upload.summary(), ["PUT k 400 3 0 Client"]);
    let mut download = Wire::new();
    download
        .read(&get("k"))
        .write("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nab")
        .call(Failed, b"", 0)
        .call(Closed, b"", 0);
    assert_eq!(download.summary(), ["GET k 200 0 2 Client"]);
    let mut patient = Wire::new();
    patient.read(&get("k")).call(EndOfInput, b"", 0).write(&answer(200, ""));
    assert_eq!(patient.summary(), ["GET k 200 0 0"]);
}

#[test]
fn the_first_byte_of_a_request_can_be_read_before_the_last_response_is_reported() {
    let mut wire = Wire::new();
    wire.read(&get("a"))
        .read("G")
        .write(&answer(200, ""))
        .read(&get("b")[1..])
        .write(&answer(404, ""));
    assert_eq!(wire.summary(), ["GET a 200 0 0", "GET b 404 0 0"]);
}

#[test]
fn a_connection_joined_inside_a_body_is_picked_up_at_the_next_request() {
    let mut wire = Wire::new();
    wire.read("middle of a body").read(&get("inside")).write(&answer(201, ""));
    wire.read(&get("real")).write(&answer(200, ""));
    assert_eq!(wire.summary(), ["GET real 200 0 0"]);
}

#[test]
fn after_a_loss_no_request_gets_anothers_response() {
    let mut wire = Wire::new();
    wire.read(&get("a")).lose(Sent, &answer(201, "")).read(&get("b")).write(&answer(202, ""));
    wire.lose(Received, &get("c")).write(&answer(203, "")).read(&get("d")).write(&answer(205, ""));
    assert_eq!(wire.summary(), ["GET a 0 0 0 response_unseen", "GET b 202 0 0", "GET d 205 0 0"]);
}

#[test]
fn errors_are_found_inside_a_200_but_never_in_an_object() {
    let error = "<?xml version=\"1.0\"?>\n<Error><Code>InternalError</Code></Error>";
    let mut wire = Wire::new();
    wire.read("POST /b/k?uploadId=1 HTTP/1.1\r\n\r\n").write(CHUNKED_OK);
    wire.write(&format!("2\r\n  \r\n{:x}\r\n{error}\r\n0\r\n\r\n", error.len()));
    wire.read(&get("k")).write(&answer(200, error));
    assert_eq!(wire.summary(), ["POST k 200 0 65 InternalError", "GET k 200 0 63"]);
}

#[test]
fn tls_and_upgraded_connections_are_left_alone() {
    let mut tls = Wire::new();
    tls.read("\x16\x03\x01").write("\x16").read(&get("k")).write(&answer(200, ""));
    assert!(matches!(tls.out[..], [Progress::Encrypted]));
    let mut socket = Wire::new();
    socket.read(&get("ws")).write("HTTP/1.1 101 X\r\n\r\n").read(&get("k")).write(&answer(200, ""));
    assert_eq!(socket.summary(), ["GET ws 101 0 0"]);
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn where_calls_split_the_stream_makes_no_difference(reads in 1..90usize, writes in 1..90usize) {
        let requests = [put("a", "Transfer-Encoding: chunked"), "4\r\nGET \r\n0\r\n\r\n".into(), get("b")].concat();
        let responses = [answer(200, "HTTP/1.1"), CHUNKED_OK.into(), "1\r\n\n\r\n0\r\n\r\n".into()].concat();
        let mut wire = Wire::new();
        requests.as_bytes().chunks(reads).for_each(|piece| _ = wire.call(Received, piece, piece.len()));
        responses.as_bytes().chunks(writes).for_each(|piece| _ = wire.call(Sent, piece, piece.len()));
        prop_assert_eq!(wire.summary(), ["PUT a 200 4 8", "GET b 200 0 1"]);
    }

    #[test]
    fn whichever_events_are_lost_every_pair_is_right(lost in prop::collection::vec(prop::bool::weighted(0.2), 80)) {
        let mut wire = Wire::new();
        for (status, lost) in (400..).zip(lost.chunks(4)) {
            let calls = [
                (Received, put(&status.to_string(), "Content-Length: 4")),
                (Received, "body".into()),
                (Sent, format!("HTTP/1.1 {status} X\r\nContent-Length: 1\r\n\r\n")),
                (Sent, "x".into()),
            ];
            for ((action, text), lost) in calls.iter().zip(lost) {
                if *lost { wire.lose(*action, text) } else { wire.call(*action, text.as_bytes(), text.len()) };
            }
        }
        for exchange in wire.exchanges() {
            match &exchange.response {
                Some(response) => prop_assert_eq!(exchange.request.key.clone(), Some(response.status.to_string())),
                None => prop_assert!(exchange.incomplete.is_some()),
            }
        }
    }

    #[test]
    fn any_traffic_leaves_nothing_held_after_the_close(
        calls in prop::collection::vec((any::<bool>(), prop::collection::vec(0..13usize, 1..9), 0..3usize), 0..30),
    ) {
        let words = [
            "PUT /b/k HTTP/1.1\r\n", "GET /%ff?%=& HTTP/1.1\r\n", "HTTP/1.1 200 OK\r\n", "HTTP/1.1 400 X\r\n", "\r\n", "\n",
            "Content-Length: 18446744073709551615\r\n", "Content-Length: 7\r\n", "Transfer-Encoding: chunked\r\n",
            "ffffffffffffffff", "0", "\0é", "<Error><Code>",
        ];
        let mut wire = Wire::new();
        for (sends, picks, unseen) in calls {
            let text: String = picks.into_iter().map(|pick| words[pick]).collect();
            wire.call(if sends { Sent } else { Received }, text.as_bytes(), text.len() + unseen / 2 * 9);
            prop_assert!(wire.connection.as_ref().unwrap().memory() < 200_000);
        }
        wire.call(Closed, b"", 0);
        prop_assert_eq!(wire.connection.unwrap().memory(), 0);
    }
}
