//! Splits a file into its JSON documents, and keeps account of what could not be read.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::decompress::{self, BUFFER_BYTES};

pub const MAX_LINE_LENGTH: usize = 32 << 20;
/// A file is of another kind if this much of it shows no sign of OTLP/JSON.
const MAX_PREAMBLE_LENGTH: usize = 2 << 20;
const SPANS: [&[u8]; 3] = [b"\"resourceSpans\"", b"\"resource_spans\"", b"\"batches\""];
const OTHER_SIGNALS: [&[u8]; 4] =
    [b"\"resourceLogs\"", b"\"resourceMetrics\"", b"\"resource_logs\"", b"\"resource_metrics\""];

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {0:?}: {1}; check its name, and that you may read it")]
    Unreadable(PathBuf, io::Error),
    #[error("{0:?} is empty; record it again, or check that it was copied whole")]
    Empty(PathBuf),
    #[error(
        "{0:?} is not a recording: it holds no OTLP/JSON traces; give a file from `borehole record`, or from the Collector's file exporter with format json, and unpack any archive first"
    )]
    OtherKind(PathBuf),
    #[error(
        "nothing in {0:?} can be read, as it is cut or damaged at line {1} ({2}); get a new copy, or check what wrote it"
    )]
    Ruined(PathBuf, u64, String),
    #[error(
        "line {1} of {0:?} is longer than the limit of {limit} MiB; have its producer write smaller batches",
        limit = MAX_LINE_LENGTH >> 20
    )]
    LineTooLong(PathBuf, u64),
}

#[derive(Default)]
pub struct Line {
    pub number: u64,
    pub bytes: Vec<u8>,
}

pub struct Lines {
    pub path: PathBuf,
    /// The bytes taken from the file, before decompression.
    pub consumed: Arc<AtomicU64>,
    input: BufReader<Box<dyn Read + Send>>,
    number: u64,
    /// Until the first sign of OTLP/JSON, how much came before it.
    preamble: Option<usize>,
    offered: u64,
    unusable: u64,
    /// Each fault's line and cause, for the first and the last.
    faults: Option<[(u64, String); 2]>,
    last_offered: u64,
    damaged_compression: bool,
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).inspect(|length| _ = self.1.fetch_add(*length as u64, Relaxed))
    }
}

impl Lines {
    pub fn open(path: &Path) -> Result<Self, ReadError> {
        let file = File::open(path).map_err(|error| ReadError::Unreadable(path.into(), error))?;
        Self::new(path, file)
    }

