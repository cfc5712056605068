//! A table as Parquet. Only one row group is in memory at a time.

use std::io::{self, Write};
use std::sync::Arc;

use commprobe_report::Report;
use commprobe_text::escape::escape_control;
use parquet::basic::{Compression, Encoding, LogicalType, Repetition, Type as Physical, ZstdLevel};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, Int64Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::{ColumnPath, Type};

use super::columns::{Column, Row, Value};
use super::{Exporter, Source};

/// About 30 MB of memory.
const GROUP_ROWS: u64 = 1 << 16;

pub struct Table<'a, R> {
    writer: SerializedFileWriter<&'a mut (dyn Write + Send)>,
    chunks: Vec<Chunk<R>>,
    rows: u64,
}

/// One column of the present row group. Only the list for its kind of value is used.
struct Chunk<R> {
    column: Column<R>,
    /// Parquet's definition levels: 1 for a row that has a value, and 0 for a null.
    levels: Vec<i16>,
    texts: Vec<ByteArray>,
    numbers: Vec<i64>,
    flags: Vec<bool>,
}

impl<'a, R: Row> Table<'a, R> {
    pub fn new(out: &'a mut (dyn Write + Send)) -> io::Result<Self> {
        let columns = R::columns();
        let numbers = columns.iter().filter(|column| matches!(column.value, Value::Number(_)));
        // A dictionary of times would be large, and slow to look up.
        let properties = numbers
            .map(|column| ColumnPath::from(column.name.as_str()))
            .fold(WriterProperties::builder(), |all, path| {
                all.set_column_dictionary_enabled(path.clone(), false)
                    .set_column_encoding(path, Encoding::DELTA_BINARY_PACKED)
            })
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            // Those of each page would be held in memory until the file ends.
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .build();
        let writer = SerializedFileWriter::new(out, schema(&columns)?.into(), properties.into());
        let chunks = columns.into_iter().map(Chunk::new).collect();
        Ok(Self { writer: writer.map_err(unwrapped)?, chunks, rows: 0 })
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = self.writer.next_row_group()?;
        for chunk in &mut self.chunks {
            if let Some(writer) = group.next_column()? {
                chunk.drain_into(writer)?;
            }
        }
        group.close().map(drop)
    }
}

impl<R: Row> Exporter for Table<'_, R> {
    fn add(&mut self, source: &Source) -> io::Result<Report> {
        R::each(source, |record| {
            self.chunks.iter_mut().for_each(|chunk| chunk.push(source, record));
            self.rows += 1;
            if self.rows.is_multiple_of(GROUP_ROWS) {
                self.end_group().map_err(unwrapped)?;
            }
            Ok(())
        })
    }

    fn finish(mut self) -> io::Result<u64> {
        if !self.rows.is_multiple_of(GROUP_ROWS) {
            self.end_group().map_err(unwrapped)?;
        }
        self.writer.close().map_err(unwrapped)?;
        Ok(self.rows)
    }
}

impl<R> Chunk<R> {
    fn new(column: Column<R>) -> Self {
        Self { column, levels: vec![], texts: vec![], numbers: vec![], flags: vec![] }
    }

    fn push(&mut self, source: &Source, record: &R) {
        let pushed = match &self.column.value {
            Value::Text(read) => read(source, record).map(|text| {
                // Most rows repeat the one before, and can share its bytes.
                let same = self.texts.last().filter(|last| last.data() == text.as_bytes()).cloned();
                self.texts.push(same.unwrap_or_else(|| escape_control(text).into_bytes().into()));
            }),
            Value::Number(read) => read(source, record)
                .and_then(|number| i64::try_from(number).ok())
                .map(|number| self.numbers.push(number)),
            Value::Flag(read) => {
                self.flags.push(read(record));
                Some(())
            }
        };
        self.levels.push(pushed.is_some().into());
    }

    fn drain_into(&mut self, mut writer: SerializedColumnWriter) -> Result<()> {
        let Self { column, levels, texts, numbers, flags } = self;
        let present = Some(levels.as_slice());
        match column.value {
            Value::Text(_) => writer.typed::<ByteArrayType>().write_batch(texts, present, None),
            Value::Number(_) => writer.typed::<Int64Type>().write_batch(numbers, present, None),
            Value::Flag(_) => writer.typed::<BoolType>().write_batch(flags, present, None),
        }?;
        levels.clear();
        texts.clear();
        numbers.clear();
        flags.clear();
        writer.close()
    }
}

fn schema<R>(columns: &[Column<R>]) -> Result<Type> {
    let field = |column: &Column<R>| {
        let (physical, logical) = match column.value {
            Value::Text(_) => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
            Value::Number(_) => (Physical::INT64, None),
            Value::Flag(_) => (Physical::BOOLEAN, None),
        };
        let field = Type::primitive_type_builder(&column.name, physical);
        field.with_logical_type(logical).with_repetition(Repetition::OPTIONAL).build().map(Arc::new)
    };
    let fields = columns.iter().map(field).collect::<Result<_>>()?;
    Type::group_type_builder("step").with_fields(fields).build()
}

/// Gives an I/O error back as it was, so that a closed pipe or a full disk is still known as one.
fn unwrapped(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |io| *io),
        other => other.into(),
    }
}
