//! Real meshes on loopback.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use borehole_engine::join::{DecisionMessage, ParentContext, RemoteDecision, Skew, TargetId};
use borehole_model::{
    hop::{Callee, HopKey},
    loss::{Loss, Losses},
};
use borehole_probe::clock::wall_clock;
use proptest::prelude::*;
use prost::Message;

use super::{
    clocks::WallClock,
    wire::{DecisionBatch, MAX_REQUEST_SIZE},
    *,
};
use crate::peer_secret::Secret;

const SECRET: &str = "the secret of this test";
const HOUR: u64 = 3_600_000_000_000;

fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

fn start(
    listener: TcpListener,
    peers: &[SocketAddr],
    secret: &str,
    clock: WallClock,
) -> (Mesh, Arc<Losses>) {
    let sources = peers.iter().map(|it| Source::Host(it.ip().to_string(), it.port())).collect();
    let (secret, losses) = (Secret::derive(secret).unwrap(), Arc::<Losses>::default());
    (
        Mesh::start_with(Some(listener), sources, secret, clock, None, losses.clone()).unwrap(),
        losses,
    )
}

fn decided(key: u64, deciders: u64, adopters: u64) -> DecisionMessage {
    let parent_context = ParentContext {
        trace: u128::from_be_bytes(*b"a trace's own id").into(),
        parent: Some(9.into()),
        random: 1 << 55,
        is_sampled: true,
        is_whole: false,
        threshold: Some(0),
    };
    let parent_contexts: Vec<_> =
        (0..adopters.min(deciders)).map(|id| (TargetId(id), parent_context)).collect();
    let times = if parent_contexts.is_empty() { [0; 2] } else { [5, 7] };
    DecisionMessage::Decided(
        HopKey(key),
        RemoteDecision {
            deciders: (0..deciders).map(TargetId).collect(),
            parent_contexts,
            times,
            shift: 0,
        },
    )
}

#[test]
fn a_message_goes_to_the_peer_that_has_the_callee_with_the_difference_of_the_clocks() {
    let [(a, at_a), (b, at_b), (c, at_c)] = [(); 3].map(|()| listener());
    let (caller, _) = start(a, &[at_a, at_b, at_c], SECRET, wall_clock);
    // A file as an editor on Windows may save it.
    let (callee, _) = start(b, &[], &format!("\u{feff}\"{SECRET}\"\r\n"), || wall_clock() + HOUR);
    let (other, _) = start(c, &[], SECRET, wall_clock);
    callee.announce([Callee(7)].into_iter());
    until(|| (caller.route(Callee(7)).is_known && caller.route(Callee(8)).is_open).then_some(()));
    assert_eq!(caller.status().len(), 2);
    caller.send(vec![(Callee(7), decided(2, 1, 1))]);
    let (message, Skew { ahead, error }) = until(|| callee.received().pop());
    assert_eq!(message, decided(2, 1, 1));
    assert!(ahead.abs_diff(HOUR as i64) <= error && error < HOUR / 100);
    caller.send(vec![(Callee(8), decided(4, 1, 0))]);
    assert_eq!(until(|| other.received().pop()).0, decided(4, 1, 0));
    drop(callee);
    until(|| (!caller.route(Callee(7)).is_open).then_some(()));
}

#[test]
fn nothing_can_be_read_on_the_way() {
    let [(a, _), (b, at_b), (tap, at_tap)] = [(); 3].map(|()| listener());
    let (caller, callee) =
        (start(a, &[at_tap], SECRET, wall_clock).0, start(b, &[], SECRET, wall_clock).0);
    let (near, far, seen) = (
        tap.accept().unwrap().0,
        TcpStream::connect(at_b).unwrap(),
        Arc::new(Mutex::new(Vec::new())),
    );
    for (from, to) in [(&near, &far), (&far, &near)] {
        let (mut from, mut to, seen) =
            (from.try_clone().unwrap(), to.try_clone().unwrap(), seen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = from.read(&mut bytes) {
                seen.lock().unwrap().extend(&bytes[..length]);
                let _ = to.write_all(&bytes[..length]);
            }
        });
    }
    until(|| caller.route(Callee(7)).is_open.then_some(()));
    caller.send(vec![(Callee(7), decided(2, 1, 1))]);
    until(|| callee.received().pop());
    let seen = String::from_utf8_lossy(&seen.lock().unwrap()).into_owned();
    assert!(seen.len() > 500 && !["own id", "borehole", SECRET].iter().any(|it| seen.contains(it)));
}

