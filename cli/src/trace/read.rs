//! Tells the formats apart by content, after undoing compression and UTF-16.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use anyhow::{Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use tallow::Bytes;

use super::builder::Builder;
use super::{Format, Trace, limits, pytorch, table};

const GZIP: &[u8] = b"\x1f\x8b";
const PICKLE: &[u8] = b"\x80";

/// Containers that people may hand us by mistake.
const NOT_READ: [(&[u8], &str); 4] = [
    (
        b"PK\x03\x04",
        "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    ),
    (
        b"\x28\xb5\x2f\xfd",
        "compressed with zstd; pipe it through `zstd -dc`",
    ),
    (b"\xfd7zXZ", "compressed with xz; pipe it through `xz -dc`"),
    (b"BZh", "compressed with bzip2; pipe it through `bzip2 -dc`"),
];

/// Reads the history of card `device`, or else of one that ran out of memory, or the busiest.
pub fn read<'a>(input: impl Read + 'a, device: Option<u32>) -> Result<Trace> {
    let mut input = Peeked::new(input)?;
    if input.head().starts_with(GZIP) {
        input = Peeked::new(MultiGzDecoder::new(input.into_reader()))?;
    }
    if let Some((_, what)) = NOT_READ
        .iter()
        .find(|(magic, _)| input.head().starts_with(magic))
    {
        bail!("the file is {what}");
    }
    let mut builder = Builder::default();
    if input.head().starts_with(PICKLE) {
        pytorch::read_pickle(input.limited(limits::SNAPSHOT_BYTES), &mut builder)?;
        return builder.finish(Format::PyTorch, device);
    }

    let mut decoder = DecodeReaderBytesBuilder::new();
    let text = Peeked::new(
        decoder
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input.into_reader()),
    )?;
    let format = match (
        table::Header::find(text.head())?,
        text.head().trim_ascii_start(),
    ) {
        (Some(header), _) => table::read(&header, text.limited(limits::TABLE_BYTES), &mut builder)?,
        (None, [b'{' | b'[', ..]) => {
            pytorch::read_json(text.limited(limits::SNAPSHOT_BYTES), &mut builder)?;
            Format::PyTorch
        }
        (None, []) if text.failure.is_some() => bail!("the compressed file is cut off or damaged"),
        (None, []) => bail!("the file is empty"),
        (None, _) => bail!(
            "this is not a trace: expected a PyTorch snapshot (JSON, or a pickle of protocol 2 or \
             later), or a table with the columns `op,id,bytes,stream`, `Action,Pointer,Size,Stream` \
             (RMM) or `id,lower,upper,size` (minimalloc)"
        ),
    };
    builder.finish(format, device)
}

/// A stream whose start can be looked at before it is read.
struct Peeked<'a> {
    head: Vec<u8>,
    /// Set if the stream broke off within the head. What came before that is still worth reading.
    failure: Option<io::ErrorKind>,
    rest: Box<dyn Read + 'a>,
}

impl<'a> Peeked<'a> {
    fn new(mut input: impl Read + 'a) -> io::Result<Self> {
        let mut head = Vec::new();
        let failure = match (&mut input)
            .take(limits::ROW_BYTES as u64)
            .read_to_end(&mut head)
        {
            Ok(_) => None,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Some(error.kind()),
            Err(error) => return Err(error),
        };
        Ok(Self {
            head,
            failure,
            rest: Box::new(input),
        })
    }

    fn head(&self) -> &[u8] {
        &self.head
    }

    fn into_reader(self) -> impl Read + 'a {
        let rest = self
            .failure
            .map_or(self.rest, |kind| Box::new(Failing(kind)));
        Cursor::new(self.head).chain(rest)
    }

    fn limited(self, limit: u64) -> impl BufRead + 'a {
        let limited = Limited {
            inner: self.into_reader(),
            seen: 0,
            limit,
        };
        BufReader::with_capacity(64 << 10, limited)
    }
}

struct Failing(io::ErrorKind);

impl Read for Failing {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(self.0.into())
    }
}

/// Fails past its limit, where [`io::Take`] would pretend that the input had ended.
struct Limited<R> {
    inner: R,
    seen: u64,
    limit: u64,
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.seen += count as u64;
        if self.seen > self.limit {
            let limit = Bytes(self.limit);
            return Err(io::Error::other(format!(
                "the file is larger than the limit of {limit}"
            )));
        }
        Ok(count)
    }
}
