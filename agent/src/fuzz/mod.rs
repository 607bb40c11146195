//! The parsers of untrusted bytes, as `cargo xtask fuzz` drives them. The tests here keep their
//! seeds meaningful, and are the quick form of the same search.

mod heap;
mod recordings;

use borehole_engine::assemble::testing::fuzz as wire;
use borehole_model::{outline::outline, span::Trace};
use borehole_otlp::encode::requests_of;
use borehole_probe::binary;

use crate::peer;

pub struct Parser {
    name: &'static str,
    seeds: fn() -> Vec<Vec<u8>>,
    /// Gives the number of things that it understood.
    read: fn(&[u8]) -> usize,
    /// Far above what any input of the fuzzer's size has a right to.
    max_mebibytes: usize,
}

const fn parser(
    name: &'static str,
    seeds: fn() -> Vec<Vec<u8>>,
    read: fn(&[u8]) -> usize,
    max_mebibytes: usize,
) -> Parser {
    Parser { name, seeds, read, max_mebibytes }
}

static PARSERS: [Parser; 8] = [
    parser("http", wire::http_seeds, |bytes| encode(&wire::to_minio(bytes)), 32),
    parser("http2", wire::http2_seeds, |bytes| encode(&wire::to_minio(bytes)), 32),
    parser("hadoop-rpc", wire::hadoop_seeds, |bytes| encode(&wire::to_ozone(bytes)), 32),
    parser("grpc", wire::grpc_seeds, |bytes| encode(&wire::to_ozone(bytes)), 32),
    parser("grid", wire::grid_seeds, |bytes| encode(&wire::to_minio(bytes)), 32),
    parser("binaries", binary::fuzz::seeds, binary::fuzz::read, 32),
    parser("recordings", recordings::seeds, recordings::read, 256),
    parser("peer", peer::fuzz::seeds, peer::fuzz::read, 32),
];

/// Encodes traces for a collector and for a terminal, and returns how many spans they have.
fn encode(traces: &[Trace]) -> usize {
    requests_of(traces, &[]);
    let lines: Vec<_> = traces.iter().flat_map(outline).collect();
    assert!(lines.iter().all(|(line, _)| !line.contains(char::is_control)));
    lines.len()
}

/// The parser that the environment names, with its seeds written to the corpus.
fn chosen() -> &'static Parser {
    let name = std::env::var("BOREHOLE_FUZZ").unwrap();
    let parser = PARSERS.iter().find(|parser| parser.name == name).expect("no such parser");
    for (index, seed) in (parser.seeds)().iter().enumerate() {
        std::fs::write(format!("corpus/seed-{index}"), seed).unwrap();
    }
    heap::limit(parser.max_mebibytes << 20);
    parser
}

#[cfg_attr(not(fuzzing), expect(dead_code))]
static CHOSEN: std::sync::LazyLock<&Parser> = std::sync::LazyLock::new(chosen);

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(init: { std::sync::LazyLock::force(&CHOSEN); }, |bytes: &[u8]| {
    (CHOSEN.read)(bytes);
});

#[test]
fn every_seed_is_understood() {
    for parser in &PARSERS {
        for (index, seed) in (parser.seeds)().iter().enumerate() {
            assert!((parser.read)(seed) > 0, "{} seed {index}", parser.name);
        }
    }
}

#[test]
fn damaged_seeds_are_read_without_a_panic_and_some_differently() {
    let mut random = fastrand::Rng::with_seed(1);
    for parser in &PARSERS {
        let (seeds, mut outcomes) = ((parser.seeds)(), std::collections::BTreeSet::new());
        for _ in 0..200 {
            let mut bytes = seeds[random.usize(..seeds.len())].clone();
            for _ in 0..random.usize(1..9) {
                let at = random.usize(..bytes.len());
                bytes[at] = [0, 0x7f, 0xff, random.u8(..)][random.usize(..4)];
            }
            outcomes.insert((parser.read)(&bytes));
        }
        assert!(outcomes.len() > 1, "{}", parser.name);
    }
}
