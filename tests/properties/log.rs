use crate::{Damage, seeded};
use pgwake::catalog::TableOid;
use pgwake::log::embedded::{EmbeddedLog as Log, Folder};
use pgwake::log::{BlockBuilder, Change, Commit, Label, Retention, Row, Span};
use pgwake::postgres::value::{Encoding, RowEncoder};
use pgwake::protocol::{ChangeKind, HistoryId, Lsn, TxnId, Xid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use std::path::{Path, PathBuf};
use std::time::Duration;

const START: Lsn = Lsn(100);

/// For each transaction, the size of the one row in each of its parts.
fn transactions() -> impl Strategy<Value = Vec<Vec<usize>>> {
    vec(vec(prop_oneof![9 => 0..300_usize, 1 => 0..90_000_usize], 1..4), 1..30)
}

fn retention(bytes: u64) -> Retention {
    Retention { age: Duration::from_secs(3600), bytes }
}

fn create(folder: &Path, retention: Retention) -> Log {
    let label = Label { history: HistoryId(uuid::Uuid::nil()), slot: "slot".into() };
    Log::create(Folder::lock(folder).unwrap(), retention, label, START, Default::default()).unwrap()
}

fn open(folder: &Path, retention: Retention) -> Option<Log> {
    Log::open(Folder::lock(folder).unwrap(), retention).unwrap()
}

/// Returns each part's LSN and row. With `is_torn`, the last transaction never gets its end.
fn append(log: &Log, transactions: &[Vec<usize>], is_torn: bool) -> Vec<(Lsn, String)> {
    let (encoder, mut written) = (RowEncoder::new([("body", &Encoding::Text)]), Vec::new());
    for (number, sizes) in transactions.iter().enumerate() {
        let before = log.last().span.end;
        let (lsn, xid) = (Lsn(before.0 + 10), Xid(before.0));
        let commit =
            Commit { xid, id: TxnId::derived_from(xid), lsn, time: jiff::Timestamp::UNIX_EPOCH };
        let never_ends = is_torn && number + 1 == transactions.len();
        for (part, size) in sizes.iter().enumerate() {
            let (body, mut changes, mut block) = (
                format!("{lsn} {part} {}", "x".repeat(*size)),
                Vec::new(),
                BlockBuilder::default(),
            );
            Change::write(ChangeKind::Insert, TableOid(1), &mut changes);
            Row::write(&encoder, [Some(body.as_bytes())], &mut changes).unwrap();
            let more = never_ends || part + 1 < sizes.len();
            block.push(&commit, more, &[], &changes);
            let span = Span {
                after: if part == 0 { before } else { lsn },
                end: if more { before } else { lsn },
                settled: before,
            };
            log.append(block, span, &log.last().catalog);
            written.extend((!never_ends).then(|| (lsn, format!(r#""body":"{body}""#))));
        }
    }
    written
}

fn read_after(log: &Log, lsn: Lsn) -> anyhow::Result<Vec<(Lsn, String)>> {
    let (mut cursor, end, mut rows) = (log.seek(lsn)?.offset, log.last().next(), Vec::new());
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    while cursor < end {
        for block in runtime.block_on(log.read(cursor, end))? {
            for part in block.parts.iter().filter(|part| part.commit.lsn > lsn) {
                let row = Change::read(&mut block.changes(part))?.post.unwrap();
                rows.extend(
                    row.fields()
                        .map(|field| (part.commit.lsn, String::from_utf8_lossy(field).into())),
                );
            }
            cursor = block.next();
        }
    }
    Ok(rows)
}

fn between(written: &[(Lsn, String)], after: Lsn, end: Lsn) -> Vec<(Lsn, String)> {
    written.iter().filter(|(lsn, _)| after < *lsn && *lsn <= end).cloned().collect()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> =
        std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn size(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_position_reads_on_exactly_after_stops_in_the_middle_of_a_transaction(runs in vec((transactions(), any::<bool>()), 1..4), from: Index) {
        let (folder, mut written) = (tempfile::tempdir().unwrap(), Vec::new());
        let mut log = create(folder.path(), retention(8 << 20));
        for (transactions, is_torn) in runs {
            written.extend(append(&log, &transactions, is_torn));
            drop(log);
            log = open(folder.path(), retention(8 << 20)).unwrap();
            let end = written.last().map_or(START, |(lsn, _)| *lsn);
            let lsn = Lsn(START.0 + from.index((end.0 - START.0 + 1) as usize) as u64);
            prop_assert_eq!(log.last().span.end, end);
            prop_assert!(read_after(&log, lsn).unwrap() == between(&written, lsn, end));
        }
    }

    #[test]
    fn trimming_keeps_the_newest_bytes_and_little_more(transactions in transactions(), bytes in 1_000..100_000_u64) {
        let folder = tempfile::tempdir().unwrap();
        let log = create(folder.path(), retention(bytes));
        let written = append(&log, &transactions, false);
        log.close();
        let (start, end) = (log.start_lsn(), log.last().span.end);
        prop_assert!(read_after(&log, start).unwrap() == between(&written, start, end));
        prop_assert!(log.seek(Lsn(start.0 - 1)).is_err());
        let largest = transactions.iter().map(|sizes| sizes.iter().sum::<usize>()).max().unwrap() as u64;
        prop_assert!(start == START || size(folder.path()) >= bytes);
        prop_assert!(size(folder.path()) <= bytes + bytes / 16 + largest + 1_000);
    }

    #[test]
    fn damage_can_shorten_the_log_but_never_alters_it_or_leaves_a_hole(
        transactions in transactions(), victim: Index, damage in Damage::strategy(),
    ) {
        let (folder, limit) = (tempfile::tempdir().unwrap(), retention(500_000));
        let written = append(&create(folder.path(), limit), &transactions, false);
        let file = victim.get(&files(folder.path())).clone();
        std::fs::write(&file, damage.applied_to(std::fs::read(&file).unwrap())).unwrap();
        let has_newer_segments = files(folder.path()).iter().rev().skip(2).any(|older| *older == file);
        let log = open(folder.path(), retention(u64::MAX));
        if has_newer_segments {
            prop_assert_eq!(log.as_ref().map(|log| log.last().span.end), written.last().map(|(lsn, _)| *lsn));
        }
        if let Some(log) = log {
            let (start, end) = (log.start_lsn(), log.last().span.end);
            prop_assert!(read_after(&log, start).unwrap() == between(&written, start, end));
        }
    }
}

#[test]
fn what_has_left_memory_is_read_from_disk_and_checked() {
    let folder = tempfile::tempdir().unwrap();
    let log = create(folder.path(), retention(64 << 20));
    let written = append(&log, &vec![vec![50_000, 10, 50_000]; 200], false);
    log.close();
    // Past the place that is damaged below, which would otherwise stay in the cache.
    let later = Lsn(written[10].0.0 + 1);
    assert!(read_after(&log, later).unwrap() == between(&written, later, Lsn(u64::MAX)));

    let oldest = &files(folder.path())[0];
    let mut bytes = std::fs::read(oldest).unwrap();
    bytes[300_000] ^= 1;
    std::fs::write(oldest, bytes).unwrap();
    assert!(read_after(&log, START).is_err() && log.durable().borrow().failure.is_some());
}

#[test]
fn a_log_from_a_newer_release_is_refused_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("label.json"), r#"{"format": 99, "other": 1}"#).unwrap();
    let error = Log::open(Folder::lock(folder.path()).unwrap(), retention(1)).err().unwrap();
    assert!(error.to_string().contains("newer pgwake"));
}
