//! Holds every span in compressed blocks, and gives them back by trace.

use std::sync::{LazyLock, mpsc};

use borehole_model::{
    span::{Attr, Incomplete, TraceId},
    trace_type::TraceType,
};
pub use borehole_otlp::recording::json::Value;
use serde::{Deserialize, Serialize};

use super::tree::Tree;

const BLOCK_BYTES: usize = 64 << 10;
const COMPRESSION_LEVEL: i32 = -1;
const OWN: &str = "this process packed the block";
/// About how much a thread decodes in one turn.
const TURN_BYTES: usize = 256 << 10;
const CACHED_BLOCKS: usize = 256;
/// The spans of one trace past this many bytes are left out.
const MAX_TRACE_SIZE: usize = 64 << 20;

#[derive(Serialize, Deserialize, Default)]
pub struct Span<'a> {
    pub id: [u8; 8],
    /// All zeroes for none.
    pub parent: [u8; 8],
    pub start: u64,
    pub took: u64,
    /// An index into [`Store::resources`].
    pub resource: u32,
    /// An index into the files that were read.
    pub file: u32,
    /// The inverse of the sample rate that kept it, if it names one.
    pub rate_weight: Option<f32>,
    /// An index into [`TraceType::ALL`]; other producers' spans have none.
    pub type_index: Option<u8>,
    pub served: bool,
    pub outgoing: bool,
    pub failed: bool,
    pub name: &'a str,
    #[serde(borrow)]
    pub attributes: Vec<(Name<'a>, Value<'a>)>,
}

/// An attribute's name. Borehole's own are stored as one byte.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Name<'a> {
    /// Its place in [`Attr::ALL`].
    Own(u8),
    Other(&'a str),
}

impl<'a> Name<'a> {
    pub fn of(name: &'a str) -> Self {
        static OWN: LazyLock<foldhash::HashMap<&str, u8>> =
            LazyLock::new(|| Attr::ALL.iter().map(|attr| attr.name()).zip(0..).collect());
        OWN.get(name).map_or(Self::Other(name), |index| Self::Own(*index))
    }

    pub fn is(self, attr: Attr) -> bool {
        matches!(self, Self::Own(index) if index == attr as u8)
    }

    pub fn as_str(self) -> &'a str {
        match self {
            Self::Own(index) => Attr::ALL[usize::from(index)].name(),
            Self::Other(name) => name,
        }
    }
}

impl Span<'_> {
    pub fn end(&self) -> u64 {
        self.start + self.took
    }

    pub fn trace_type(&self) -> Option<TraceType> {
        TraceType::ALL.get(usize::from(self.type_index?)).copied()
    }

    pub fn is(&self, trace_type: TraceType) -> bool {
        self.type_index == Some(trace_type as u8)
    }

    pub fn text(&self, key: Attr) -> Option<&str> {
        self.attributes.iter().find_map(|(name, value)| match value {
            Value::Text(text) if name.is(key) => Some(&**text),
            _ => None,
        })
    }

    pub fn number(&self, key: Attr) -> Option<u64> {
        self.attributes.iter().find_map(|(name, value)| match value {
            Value::Number(number) if name.is(key) => Some(*number),
            _ => None,
        })
    }

    /// How many calls it stands for.
    pub fn count(&self) -> u64 {
        self.number(Attr::Count).unwrap_or(1).clamp(1, u32::MAX.into())
    }

    /// The time in its calls, which for a fold is less than its length.
    pub fn busy(&self) -> u64 {
        self.number(Attr::Busy).unwrap_or(self.took)
    }

    /// The size of a request and of its answer.
    pub fn bytes_moved(&self) -> f64 {
        let sizes =
            [Attr::RequestSize, Attr::ResponseSize, Attr::RpcRequestSize, Attr::RpcResponseSize];
        sizes.iter().filter_map(|size| self.number(*size)).map(|size| size as f64).sum()
    }

    /// A time budget leaves out the server's own delay in waking.
    pub fn client_wait(&self) -> u64 {
        let whole = self.number(Attr::ClientWait).unwrap_or(0).min(self.took);
        let own = [Attr::CpuWait, Attr::Throttled, Attr::Paused]
            .map(|name| self.number(name).unwrap_or(0));
        whole.min(own.into_iter().fold(self.took, u64::saturating_sub))
    }

    /// The time that it lay in its socket. A time budget leaves out what a pause or a lack of CPU
    /// explains.
    pub fn unread(&self) -> u64 {
        let has_budget = self.number(Attr::Unexplained).is_some();
        let part = self.number(if has_budget { Attr::InSocket } else { Attr::Unread });
        part.unwrap_or(0).min(self.took)
    }

    /// Whether it is one of the waits that a time budget sums up.
    pub fn is_in_budget(&self) -> bool {
        self.is(TraceType::Wait) && self.name != borehole_model::span::name::LOCK
    }

    /// Whether it adds up calls whose times are not known.
    pub fn is_total(&self) -> bool {
        self.text(Attr::Timing).is_some() && self.number(Attr::Busy).is_some()
    }

    pub fn is_marked(&self, mark: Incomplete) -> bool {
        self.text(Attr::Incomplete) == Some(mark.name())
    }
}

