//! Rows as Parquet.

use std::{fs::File, sync::Arc};

use borehole_model::request_row::{RequestRow, TEXT_COLUMNS};
use bytes::Bytes;
use parquet::{
    basic::{Compression, Encoding, ZstdLevel},
    bloom_filter::Sbbf,
    column::reader::get_typed_column_reader,
    data_type::{BoolType, ByteArray, ByteArrayType, DataType, Int32Type, Int64Type},
    errors::{ParquetError, Result},
    file::{
        properties::{EnabledStatistics, WriterProperties},
        reader::{FileReader, RowGroupReader, SerializedFileReader},
        writer::{SerializedFileWriter, SerializedRowGroupWriter},
    },
    schema::{parser::parse_message_type, types::Type},
};

use crate::journal;

/// The columns before the texts.
const NUMBERS: &str = "
    required int64 time (TIMESTAMP(MICROS, true));
    required int64 duration_ns;
    required int64 request_bytes;
    required int64 response_bytes;
    required int32 status;
    required boolean failed;";
const FIRST_TEXT: usize = 6;
/// These are the first two texts. A row group's bloom filters tell whether it can have an id.
const IDS: [&str; 2] = ["request_id", "trace_id"];
const FALSE_POSITIVES: f64 = 0.005;
/// A row group is in memory while it is written, so these bound the agent's memory.
const GROUP_ROWS: usize = 16_384;
const GROUP_BYTES: usize = 4 << 20;

fn schema() -> Result<Type> {
    let texts = TEXT_COLUMNS.iter().map(|name| format!("required binary {name} (STRING);"));
    parse_message_type(&format!("message request {{ {NUMBERS} {} }}", texts.collect::<String>()))
}

fn properties() -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_statistics_enabled("time".into(), EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    // Most of their values come once, so a dictionary would only cost time.
    for (name, encoding) in [
        ("time", Encoding::DELTA_BINARY_PACKED),
        ("duration_ns", Encoding::DELTA_BINARY_PACKED),
        ("request_id", Encoding::DELTA_BYTE_ARRAY),
        ("key", Encoding::DELTA_LENGTH_BYTE_ARRAY),
    ] {
        properties = properties
            .set_column_dictionary_enabled(name.into(), false)
            .set_column_encoding(name.into(), encoding);
    }
    for name in IDS {
        properties = properties
            .set_column_bloom_filter_fpp(name.into(), FALSE_POSITIVES)
            .set_column_bloom_filter_max_ndv(name.into(), GROUP_ROWS as u64);
    }
    properties.build()
}

/// The columns of a row group, while it fills. Its texts point into the journal's frames.
#[derive(Default)]
struct Group {
    numbers: [Vec<i64>; 4],
    statuses: Vec<i32>,
    failures: Vec<bool>,
    texts: [Vec<ByteArray>; TEXT_COLUMNS.len()],
    bytes: usize,
}

/// An empty text at a mapped address. With AVX-512, glibc's `memcmp` is many times slower on the
/// dangling pointer of `Bytes::new()`, and the dictionary compares each value.
const EMPTY: Bytes = Bytes::from_static(b" ".split_at(0).0);

impl Group {
    fn push(&mut self, row: &RequestRow, frame: &Bytes) {
        let numbers =
            [row.start_unix_ns / 1000, row.duration_ns, row.request_bytes, row.response_bytes];
        for (column, number) in self.numbers.iter_mut().zip(numbers) {
            column.push(number.min(i64::MAX as u64) as i64);
        }
        self.statuses.push(row.status.into());
        self.failures.push(row.failed);
        for (column, text) in self.texts.iter_mut().zip(row.texts()) {
            self.bytes += text.len();
            let bytes = if text.is_empty() { EMPTY } else { frame.slice_ref(text.as_bytes()) };
            column.push(bytes.into());
        }
    }