    pub fn new(path: &Path, file: impl Read + Send + 'static) -> Result<Self, ReadError> {
        let consumed = Arc::<AtomicU64>::default();
        let input = decompress::open(Counted(file, consumed.clone()))
            .map_err(|error| ReadError::Unreadable(path.into(), error))?;
        let input = Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).build(input));
        Ok(Self {
            path: path.into(),
            consumed,
            input: BufReader::with_capacity(BUFFER_BYTES, input),
            number: 0,
            preamble: Some(0),
            offered: 0,
            unusable: 0,
            faults: None,
            last_offered: 0,
            damaged_compression: false,
        })
    }

    /// Fills `line` with the next document that names traces. Returns false at the end.
    pub fn read(&mut self, line: &mut Line) -> Result<bool, ReadError> {
        loop {
            line.bytes.clear();
            line.number = self.number + 1;
            let outcome = self.read_document(&mut line.bytes);
            let has = |text: &[u8]| memchr::memmem::find(&line.bytes, text).is_some();
            let has_spans = SPANS.into_iter().any(has);
            let is_ours = has_spans || OTHER_SIGNALS.into_iter().any(has);
            self.preamble =
                self.preamble.filter(|_| !is_ours).map(|before| before + line.bytes.len());
            if self.preamble.is_some_and(|bytes| bytes > MAX_PREAMBLE_LENGTH) {
                return Err(ReadError::OtherKind(self.path.clone()));
            }
            if line.bytes.len() > MAX_LINE_LENGTH {
                return Err(ReadError::LineTooLong(self.path.clone(), line.number));
            }
            match outcome {
                Err(error) => {
                    self.damaged_compression = true;
                    self.note_fault(line.number, &error.to_string());
                }
                Ok(()) if line.bytes.is_empty() => return Ok(false),
                Ok(()) if has_spans => {
                    (self.offered, self.last_offered) = (self.offered + 1, line.number);
                    return Ok(true);
                }
                Ok(()) if is_ours || matches!(line.bytes.trim_ascii(), b"" | b"{}") => {}
                Ok(()) => self.note_fault(line.number, "not OTLP/JSON"),
            }
        }
    }

    /// A line, or all the lines of a document that was indented for people.
    fn read_document(&mut self, into: &mut Vec<u8>) -> io::Result<()> {
        self.read_line(into)?;
        if into.starts_with("\u{feff}".as_bytes()) {
            into.drain(..3);
        }
        let [b'{' | b'[', ..] = into.trim_ascii() else { return Ok(()) };
        if into.trim_ascii().ends_with(b"}") {
            return Ok(());
        }
        // A line that was merely cut is followed by a whole document, in its first column.
        let may_be_cut = into.trim_ascii().starts_with(b"{\"");
        let (mut start, mut depth) = (0, 0);
        while start < into.len() {
            depth += nesting(&into[start..]);
            start = into.len();
            if depth > 0 && !(may_be_cut && self.input.fill_buf()?.starts_with(b"{")) {
                self.read_line(into)?;
            }
        }
        Ok(())
    }

    fn read_line(&mut self, into: &mut Vec<u8>) -> io::Result<()> {
        self.number += 1;
        // Not `read_until`, whose search is several times slower.
        while into.len() <= MAX_LINE_LENGTH
            && let held @ [_, ..] = self.input.fill_buf()?
        {
            let held = &held[..held.len().min(MAX_LINE_LENGTH + 1 - into.len())];
            let end = memchr::memchr(b'\n', held);
            let length = end.map_or(held.len(), |at| at + 1);
            into.extend(&held[..length]);
            self.input.consume(length);
            if end.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Reports that a line from `read` could not be parsed.
    pub fn reject(&mut self, number: u64, cause: &str) {
        self.unusable += 1;
        self.note_fault(number, cause);
    }

    fn note_fault(&mut self, number: u64, cause: &str) {
        let fault = (number, borehole_model::text::bounded(cause.as_bytes(), 120));
        let [first, last] = self.faults.get_or_insert_with(|| [fault.clone(), fault.clone()]);
        if number < first.0 {
            *first = fault;
        } else if number > last.0 {
            *last = fault;
        }
    }

    /// After the last line: what was wrong with the file, or an error if it gave nothing.
    pub fn verdict(&self) -> Result<Option<String>, ReadError> {
        let path = self.path.clone();
        let Some([(first, cause), (last, _)]) = &self.faults else {
            return match (self.offered, self.preamble) {
                (0, Some(0)) => Err(ReadError::Empty(path)),
                (0, _) => Err(ReadError::OtherKind(path)),
                _ => Ok(None),
            };
        };
        match self.offered - self.unusable {
            0 if self.offered == 0 && !self.damaged_compression => Err(ReadError::OtherKind(path)),
            0 => Err(ReadError::Ruined(path, *first, cause.clone())),
            _ if *first >= self.last_offered => Ok(Some(format!(
                "{path:?} is cut or damaged at line {first} ({cause}); reading stopped there"
            ))),
            _ if first == last => Ok(Some(format!(
                "{path:?} is damaged at line {first} ({cause}); that part was skipped"
            ))),
            _ => Ok(Some(format!(
                "{path:?} is damaged between lines {first} and {last} ({cause}); those parts were skipped"
            ))),
        }
    }
}

/// How many more brackets a line opens than it closes. No string of JSON spans two lines.
fn nesting(line: &[u8]) -> i64 {
    let (mut depth, mut is_quoted, mut bytes) = (0, false, line.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' if !is_quoted => depth += 1,
            b'}' | b']' if !is_quoted => depth -= 1,
            _ => {}
        }
    }
    depth
}
