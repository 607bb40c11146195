use borehole_model::{event::*, time::KernelTime};
use proptest::prelude::*;

use super::*;
use crate::{call::*, testing::*};

/// Plays the serving side of one connection.
struct Wire {
    connection: Connection,
    positions: [u32; 2],
    now: u64,
    steps: Vec<Step>,
}

impl Wire {
    fn new() -> Self {
        Self {
            connection: Connection::new(true),
            positions: [u32::MAX - 99; 2],
            now: 0,
            steps: Vec::new(),
        }
    }

    fn call(&mut self, action: SocketAction, data: &[u8]) -> &mut Self {
        let ([read_at, write_at], length) = (self.positions, data.len() as u32);
        self.skip(action, length).now += 1;
        let call = SocketCall {
            task: Task { slot: 1, goid: 0 },
            sampling: SamplingDecision(0),
            local: ([127, 0, 0, 1], 1).into(),
            read_at,
            write_at,
            length,
            ..crate::testing::socket_call(action, data)
        };
        self.connection.feed(&call, KernelTime(self.now), &mut self.steps);
        self
    }

    fn skip(&mut self, action: SocketAction, length: u32) -> &mut Self {
        let position = &mut self.positions[usize::from(action == SocketAction::Sent)];
        *position = position.wrapping_add(length);
        self
    }

    fn read(&mut self, data: &[u8]) -> &mut Self {
        self.call(SocketAction::Received, data)
    }

    fn write(&mut self, data: &[u8]) -> &mut Self {
        self.call(SocketAction::Sent, data)
    }

    /// Each call as it ends, and each loss.
    fn story(&self) -> Vec<String> {
        let line = |step: &Step| match step {
            Step::Began(..) => None,
            Step::LostTrack => Some("lost".into()),
            Step::Unpaired => Some("unpaired".into()),
            Step::Ended(ended, outcome) => self.steps.iter().find_map(|step| match step {
                Step::Began(number, call) if number == ended => {
                    let command = &call.command;
                    let subject = command.key.clone().or(command.block.map(|it| it.to_string()));
                    let status =
                        outcome.reply.status.as_deref().or(outcome.incomplete.map(|it| it.name()));
                    Some(
                        [Some(&*command.name), subject.as_deref(), status]
                            .into_iter()
                            .flatten()
                            .collect::<Vec<_>>()
                            .join(" "),
                    )
                }
                _ => None,
            }),
        };
        self.steps.iter().filter_map(line).collect()
    }
}

#[test]
fn hadoop_is_joined_at_a_length_read_by_itself_and_replies_come_in_any_order() {
    let (mut wire, first) = (Wire::new(), om_call(1, &om_request(31, "a")));
    wire.read(&first[20..]).read(&first[..4]).read(&first[4..]);
    wire.read(&om_call(7, &om_request(999, "b")))
        .write(&om_reply(7, 777, 0))
        .write(&om_reply(1, 12, 0));
    assert_eq!(wire.story(), ["om.999 777", "om.CreateKey a KEY_NOT_FOUND"]);
}

#[test]
fn a_reply_that_is_reported_before_its_request_finds_it_and_a_stray_one_is_counted() {
    let mut wire = Wire::new();
    wire.now = 100;
    wire.write(&om_reply(2, 1, 0)).write(&om_reply(3, 1, 0)).now = 50;
    wire.read(&om_call(2, &om_request(31, "a")));
    wire.connection.tick(KernelTime(10_000_000_000), &mut wire.steps);
    assert_eq!(wire.story(), ["om.CreateKey a OK", "unpaired"]);
}

#[test]
fn a_stream_that_was_open_gives_a_span_per_command_and_recovers_from_a_gap() {
    let (mut wire, write) =
        (Wire::new(), |id| frames(3, &[ordered_write(id, 10 + id, 0, &[0; 40_000])]));
    wire.read(&write(1)[5000..]).read(&write(2)).read(&write(3)[..100]);
    wire.skip(SocketAction::Received, write(3).len() as u32 - 100).read(&write(4));
    wire.write(&frames(3, &[ordered_reply(4, 29), ordered_reply(2, 1)]));
    assert_eq!(
        wire.story(),
        ["lost", "datanode.WriteChunk 14 DISK_OUT_OF_SPACE", "datanode.WriteChunk 12 SUCCESS"]
    );
}

#[test]
fn another_grpc_method_is_one_call_and_a_reset_or_a_close_ends_what_is_open() {
    let (mut wire, fields) =
        (Wire::new(), |path| [(":path", path), ("content-type", "application/grpc")]);
    wire.read(
        &[
            &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
            &headers(1, 0, &fields("/ratis.grpc.A/requestVote")),
        ]
        .concat(),
    );
    wire.write(&headers(1, 1, &[("grpc-status", "14")]));
    wire.read(&frames(3, &[ordered_write(1, 5, 0, b"x")]))
        .read(&frames(5, &[ordered_write(2, 6, 0, b"x")]));
    wire.read(&frame(3, 0, 3, &[0; 4])).call(SocketAction::Closed, b"");
    assert_eq!(
        wire.story(),
        [
            "ratis.RequestVote UNAVAILABLE",
            "datanode.WriteChunk 5 CANCELLED",
            "datanode.WriteChunk 6 connection_closed"
        ]
    );
}

