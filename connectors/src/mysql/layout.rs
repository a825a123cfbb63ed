//! How a table's rows lie in the binlog. No I/O.
//!
//! Rows are only cut into cells here. The library would build every value of every table, and misreads
//! negative `MEDIUMINT`s and `TIME`s.

use super::charset::Charsets;
use super::statement::Named;
use super::values::{self, Description};
use crate::values::{Cell, Gap, Shape};
use anyhow::{Context, Result, bail, ensure};
use mysql_async::binlog::events::{OptionalMetaExtractor, OptionalMetadataField, TableMapEvent};
use mysql_common::binlog::decimal::decimal_bin_size;
use mysql_common::constants::ColumnType;
use std::rc::Rc;

#[derive(Clone, Copy)]
pub enum Extent {
    Fixed(usize),
    /// So many bytes give the length.
    Counted(usize),
}

fn column<'a>(map: &'a TableMapEvent<'_>, place: usize) -> Result<(ColumnType, &'a [u8])> {
    Ok((
        map.get_column_type(place)?.context("a column has no type")?,
        map.get_column_metadata(place).unwrap_or_default(),
    ))
}

/// Of a `CHAR` or a `BINARY`, in bytes.
fn width(metadata: &[u8]) -> usize {
    usize::from(metadata[1]) | usize::from(!metadata[0] & 0x30) << 4
}

pub fn extents(map: &TableMapEvent<'_>) -> Result<Vec<Extent>> {
    use {ColumnType::*, Extent::*};
    let extent = |place| {
        let (column_type, metadata) = column(map, place)?;
        let [first, second] =
            [0, 1].map(|place| usize::from(metadata.get(place).copied().unwrap_or_default()));
        Ok(match column_type {
            MYSQL_TYPE_TINY | MYSQL_TYPE_YEAR => Fixed(1),
            MYSQL_TYPE_SHORT => Fixed(2),
            MYSQL_TYPE_INT24 | MYSQL_TYPE_NEWDATE => Fixed(3),
            MYSQL_TYPE_LONG | MYSQL_TYPE_FLOAT => Fixed(4),
            MYSQL_TYPE_LONGLONG | MYSQL_TYPE_DOUBLE => Fixed(8),
            MYSQL_TYPE_TIME2 => Fixed(3 + first.div_ceil(2)),
            MYSQL_TYPE_TIMESTAMP2 => Fixed(4 + first.div_ceil(2)),
            MYSQL_TYPE_DATETIME2 => Fixed(5 + first.div_ceil(2)),
            MYSQL_TYPE_NEWDECIMAL => Fixed(decimal_bin_size(first, second)),
            MYSQL_TYPE_BIT => Fixed(second + first.div_ceil(8)),
            MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => Fixed(second),
            MYSQL_TYPE_BLOB | MYSQL_TYPE_JSON | MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_VECTOR => {
                Counted(first)
            }
            MYSQL_TYPE_VARCHAR | MYSQL_TYPE_VAR_STRING => Counted(1 + usize::from(second > 0)),
            MYSQL_TYPE_STRING => Counted(1 + usize::from(width(metadata) > 255)),
            other => bail!(
                "table \"{}\" has a column of the unsupported type {other:?}",
                map.table_name()
            ),
        })
    };
    (0..map.columns_count() as usize).map(extent).collect()
}

/// Takes one change from the start of `data`: the row before it and the row after it, where it has them.
/// `json_bitmap` is the size of what comes between the two in an update that has only parts of JSON values.
pub fn cut<'a>(
    images: &[Option<Vec<Extent>>; 2],
    json_bitmap: Option<usize>,
    data: &mut &'a [u8],
    [prior, post]: &mut [Vec<Cell<'a>>; 2],
) -> Option<()> {
    images[0].as_ref().map_or(Some(()), |extents| cut_row(extents, data, prior))?;
    if let Some(size) = json_bitmap {
        let options = usize::from(*data.split_off_first()?);
        data.split_off(..size * (options & 1))?;
    }
    images[1].as_ref().map_or(Some(()), |extents| cut_row(extents, data, post))
}

fn cut_row<'a>(extents: &[Extent], data: &mut &'a [u8], cells: &mut Vec<Cell<'a>>) -> Option<()> {
    cells.clear();
    let nulls = data.split_off(..extents.len().div_ceil(8))?;
    for (place, extent) in extents.iter().enumerate() {
        let length = match *extent {
            _ if nulls[place / 8] >> (place % 8) & 1 == 1 => None,
            Extent::Fixed(length) => Some(length),
            Extent::Counted(bytes) => Some(
                data.split_off(..bytes)?.iter().rfold(0, |all, byte| all << 8 | usize::from(*byte)),
            ),
        };
        cells.push(
            length
                .map(|length| data.split_off(..length))
                .map_or(Some(None), |cell| cell.map(Some))?,
        );
    }
    Some(())
}

pub fn has_names(map: &TableMapEvent<'_>) -> bool {
    map.iter_optional_meta().any(|field| matches!(field, Ok(OptionalMetadataField::ColumnName(_))))
}

