//! Fetches the parents that rows name, for filters that do not hold them.

use super::row_cache::{Lookup, MAX_KEYS};
use super::{Asker, Queries, QueryError};
use crate::catalog::TableOid;
use crate::digest::identity_of;
use crate::filter::{Join, Key, Parents, Path, Transition};
use crate::log::{Block, Cut, Row, RowBuf};
use crate::protocol::Lsn;
use std::collections::HashSet;
use std::sync::Arc;

const MAX_PARENT_BYTES: usize = 16 << 20;

/// A row whose key cannot be read needs no parent: the filter fails on it by itself.
fn sought<'r>(join: &Join, rows: impl Iterator<Item = Row<'r>>) -> impl Iterator<Item = Key> {
    rows.filter_map(|row| join.sought.read(row).ok()?)
}

fn rows_of(block: &Block, table: TableOid) -> impl Iterator<Item = Row<'_>> {
    let changes = block.parts.iter().flat_map(|part| block.each_change(part));
    let own = changes.filter(move |change| change.table == table);
    own.flat_map(|change| change.signed_rows().map(|(row, _)| row))
}

impl Queries {
    /// For the block's changes to a table, as they are before and after each transaction.
    pub async fn parents_of_block(
        &self,
        asker: &Asker,
        block: &Block,
        (table, path): &(TableOid, Path),
    ) -> Result<Arc<Parents>, QueryError> {
        let question = |block: &Block| identity_of(&(block.offset, table, path));
        let fetch = async {
            let (Some(first), Some(last)) = (block.parts.first(), block.parts.last()) else {
                return Ok(Arc::default());
            };
            let mut keys = HashSet::from_iter(sought(&path[0], rows_of(block, *table)));
            let (mut until, mut served) = (last.commit.lsn, Vec::new());
            let mut ahead = self.read_ahead(block.next());
            while keys.len() < MAX_KEYS / 2
                && let Some(next) = ahead.next().await?
                && Arc::ptr_eq(&next.catalog, &block.catalog)
            {
                if let Some(last) = next.parts.last().filter(|_| next.tables.contains(table)) {
                    keys.extend(sought(&path[0], rows_of(&next, *table)));
                    until = last.commit.lsn;
                    served.push(question(&next));
                }
            }
            let span = [first.commit.just_before(), until];
            let parents = Arc::new(Box::pin(self.follow(asker, path, keys, span)).await?);
            served.into_iter().for_each(|question| self.parents.insert(question, parents.clone()));
            Ok(parents)
        };
        self.parents.answer(Some(question(block)), asker, fetch).await
    }

    /// All that it takes to judge these rows of a level at both cuts.
    pub(super) async fn parents_of_rows(
        &self,
        asker: &Asker,
        (transition, level): (&Transition, usize),
        rows: &[&RowBuf],
        [from, to]: [&Cut; 2],
    ) -> Result<Parents, QueryError> {
        let filters = [&transition.before, &transition.after];
        let paths: HashSet<Path> = filters.iter().flat_map(|filter| filter.paths(level)).collect();
        let (mut parents, span) = (Parents::default(), from.span_to(to));
        for path in paths {
            let keys = sought(&path[0], rows.iter().map(|row| row.row())).collect();
            parents.extend(&Box::pin(self.follow(asker, &path, keys, span)).await?);
        }
        Ok(parents)
    }

    async fn follow(
        &self,
        asker: &Asker,
        path: &Path,
        mut keys: HashSet<Key>,
        span: [Lsn; 2],
    ) -> Result<Parents, QueryError> {
        let mut parents = Parents::default();
        for (depth, join) in path.iter().enumerate() {
            let lookup =
                Lookup { rows: &join.parent, keys: &keys, span, max_bytes: MAX_PARENT_BYTES };
            let found = self.look_up(asker, lookup, async { HashSet::new() }).await?;
            if let Some(next) = path.get(depth + 1) {
                keys =
                    sought(next, found.values().flat_map(|history| history.every_row())).collect();
            }
            parents.add(&join.parent, Arc::new(found));
        }
        Ok(parents)
    }
}
