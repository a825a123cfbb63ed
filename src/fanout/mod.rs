//! Tells connections how far the log reaches, and wakes only those that new blocks concern.
//!
//! Nothing is queued for a connection: it reads the log itself. While it is parked, the fanout
//! vouches that nothing concerned it, so it skips what went by.
//!
//! Some interests are in rows with certain parents, which only Postgres knows. The stream does not
//! wait for that: a router follows it, and wakes those listeners a little later.

use crate::catalog::{Catalog, TableOid};
use crate::filter::{Index, Interest, MAX_PROBED_BYTES, Parents, Path};
use crate::log::{Block, Offset, Progress};
use crate::notify::Notify;
use crate::protocol::{Lsn, TxnId};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::oneshot;

/// The end of what connections may read. It never lies inside a transaction.
#[derive(Clone)]
pub struct Head {
    pub offset: Offset,
    pub catalog: Arc<Catalog>,
    pub progress: Progress,
}

impl Head {
    pub fn after(last: &Block, progress: Progress) -> Head {
        Head { offset: last.next(), catalog: last.catalog.clone(), progress }
    }

    pub fn lsn(&self) -> Lsn {
        self.progress.lsn
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ListenerId(u64);

enum Attention {
    Reading,
    Parked,
    /// Nothing before this place concerned it.
    Woken(Offset, Lsn),
}

struct Entry {
    attention: Attention,
    notify: Arc<Notify>,
    needs_parents: bool,
}

struct State {
    head: Head,
    closed: bool,
    next_id: u64,
    entries: HashMap<ListenerId, Entry>,
    index: Index<ListenerId>,
    /// Those whom the blocks since the last head concern. `None` if there are no such blocks.
    concerned: Option<HashSet<ListenerId>>,
    /// The interests that need parents, and how far those have been served.
    by_parents: Index<ListenerId>,
    routed: (Offset, Lsn),
    /// Whether a block since the last head is one for the router.
    has_unrouted: bool,
    router: Arc<Notify>,
    /// Those waiting for a position, whom any progress concerns.
    eager: Vec<ListenerId>,
    writes: HashMap<TxnId, Vec<oneshot::Sender<Lsn>>>,
}

#[derive(Clone)]
pub struct Fanout(Arc<Mutex<State>>);

impl State {
    fn index_for(&mut self, interest: &Interest) -> &mut Index<ListenerId> {
        if interest.needs_parents() { &mut self.by_parents } else { &mut self.index }
    }
}

impl Entry {
    /// How far nothing has concerned it while it is parked.
    fn unconcerned_until(&self, head: &Head, routed: (Offset, Lsn)) -> (Offset, Lsn) {
        if self.needs_parents { routed } else { (head.offset, head.lsn()) }
    }

    fn wake(&mut self, head: &Head, routed: (Offset, Lsn)) {
        if let Attention::Parked = self.attention {
            let (offset, lsn) = self.unconcerned_until(head, routed);
            self.attention = Attention::Woken(offset, lsn);
            self.notify.notify();
        }
    }
}

fn note_concerned(
    index: &Index<ListenerId>,
    block: &Block,
    parents: &Parents,
    concerned: &mut HashSet<ListenerId>,
) {
    let mut visited = HashSet::default();
    // Many changes lead to the same list, which is gone through once.
    let mut visit = |list: &[ListenerId]| {
        if !list.is_empty() && visited.insert(list.as_ptr()) {
            concerned.extend(list);
        }
    };
    if !block.tables.iter().any(|table| index.is_selective(*table)) {
        return block.tables.iter().for_each(|table| visit(index.of_table(*table)));
    }
    for part in &block.parts {
        part.gaps.iter().for_each(|gap| visit(index.of_table(gap.table)));
        for change in block.each_change(part) {
            // Once for everyone, so it may read a large row a few times.
            index.concerned(
                &change,
                parents,
                MAX_PROBED_BYTES + 8 * change.row_bytes(),
                &mut visit,
            );
        }
    }
}

impl Fanout {
    pub fn new(head: Head) -> Fanout {
        Fanout(Arc::new(Mutex::new(State {
            routed: (head.offset, head.lsn()),
            head,
            by_parents: Index::default(),
            has_unrouted: false,
            router: Arc::default(),
            closed: false,
            next_id: 0,
            entries: HashMap::default(),
            index: Index::default(),
            concerned: None,
            eager: Vec::new(),
            writes: HashMap::default(),
        })))
    }

    pub fn head(&self) -> Head {
        self.0.lock().head.clone()
    }

    /// Call for each block, before the head that includes it is published.
    pub fn note(&self, block: &Block) {
        let State { index, concerned, by_parents, has_unrouted, .. } = &mut *self.0.lock();
        note_concerned(index, block, &Parents::default(), concerned.get_or_insert_default());
        *has_unrouted |= block.tables.iter().any(|table| !by_parents.of_table(*table).is_empty());
    }

    /// For the router: waits for blocks, and returns where they start and end. `None` once the log has
    /// ended.
    pub async fn unrouted(&self) -> Option<(Offset, Head)> {
        loop {
            let router = {
                let state = self.0.lock();
                if state.closed {
                    return None;
                } else if state.routed != (state.head.offset, state.head.lsn()) {
                    return Some((state.routed.0, state.head.clone()));
                }
                state.router.clone()
            };
            router.notified().await;
        }
    }

    /// The parents that it takes to route a block.
    pub fn paths_for(&self, block: &Block) -> Vec<(TableOid, Path)> {
        let state = self.0.lock();
        let of_table =
            |&table| state.by_parents.paths(table).into_iter().map(move |path| (table, path));
        block.tables.iter().flat_map(of_table).collect()
    }

    /// Wakes those whom the block concerns by its rows' parents; or, without one, all who need parents.
    pub fn route(&self, block: Option<(&Block, &Parents)>) {
        let State { by_parents, entries, head, routed, .. } = &mut *self.0.lock();
        let Some((block, parents)) = block else {
            let routed_entries = entries.values_mut().filter(|entry| entry.needs_parents);
            return routed_entries.for_each(|entry| entry.wake(head, *routed));
        };
        let mut concerned = HashSet::default();
        note_concerned(by_parents, block, parents, &mut concerned);
        for id in concerned {
            entries.get_mut(&id).into_iter().for_each(|entry| entry.wake(head, *routed));
        }
    }

    /// The router has dealt with every block before this place, which is not inside a transaction.
    pub fn routed_to(&self, offset: Offset, lsn: Lsn) {
        self.0.lock().routed = (offset, lsn);
    }

    /// `last` is the block in which this stretch's transactions end.
    pub fn publish(&self, head: Head, last: Option<&Block>) {
        let state = &mut *self.0.lock();
        let before = std::mem::replace(&mut state.head, head);
        if !Arc::ptr_eq(&before.catalog, &state.head.catalog) {
            state.entries.values_mut().for_each(|entry| entry.wake(&before, state.routed));
        }
        for id in state.concerned.take().into_iter().flatten().chain(state.eager.drain(..)) {
            if let Some(entry) = state.entries.get_mut(&id) {
                entry.wake(&before, state.routed);
            }
        }
        if std::mem::take(&mut state.has_unrouted) {
            state.router.notify();
        } else if state.routed == (before.offset, before.lsn()) {
            state.routed = (state.head.offset, state.head.lsn());
        }
        for part in last.filter(|_| !state.writes.is_empty()).iter().flat_map(|block| &block.parts)
        {
            for waiter in state.writes.remove(&part.commit.id).into_iter().flatten() {
                let _ = waiter.send(part.commit.lsn);
            }
        }
    }

    /// Tells everyone that this log has ended.
    pub fn close(&self) {
        let mut state = self.0.lock();
        state.closed = true;
        state.writes.clear();
        state.router.notify();
        state.entries.values().for_each(|entry| entry.notify.notify());
    }

    pub fn listen(&self) -> Listener {
        let mut state = self.0.lock();
        state.next_id += 1;
        let (id, notify) = (ListenerId(state.next_id), Arc::new(Notify::default()));
        let entry =
            Entry { attention: Attention::Reading, notify: notify.clone(), needs_parents: false };
        state.entries.insert(id, entry);
        Listener { fanout: self.clone(), id, notify, interests: Vec::new() }
    }

    /// Waits until the log has reached `lsn`. `None` if it ends first.
    pub async fn reach(&self, lsn: Lsn) -> Option<Head> {
        let reached =
            |state: &State| (!state.closed && state.head.lsn() >= lsn).then(|| state.head.clone());
        if let head @ Some(_) = reached(&self.0.lock()) {
            return head;
        }
        let listener = self.listen();
        loop {
            let (head, _) = listener.unpark()?;
            if head.lsn() >= lsn {
                return Some(head);
            }
            if listener.park(&head, true) {
                listener.woken().await;
            }
        }
    }

    /// Call before the write commits.
    pub fn expect(&self, id: TxnId) -> Awaited {
        let (sender, lsn) = oneshot::channel();
        let mut state = self.0.lock();
        if !state.closed {
            state.writes.entry(id).or_default().push(sender);
        }
        Awaited { fanout: self.clone(), id, lsn }
    }
}

/// One connection's interest in the log.
pub struct Listener {
    fanout: Fanout,
    id: ListenerId,
    notify: Arc<Notify>,
    interests: Vec<Arc<Interest>>,
}

impl Listener {
    /// Call while not parked.
    pub fn set_interests(&mut self, interests: &[Arc<Interest>]) {
        let addresses =
            |list: &[Arc<Interest>]| list.iter().map(Arc::as_ptr).collect::<HashSet<_>>();
        let (before, now) = (addresses(&self.interests), addresses(interests));
        let state = &mut *self.fanout.0.lock();
        for gone in self.interests.iter().filter(|held| !now.contains(&Arc::as_ptr(held))) {
            state.index_for(gone).remove(gone, self.id);
        }
        for new in interests.iter().filter(|new| !before.contains(&Arc::as_ptr(new))) {
            state.index_for(new).insert(new, self.id);
        }
        if let Some(entry) = state.entries.get_mut(&self.id) {
            entry.needs_parents = interests.iter().any(|interest| interest.needs_parents());
        }
        // The first blocks of a large transaction may have been noted already.
        state.concerned.iter_mut().for_each(|concerned| concerned.extend([self.id]));
        self.interests = interests.to_vec();
    }

    /// Fails if the log has moved on from `read`, the head that the connection has read up to.
    pub fn park(&self, read: &Head, eager: bool) -> bool {
        let state = &mut *self.fanout.0.lock();
        let place = |head: &Head| (head.offset, head.lsn(), head.progress.reflected);
        let entry = state.entries.get_mut(&self.id).filter(|_| place(&state.head) == place(read));
        let Some(entry) = entry else { return false };
        entry.attention = Attention::Parked;
        state.eager.extend(eager.then_some(self.id));
        true
    }

    /// For whatever else is to wake its connection.
    pub fn notify(&self) -> &Arc<Notify> {
        &self.notify
    }

    pub async fn woken(&self) {
        self.notify.notified().await;
    }

    /// Returns the head, and if the connection was parked, a place up to which it need not read. `None`
    /// once the log has ended.
    pub fn unpark(&self) -> Option<(Head, Option<(Offset, Lsn)>)> {
        let state = &mut *self.fanout.0.lock();
        let entry = state.entries.get_mut(&self.id).filter(|_| !state.closed)?;
        let skip = match std::mem::replace(&mut entry.attention, Attention::Reading) {
            Attention::Reading => None,
            Attention::Parked => Some(entry.unconcerned_until(&state.head, state.routed)),
            Attention::Woken(offset, lsn) => Some((offset, lsn)),
        };
        Some((state.head.clone(), skip))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.set_interests(&[]);
        self.fanout.0.lock().entries.remove(&self.id);
    }
}

/// A write whose commit is awaited in the log.
pub struct Awaited {
    fanout: Fanout,
    id: TxnId,
    lsn: oneshot::Receiver<Lsn>,
}

impl Awaited {
    /// `None` if the log ended first.
    pub async fn lsn(mut self) -> Option<Lsn> {
        (&mut self.lsn).await.ok()
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        self.lsn.close();
        let writes = &mut self.fanout.0.lock().writes;
        if let Some(waiters) = writes.get_mut(&self.id) {
            waiters.retain(|waiter| !waiter.is_closed());
            if waiters.is_empty() {
                writes.remove(&self.id);
            }
        }
    }
}