    fn flush(&mut self, writer: &mut SerializedFileWriter<&File>) -> Result<()> {
        let mut group = writer.next_row_group()?;
        self.numbers.iter_mut().try_for_each(|it| write::<Int64Type>(&mut group, it))?;
        write::<Int32Type>(&mut group, &mut self.statuses)?;
        write::<BoolType>(&mut group, &mut self.failures)?;
        self.texts.iter_mut().try_for_each(|it| write::<ByteArrayType>(&mut group, it))?;
        self.bytes = 0;
        group.close().map(drop)
    }
}

fn write<T: DataType>(
    group: &mut SerializedRowGroupWriter<&File>,
    values: &mut Vec<T::T>,
) -> Result<()> {
    let mut column = group.next_column()?.expect("the schema has each column that is written");
    column.typed::<T>().write_batch(values, None, None)?;
    values.clear();
    column.close()
}

pub fn convert(journal: File, into: &File) -> Result<()> {
    let mut writer = SerializedFileWriter::new(into, Arc::new(schema()?), Arc::new(properties()))?;
    let mut group = Group::default();
    for frame in journal::frames(journal).map(Bytes::from) {
        for row in journal::rows_in(&frame) {
            group.push(&row, &frame);
            if group.statuses.len() >= GROUP_ROWS || group.bytes >= GROUP_BYTES {
                group.flush(&mut writer)?;
            }
        }
    }
    if !group.statuses.is_empty() {
        group.flush(&mut writer)?;
    }
    writer.close().map(drop)
}

pub struct ParquetFile {
    file: File,
    reader: SerializedFileReader<File>,
}

fn read<T: DataType>(group: &dyn RowGroupReader, column: usize) -> Result<Vec<T::T>> {
    let (rows, mut values) = (group.metadata().num_rows() as usize, Vec::new());
    let mut reader = get_typed_column_reader::<T>(group.get_column_reader(column)?);
    reader.read_records(rows.min(GROUP_ROWS), None, None, &mut values)?;
    match values.len() == rows {
        true => Ok(values),
        false => Err(ParquetError::General("a column has the wrong length".into())),
    }
}

impl ParquetFile {
    pub fn open(file: File) -> Result<Self> {
        let reader = SerializedFileReader::new(file.try_clone()?)?;
        match *reader.metadata().file_metadata().schema() == schema()? {
            true => Ok(Self { file, reader }),
            false => Err(ParquetError::General("it has other columns".into())),
        }
    }

    pub fn groups(&self) -> usize {
        self.reader.num_row_groups()
    }

    pub fn may_have_id(&self, group: usize, id: &str) -> Result<bool> {
        for column in FIRST_TEXT..FIRST_TEXT + IDS.len() {
            let chunk = self.reader.metadata().row_group(group).column(column);
            if Sbbf::read_from_column_chunk(chunk, &self.file)?.is_none_or(|it| it.check(id)) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The rows of one row group that are wanted.
    pub fn rows(
        &self,
        group: usize,
        wants: &dyn Fn(&RequestRow) -> bool,
    ) -> Result<Vec<RequestRow<'static>>> {
        let group = &*self.reader.get_row_group(group)?;
        let numbers = (0..4).map(|it| read::<Int64Type>(group, it)).collect::<Result<Vec<_>>>()?;
        let (statuses, failures) = (read::<Int32Type>(group, 4)?, read::<BoolType>(group, 5)?);
        let texts = (0..TEXT_COLUMNS.len()).map(|it| read::<ByteArrayType>(group, FIRST_TEXT + it));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        let row = |at: usize| {
            let [time, duration_ns, request_bytes, response_bytes] =
                std::array::from_fn(|column| numbers[column][at].max(0) as u64);
            let mut row = RequestRow {
                start_unix_ns: time.saturating_mul(1000),
                duration_ns,
                status: statuses[at] as u16,
                failed: failures[at],
                request_bytes,
                response_bytes,
                ..RequestRow::default()
            };
            for (text, column) in row.texts_mut().into_iter().zip(&texts) {
                *text = String::from_utf8_lossy(column[at].data());
            }
            row
        };
        Ok((0..statuses.len())
            .map(row)
            .filter(|it| wants(it))
            .map(RequestRow::into_owned)
            .collect())
    }
}
