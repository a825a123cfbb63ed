//! Keeps what others' cascades need: a snapshot from a moment ago, and what was found in earlier ones.

use super::cascade::{Cascaded, Search};
use super::catalog::Catalog;
use super::database::Lease;
use super::entry::Change;
use super::overlay::Overlay;
use super::position::Position;
use anyhow::{Context, Result};
use pgwake_protocol::Lsn;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use tokio::task::spawn_local;

const MAX_OVERLAY_BYTES: usize = 16 << 20;
const MAX_FOUND_BYTES: usize = 64 << 20;

/// The savepoint lets go of a table after each query, so that no `ALTER TABLE` waits for a snapshot.
pub const OPENING: &str =
    "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY; SAVEPOINT unlocked";
const ENDING: &str = "; ROLLBACK TO unlocked";

/// Its overlay is begun first, so that the two together lack no change.
#[derive(Default)]
pub struct Snapshot {
    overlay: Overlay,
    /// With a place in the binlog after which it has nothing.
    pub opened: Option<(Lease, Lsn)>,
}

/// The reader's. Another task fills `next` whenever it is empty.
#[derive(Default)]
pub struct Snapshots {
    current: Option<Snapshot>,
    pub next: Rc<RefCell<Option<Snapshot>>>,
}

/// A row's change: the start of its transaction, the number of its event there, and its own in that.
pub type Place = (Position, u32, u32);

/// For clients that come later. The oldest go first.
#[derive(Default)]
pub struct Found {
    all: BTreeMap<(u32, Place), Rc<Cascaded>>,
    bytes: usize,
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if let Some((lease, _)) = self.opened.take() {
            spawn_local(lease.roll_back());
        }
    }
}

impl Snapshots {
    /// Call before each transaction.
    pub fn advance(&mut self, start: Lsn) {
        let has_passed =
            |next: &mut Snapshot| next.opened.as_ref().is_some_and(|(_, lsn)| *lsn <= start);
        if let Some(next) = self.next.borrow_mut().take_if(has_passed) {
            self.current = Some(next);
        }
    }

    pub fn apply(&mut self, catalog: &Catalog, change: &Change) {
        for snapshot in [&mut self.current, &mut *self.next.borrow_mut()] {
            snapshot.iter_mut().for_each(|snapshot| snapshot.overlay.apply(catalog, change));
            snapshot.take_if(|snapshot| snapshot.overlay.bytes > MAX_OVERLAY_BYTES);
        }
    }

    /// After a change that the overlays cannot follow.
    pub fn discard(&mut self) {
        self.current = None;
        self.next.take();
    }

    pub async fn search(
        &mut self,
        catalog: &Catalog,
        cause: &Change,
        spent: &mut usize,
    ) -> Result<Cascaded> {
        let Snapshot { overlay, opened } =
            self.current.as_mut().context("there is no snapshot from before it")?;
        let (mut lease, lsn) = opened.take().context("its snapshot has failed")?;
        let cascaded = Search { catalog, connection: &mut lease, overlay, ending: ENDING, spent }
            .run(cause)
            .await?;
        *opened = Some((lease, lsn));
        Ok(cascaded)
    }
}

impl Found {
    pub fn get(&self, place: Place) -> Option<Rc<Cascaded>> {
        self.all.get(&(place.0.file_time, place)).cloned()
    }

    pub fn insert(&mut self, place: Place, cascaded: Rc<Cascaded>) {
        self.bytes += cascaded.bytes();
        self.bytes -= self
            .all
            .insert((place.0.file_time, place), cascaded)
            .map_or(0, |earlier| earlier.bytes());
        while self.bytes > MAX_FOUND_BYTES
            && let Some((_, oldest)) = self.all.pop_first()
        {
            self.bytes -= oldest.bytes();
        }
    }
}