#[test]
fn bulk_without_frames_is_not_wanted_until_a_frame_comes() {
    let mut wire = Wire::new();
    assert!(!wire.read(&[b'x'; 2 << 20]).connection.is_wanted_whole());
    assert!(
        wire.read(&frames(3, &[ordered_write(1, 5, 0, &[0; 9000])])[..4096])
            .connection
            .is_wanted_whole()
    );
}

#[test]
fn tls_and_wrapped_frames_are_reported_as_encrypted() {
    let header = [number(1, 2), number(2, 0), number(3, 65)].concat();
    let wrapped = sized(&[&delimited(&header), &delimited(&number(2, 5))]);
    for request in [&wrapped[..], b"\x17\x03\x03\x00\x01x"] {
        let mut wire = Wire::new();
        wire.read(request).write(b"\x17\x03\x03\x00\x01x").call(SocketAction::Closed, b"");
        assert_eq!(wire.story(), ["rpc.Encrypted encrypted"]);
    }
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]
    #[test]
    fn each_entry_of_a_batch_is_a_call_however_it_is_cut_and_whatever_its_data(
        sizes in prop::collection::vec(0..50_000usize, 1..4),
        piece in 60..9000usize,
    ) {
        let decoy = frames(3, &[ordered_write(9, 99, 0, b"x")]).repeat(1000);
        let entries: Vec<_> = (1..).zip(&sizes).map(|(block, size)| log_entry(block, 0, *size, &decoy[..*size])).collect();
        let mut wire = Wire::new();
        for bytes in frames(3, &[append(1, &entries), append(1, &[])]).chunks(piece) {
            wire.read(bytes);
        }
        wire.write(&frames(3, &[[ratis_header(1), number(7, 1)].concat(), ratis_header(1)]));
        let chunks = (1..=sizes.len()).map(|block| format!("datanode.WriteChunk {block} SUCCESS"));
        prop_assert_eq!(wire.story(), ["ratis.Heartbeat SUCCESS".into()].into_iter().chain(chunks).collect::<Vec<_>>());
    }

    #[test]
    fn a_data_stream_is_one_call_however_it_is_cut(size in 0..30_000usize, piece in 60..9000usize) {
        let (mut wire, [requests, replies]) = (Wire::new(), data_stream(size));
        requests.chunks(piece).for_each(|bytes| _ = wire.read(bytes));
        wire.write(&replies[..replies.len() - 1]);
        prop_assert_eq!(wire.story(), [""; 0]);
        wire.write(&replies[replies.len() - 1..]);
        prop_assert_eq!(wire.story(), ["datanode.StreamWrite 5 SUCCESS"]);
    }

    #[test]
    fn damaged_traffic_ends_each_call_once_and_holds_little(
        protocol in 0..3,
        damage in prop::collection::vec((0..600usize, any::<u8>()), 0..12),
        piece in 1..200usize,
    ) {
        let mut directions = match protocol {
            0 => data_stream(9).map(|bytes| bytes.repeat(4)),
            1 => [om_call(1, &om_request(31, "a")).repeat(4), om_reply(1, 1, 5).repeat(20)],
            _ => [frames(3, &vec![append(1, &[log_entry(1, 0, 1, b"x")]); 6]), frames(3, &vec![ratis_header(1); 12])],
        };
        for (index, (at, byte)) in damage.into_iter().enumerate() {
            let bytes = &mut directions[index % 2];
            *bytes.get_mut(at).unwrap_or(&mut 0) = byte;
        }
        let mut wire = Wire::new();
        for (request, reply) in directions[0].chunks(piece).zip(directions[1].chunks(piece)) {
            wire.read(request).write(reply);
        }
        prop_assert!(wire.connection.memory() < 10_000);
        wire.call(SocketAction::Closed, b"");
        let count = |is_it: fn(&&Step) -> bool| wire.steps.iter().filter(is_it).count();
        prop_assert_eq!(count(|it| matches!(it, Step::Began(..))), count(|it| matches!(it, Step::Ended(..))));
    }

    #[test]
    fn any_write_to_a_journal_names_no_more_than_it_could_hold(written in prop::collection::vec(prop::sample::select(&b"|#19\x0b\x1a\x00\x02"[..]), 0..200)) {
        use crate::products::journal::*;
        prop_assert!(raft_entries(&written).len() + stored_blocks(&written).len() <= written.len());
        prop_assert_eq!(applied_index(&[&written[..], b"#TRANSACTIONINFO\x041#4267"].concat()), Some(42));
    }
}
