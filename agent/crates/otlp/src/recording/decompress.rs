//! Undoes whatever compression a file has, going by its first bytes. A reader from here fails
//! once for each damaged stretch, and then goes on with what follows or ends.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::GzDecoder;

const GZIP: [u8; 3] = [0x1f, 0x8b, 8];
const ZSTD: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const HELD_BYTES: u64 = 1 << 20;
pub const BUFFER_BYTES: usize = 256 << 10;

type Input = Box<dyn BufRead + Send>;

pub fn open(mut file: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut start = Vec::new();
    file.by_ref().take(8).read_to_end(&mut start)?;
    let whole = Cursor::new(start.clone()).chain(UntilError(Some(file)));
    let input: Input = Box::new(BufReader::with_capacity(BUFFER_BYTES, whole));
    Ok(if start.starts_with(&GZIP) {
        Box::new(GzipMembers { member: Some(GzDecoder::new(input)), ..Default::default() })
    } else if start.starts_with(&ZSTD) {
        Box::new(UntilError(Some(zstd::Decoder::with_buffer(input)?)))
    } else if start.get(4..) == Some(&ZSTD) {
        Box::new(UntilError(Some(ZstdMessages::starting(input)?)))
    } else {
        input
    })
}

struct UntilError<R>(Option<R>);

impl<R: Read> Read for UntilError<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let read = self.0.as_mut().map_or(Ok(0), |inner| inner.read(into));
        read.inspect_err(|_| self.0 = None)
    }
}

#[derive(Default)]
struct GzipMembers {
    member: Option<GzDecoder<Input>>,
    /// Output is held until the member's checksum has been seen, if that comes soon enough.
    held: Cursor<Vec<u8>>,
    /// What comes after the held output.
    fault: Option<io::Error>,
}

impl GzipMembers {
    /// Returns false at the end.
    fn refill(&mut self) -> io::Result<bool> {
        let Some(member) = &mut self.member else { return Ok(false) };
        self.held.set_position(0);
        let held = self.held.get_mut();
        held.clear();
        match member.take(HELD_BYTES).read_to_end(held) {
            Ok(length) if length as u64 == HELD_BYTES => {}
            Ok(_) => {
                let input = self.member.take().map(GzDecoder::into_inner);
                let goes_on =
                    |mut input: Input| (!input.fill_buf().ok()?.is_empty()).then_some(input);
                self.member = input.and_then(goes_on).map(GzDecoder::new);
            }
            Err(error) => {
                // A member of one line has the damage in that line. One of many has good ones.
                let is_one_line = memchr::memchr(b'\n', held).is_none_or(|at| at >= held.len() / 2);
                if is_one_line && error.kind() != io::ErrorKind::UnexpectedEof {
                    held.clear();
                }
                self.fault = Some(error);
                self.advance()?;
            }
        }
        Ok(true)
    }

    /// Moves to the next thing that looks like the start of a member.
    fn advance(&mut self) -> io::Result<()> {
        let Some(mut input) = self.member.take().map(GzDecoder::into_inner) else { return Ok(()) };
        while let held @ [_, ..] = input.fill_buf()? {
            let is_start = |at: &usize| held[*at..].iter().zip(GZIP).all(|(a, b)| *a == b);
            let (found, length) = (memchr::memchr_iter(GZIP[0], held).find(is_start), held.len());
            input.consume(found.unwrap_or(length));
            if found.is_some() {
                self.member = Some(GzDecoder::new(input));
                break;
            }
        }
        Ok(())
    }
}

impl Read for GzipMembers {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.held.fill_buf()?.is_empty() {
            if let Some(fault) = self.fault.take() {
                return Err(fault);
            }
            if !self.refill()? {
                break;
            }
        }
        self.held.read(into)
    }
}

/// The Collector's own framing: each message is compressed alone, after its length.
struct ZstdMessages {
    message: Option<zstd::Decoder<'static, io::Take<Input>>>,
}

impl ZstdMessages {
    fn starting(mut input: Input) -> io::Result<Self> {
        if input.fill_buf()?.is_empty() {
            return Ok(Self { message: None });
        }
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let message = zstd::Decoder::with_buffer(input.take(u32::from_be_bytes(length).into()))?;
        Ok(Self { message: Some(message) })
    }
}

impl Read for ZstdMessages {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (Some(message), [_, ..]) = (&mut self.message, &*into) else { return Ok(0) };
        if let length @ 1.. = message.read(into)? {
            return Ok(length);
        }
        if let Some(ended) = self.message.take() {
            // A cut in the next length costs nothing that was readable.
            *self = Self::starting(ended.finish().into_inner()).unwrap_or(Self { message: None });
        }
        into[0] = b'\n';
        Ok(1)
    }
}