#[test]
fn a_stranger_is_refused_whether_or_not_it_trusts_the_agent() {
    let (own, address) = listener();
    let (agent, losses) = start(own, &[], SECRET, wall_clock);
    let (theirs, runtime) = (
        Secret::derive("another secret entirely").unwrap(),
        tokio::runtime::Runtime::new().unwrap(),
    );
    let refusal = runtime.block_on(Connection::greet(address, &theirs)).err().unwrap();
    assert!(refusal.contains("another secret"), "{refusal}");
    let mut trusting = agent.secret.tls();
    let mut client = (*trusting.client).clone();
    client.client_auth_cert_resolver = theirs.tls().client.client_auth_cert_resolver.clone();
    trusting.client = client.into();
    let letter = DecisionBatch { pending: vec![2], ..DecisionBatch::default() };
    let call = async {
        Connection::open(address, &trusting)
            .await
            .ok()?
            .exchange(tokio_stream::once(letter))
            .await
            .ok()
    };
    assert!(runtime.block_on(call).is_none());
    TcpStream::connect(address).unwrap().write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    until(|| (losses.get(Loss::PeerRefused) == 3).then_some(()));
    assert!(agent.received().is_empty());
}

#[test]
fn another_version_is_told_so_and_a_flood_is_bounded() {
    let (own, address) = listener();
    let (agent, losses) = start(own, &[], SECRET, wall_clock);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (connection, _) = Connection::greet(address, &agent.secret).await.unwrap();
        let later = connection.call::<DecisionBatch, DecisionBatch>(
            "/borehole.peer.v2.Peer/Exchange",
            tokio_stream::empty(),
        );
        assert!(dial::explain(&later.await.unwrap_err()).contains("another version"));
        for (keys, letters) in [(1_000_000, 1), (10_000, 10)] {
            let flood = vec![
                DecisionBatch { declined: vec![2; keys], ..DecisionBatch::default() };
                letters
            ];
            if let Ok(mut receipts) = connection.exchange(tokio_stream::iter(flood)).await {
                let _ = receipts.message().await;
            }
        }
    });
    assert_eq!(
        (agent.received().len(), losses.get(Loss::HopTableFull)),
        (65_536, 100_000 - 65_536)
    );
}

proptest! {
    #![proptest_config(borehole_model::testing::seeded())]

    #[test]
    fn letters_carry_every_message_and_stay_small(shapes in prop::collection::vec((0..3u64, 0..3u64), 0..300), many in 1..260u64) {
        let message = |(key, (deciders, adopters)): (u64, (u64, u64))| match deciders {
            0 => DecisionMessage::Pending(HopKey(key)),
            _ => decided(key, [0, 1, many][deciders as usize], adopters * many),
        };
        let messages: Vec<_> = (0..).zip(shapes).map(message).collect();
        let encoded: Vec<_> = DecisionBatch::pack(messages.iter(), None).iter().map(Message::encode_to_vec).collect();
        prop_assert!(encoded.iter().all(|bytes| bytes.len() < MAX_REQUEST_SIZE / 2));
        let mut read: Vec<_> = encoded.iter().flat_map(|it| DecisionBatch::decode(&it[..]).unwrap().unpack().collect::<Vec<_>>()).collect();
        read.sort_by_key(|(DecisionMessage::Pending(key) | DecisionMessage::Decided(key, _))| *key);
        prop_assert_eq!(read, messages);
    }

    #[test]
    fn a_damaged_letter_names_only_its_own_deciders(damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
        let mut bytes = DecisionBatch::pack([decided(2, 2, 2), decided(4, 2, 0)].iter(), None)[0].encode_to_vec();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        for message in DecisionBatch::decode(&bytes[..]).iter().flat_map(DecisionBatch::unpack) {
            if let DecisionMessage::Decided(_, it) = message {
                prop_assert!(it.times[0] <= it.times[1] && it.parent_contexts.iter().all(|(by, _)| it.deciders.contains(by)));
            }
        }
    }
}