/// Spans of one trace that lie together in a block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Run {
    trace: [u8; 16],
    block: u32,
    offset: u32,
    length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TraceIndex(u32);

#[derive(Default)]
pub struct Store {
    /// Each with its size before compression.
    blocks: Vec<(Box<[u8]>, usize)>,
    runs: Vec<Run>,
    pub resources: Vec<Vec<(String, String)>>,
}

/// Fills blocks on one thread.
pub struct Packer {
    bytes: Vec<u8>,
    runs: Vec<Run>,
    compressor: zstd::bulk::Compressor<'static>,
}

pub struct Block {
    packed: (Box<[u8]>, usize),
    runs: Vec<Run>,
}

impl Packer {
    pub fn new() -> std::io::Result<Self> {
        let compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
        Ok(Self { bytes: Vec::new(), runs: Vec::new(), compressor })
    }

    pub fn push(&mut self, trace: [u8; 16], span: &Span) {
        let offset = self.bytes.len() as u32;
        postcard::to_io(span, &mut self.bytes).expect("a vector grows");
        let length = self.bytes.len() as u32 - offset;
        match self.runs.last_mut() {
            Some(run) if run.trace == trace => run.length += length,
            _ => self.runs.push(Run { trace, block: 0, offset, length }),
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= BLOCK_BYTES
    }

    pub fn seal(&mut self) -> std::io::Result<Block> {
        // Copied, so that the room left over from compressing does not stay between the blocks.
        let packed = (self.compressor.compress(&self.bytes)?[..].into(), self.bytes.len());
        self.bytes.clear();
        Ok(Block { packed, runs: std::mem::take(&mut self.runs) })
    }
}

impl Store {
    pub fn add(&mut self, Block { packed, runs }: Block) {
        let block = self.blocks.len() as u32;
        self.runs.extend(runs.into_iter().map(|run| Run { block, ..run }));
        self.blocks.push(packed);
    }

    pub fn memory(&self) -> usize {
        self.blocks.iter().map(|(bytes, _)| bytes.len()).sum::<usize>() + size_of_val(&*self.runs)
    }

    /// Brings the parts of each trace together, and lists the traces in an order that reads fast.
    pub fn merge(&mut self) -> Vec<TraceIndex> {
        self.runs.sort_unstable();
        let is_first =
            |index: &usize| *index == 0 || self.runs[index - 1].trace != self.runs[*index].trace;
        let firsts = (0..self.runs.len()).filter(is_first);
        let mut placed: Vec<_> =
            firsts.map(|index| (self.runs[index].block, index as u32)).collect();
        placed.sort_unstable();
        // Collecting in place would keep all of its room.
        placed.iter().map(|(_, index)| TraceIndex(*index)).collect()
    }