/// `known` counts only if the binlog has no names.
pub fn shape(
    table: &str,
    map: &TableMapEvent<'_>,
    known: Option<&[Named]>,
    charsets: &Charsets,
) -> Result<Rc<Shape>> {
    let (count, known) = (map.columns_count() as usize, known.filter(|_| !has_names(map)));
    ensure!(
        has_names(map) || known.is_some_and(|columns| columns.len() == count),
        Gap(format!(
            "table \"{table}\" had columns whose names cannot be told; SET PERSIST binlog_row_metadata = FULL to have them logged"
        ))
    );
    let (mut enums, mut sets) = (Vec::new(), Vec::new());
    for field in map.iter_optional_meta() {
        match field? {
            OptionalMetadataField::EnumStrValue(all) => {
                for column in all.iter_values() {
                    enums.push(Vec::from_iter(
                        column?.values().iter().map(|label| label.value_raw().to_vec()),
                    ));
                }
            }
            OptionalMetadataField::SetStrValue(all) => {
                for column in all.iter_values() {
                    sets.push(Vec::from_iter(
                        column?.values().iter().map(|label| label.value_raw().to_vec()),
                    ));
                }
            }
            _ => {}
        }
    }
    let optional = OptionalMetaExtractor::new(map.iter_optional_meta())?;
    let (mut names, mut unsigned) = (optional.iter_column_name(), optional.iter_signedness());
    let (mut collations, mut label_collations) =
        (optional.iter_charset(), optional.iter_enum_and_set_charset());
    let (mut enums, mut sets, mut columns) = (enums.into_iter(), sets.into_iter(), Vec::new());
    for place in 0..count {
        let (column_type, metadata) = column(map, place)?;
        let (collation, logged) = match column_type {
            ColumnType::MYSQL_TYPE_ENUM => (label_collations.next(), enums.next()),
            ColumnType::MYSQL_TYPE_SET => (label_collations.next(), sets.next()),
            // MySQL lists a character set for a vector, which the library does not know.
            other if other.is_character_type() || other == ColumnType::MYSQL_TYPE_VECTOR => {
                (collations.next(), None)
            }
            _ => (None, None),
        };
        let charset = charsets.of_collation(collation.transpose()?);
        let Named { name, labels } = match known {
            Some(known) => known[place].clone(),
            None => Named {
                name: names.next().context("a column has no name")??.name().into(),
                labels: logged.and_then(|all| {
                    all.iter()
                        .map(|label| charset.decode(label).ok().map(|text| Some(text.into())))
                        .collect()
                }),
            },
        };
        let is_signed = !(column_type.is_numeric_type() && unsigned.next() == Some(true));
        let width = if column_type == ColumnType::MYSQL_TYPE_STRING { width(metadata) } else { 0 };
        columns.push((
            name,
            values::of_binlog(Description {
                column_type,
                metadata,
                is_signed,
                charset,
                width,
                labels,
            }),
        ));
    }
    Ok(Rc::new(Shape { table: table.into(), columns }))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use mysql_async::binlog::BinlogVersion;
    use mysql_async::binlog::events::{
        BinlogEventFooter, Event, EventData, FormatDescriptionEvent,
    };
    use mysql_common::binlog::consts::BinlogChecksumAlg;

    /// From MySQL 9.6.0, for `v (a varchar(5) charset latin1, v vector(2), g point, b varchar(5) charset cp1251,
    /// j json, c text charset utf8mb4, y year, u int unsigned)` with a multi-valued index on `j`.
    const MAP: &str = "9ef3386b130100000061000000c101000000007a000000000001000473686f7000017600080ff2ff0ff5fc0d03080500040405000402ff0101c00306083f33fcff000701010d010204100161017601670162016a0163017901750c01fff30aa6d3";
    const INSERT: &str = "9ef3386b1e01000000420000000302000000007a00000000001100020008ff1401e9080000000000803f0000004004cff0e8e20400f09f90986400286beebda6b023";

    pub fn event(text: &str) -> Event {
        let footer = BinlogEventFooter::new(BinlogChecksumAlg::BINLOG_CHECKSUM_ALG_CRC32);
        let format = FormatDescriptionEvent::new(BinlogVersion::Version4).with_footer(footer);
        Event::read(&format, &hex::decode(text).unwrap()[..]).unwrap()
    }

    #[test]
    fn columns_after_a_vector_keep_their_character_sets() {
        let (map, insert) = (event(MAP), event(INSERT));
        let (Ok(Some(EventData::TableMapEvent(map))), Ok(Some(EventData::RowsEvent(rows)))) =
            (map.read_data(), insert.read_data())
        else {
            panic!("they are other events");
        };
        let charsets = [(8, "latin1"), (51, "cp1251"), (63, "binary"), (255, "utf8mb4")];
        let shape = shape("v", &map, None, &charsets.into()).unwrap();
        let mut cells = Vec::new();
        cut_row(&extents(&map).unwrap(), &mut rows.rows_data(), &mut cells).unwrap();
        let values =
            shape.columns.iter().zip(cells).filter_map(|((_, decode), cell)| {
                Some(decode(cell?).unwrap().bytes().into_owned())
            });
        let vector = [1.0, 2.0].map(f32::to_le_bytes).concat();
        assert_eq!(
            Vec::from_iter(values),
            ["é".as_bytes(), &vector, "Прив".as_bytes(), "🐘".as_bytes(), b"2000", b"4000000000"]
        );
    }
}
