//! Which changes of a block concern an interest. It is to those who catch up what the
//! [`Index`](super::Index) is to those who are live: each block is looked through once for them all.

use super::index::{Interest, MAX_PROBED_BYTES, each_hash};
use super::parents::{Parents, Route};
use super::value::Fuel;
use crate::catalog::TableOid;
use crate::log::{Block, Change, Offset};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;

/// 4 MiB, which covers the part of the log that is in memory.
const MAX_ENTRIES: usize = 256 << 10;
/// What a page counts for, besides its entries.
const PAGE_WEIGHT: usize = 16;

/// For one log.
#[derive(Default)]
pub struct Directory(Mutex<Pages>);

#[derive(Default)]
struct Pages {
    by_subject: HashMap<(Offset, TableOid, Route), Arc<Page>>,
    weight: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// Among a block's parts.
    pub part: u32,
    /// Where the change starts among that part's bytes.
    pub start: u32,
}

#[derive(Default)]
struct Page {
    /// Each `TRUNCATE`, and each change that the route cannot read.
    for_anyone: Vec<Place>,
    /// Hashes of values with their places, sorted.
    by_value: Vec<(u64, Place)>,
}

impl Directory {
    /// The places of the changes that may concern any of these, in order. `None` if all may.
    pub fn look_up<'a>(
        &self,
        block: &Block,
        parents: &Parents,
        interests: impl Iterator<Item = &'a Interest>,
    ) -> Option<Vec<Place>> {
        let mut places = Vec::new();
        for interest in interests.filter(|interest| block.tables.contains(&interest.table)) {
            // Without a route there is no page to tell of a `TRUNCATE`.
            for (route, hashes) in interest.terms.as_ref().filter(|terms| !terms.is_empty())? {
                let page = self.page(block, interest.table, route, parents)?;
                places.extend(&page.for_anyone);
                if hashes.len() > page.by_value.len() {
                    places.extend(
                        page.by_value
                            .iter()
                            .filter(|entry| hashes.contains(&entry.0))
                            .map(|entry| entry.1),
                    );
                    continue;
                }
                for hash in hashes {
                    let from =
                        &page.by_value[page.by_value.partition_point(|entry| entry.0 < *hash)..];
                    places.extend(
                        from.iter().take_while(|entry| entry.0 == *hash).map(|entry| entry.1),
                    );
                }
            }
        }
        places.sort_unstable();
        Some(places)
    }

    fn page(
        &self,
        block: &Block,
        table: TableOid,
        route: &Route,
        parents: &Parents,
    ) -> Option<Arc<Page>> {
        let subject = (block.offset, table, route.clone());
        if let Some(page) = self.0.lock().by_subject.get(&subject) {
            return Some(page.clone());
        }
        if !parents.covers(&route.path) {
            return None;
        }
        let (page, pages) = (Arc::new(Page::of(block, table, route, parents)), &mut *self.0.lock());
        if pages.weight > MAX_ENTRIES {
            *pages = Pages::default();
        }
        pages.weight += PAGE_WEIGHT + page.by_value.len() + page.for_anyone.len();
        pages.by_subject.insert(subject, page.clone());
        Some(page)
    }
}

impl Page {
    fn of(block: &Block, table: TableOid, route: &Route, parents: &Parents) -> Page {
        let mut page = Page::default();
        for (index, part) in block.parts.iter().enumerate() {
            let changes = block.changes(part);
            let mut rest = changes;
            loop {
                let place =
                    Place { part: index as u32, start: (changes.len() - rest.len()) as u32 };
                let Ok(change) = Change::read(&mut rest) else { break };
                if change.table != table {
                    continue;
                }
                let note = |hash| page.by_value.push((hash, place));
                if each_hash(route, &change, parents, &Fuel::new(MAX_PROBED_BYTES), note).is_none()
                {
                    page.for_anyone.push(place);
                }
            }
        }
        page.by_value.sort_unstable();
        page.by_value.dedup();
        page
    }
}