    pub fn id(&self, trace: TraceIndex) -> TraceId {
        TraceId::from_bytes(self.runs[trace.0 as usize].trace)
    }

    /// Visits the traces in order, while a second thread decodes those that come next.
    /// Returns how many were too large to read whole.
    pub fn visit<'v, Visitor: FnMut(TraceIndex, &Tree) + Send>(
        &self,
        traces: &[TraceIndex],
        visitor: &'v mut Visitor,
    ) -> u64 {
        let mut bytes = 0;
        let turns = traces.split_inclusive(|trace| {
            bytes += self.runs_of(*trace).map(|run| run.length as usize).sum::<usize>();
            bytes > TURN_BYTES && std::mem::take(&mut bytes) > 0
        });
        let turns: Vec<_> = turns.collect();
        // The threads hand the visitor back and forth.
        let [(to_first, at_first), (to_second, at_second)] = [(); 2].map(|()| mpsc::channel());
        let _ = to_first.send(visitor);
        let work = |first: usize,
                    mine: mpsc::Receiver<&'v mut Visitor>,
                    other: mpsc::Sender<&'v mut Visitor>| {
            let mut reader = self.reader();
            for traces in turns.iter().skip(first).step_by(2) {
                reader.bytes.clear();
                let ends = traces.iter().map(|trace| (reader.gather(*trace), reader.bytes.len()).1);
                let ends: Vec<_> = [0].into_iter().chain(ends).collect();
                let trees: Vec<_> =
                    ends.windows(2).map(|ends| decode(&reader.bytes[ends[0]..ends[1]])).collect();
                let Ok(visitor) = mine.recv() else { break };
                traces.iter().zip(&trees).for_each(|(trace, tree)| visitor(*trace, tree));
                let _ = other.send(visitor);
            }
            reader.cut_traces
        };
        std::thread::scope(|scope| {
            let second = scope.spawn(|| work(1, at_second, to_first));
            work(0, at_first, to_second)
                + second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn runs_of(&self, trace: TraceIndex) -> impl Iterator<Item = &Run> {
        let runs = &self.runs[trace.0 as usize..];
        runs.iter().take_while(|run| run.trace == runs[0].trace)
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader {
            store: self,
            cache: vec![(u32::MAX, Vec::new()); CACHED_BLOCKS],
            decompressor: Default::default(),
            bytes: Vec::new(),
            cut_traces: 0,
        }
    }
}

pub struct Reader<'a> {
    store: &'a Store,
    cache: Vec<(u32, Vec<u8>)>,
    decompressor: zstd::bulk::Decompressor<'static>,
    bytes: Vec<u8>,
    cut_traces: u64,
}

impl Reader<'_> {
    pub fn tree(&mut self, trace: TraceIndex) -> Tree<'_> {
        self.bytes.clear();
        self.gather(trace);
        decode(&self.bytes)
    }

    /// Adds the trace's spans to `bytes`.
    fn gather(&mut self, trace: TraceIndex) {
        let before = self.bytes.len();
        for run in self.store.runs_of(trace) {
            if self.bytes.len() - before > MAX_TRACE_SIZE {
                self.cut_traces += 1;
                break;
            }
            let (held, bytes) = &mut self.cache[run.block as usize % CACHED_BLOCKS];
            if std::mem::replace(held, run.block) != run.block {
                let (packed, size) = &self.store.blocks[run.block as usize];
                *bytes = self.decompressor.decompress(packed, *size).expect(OWN);
            }
            self.bytes.extend(&bytes[run.offset as usize..][..run.length as usize]);
        }
    }
}

fn decode(mut rest: &[u8]) -> Tree<'_> {
    let mut spans = Vec::new();
    while !rest.is_empty() {
        let span;
        (span, rest) = postcard::take_from_bytes(rest).expect(OWN);
        spans.push(span);
    }
    Tree::new(spans)
}
