//! Rows by key, each read from Postgres once and then kept current from the log.

use super::changes::Selector;
use super::scan::ScanRequest;
use super::{Asker, Queries, QueryError};
use crate::filter::{Histories, History, Interest, Key, KeyedRows};
use crate::log::{Cut, Row, RowBuf};
use crate::protocol::Lsn;
use quick_cache::sync::Cache;
use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::Mutex;

/// Each stretch of this much WAL has caches of its own. So no history grows long, and one who is far
/// behind neither waits for the others nor holds them up.
const STRETCH_BYTES: u64 = 16 << 20;
const MAX_CACHES: usize = 32;
/// Past this, a cache starts empty again.
const MAX_CACHE_BYTES: usize = 4 << 20;
const KEY_BYTES: usize = 128;
pub const MAX_KEYS: usize = 10_000;
const MAX_ROWS: usize = 2 * MAX_KEYS;

pub struct RowCaches(Cache<(u128, u64), Arc<Mutex<RowCache>>>);

#[derive(Default)]
struct RowCache {
    histories: Histories,
    /// They have every change up to here.
    position: Lsn,
    bytes: usize,
}

pub struct Lookup<'a> {
    pub rows: &'a KeyedRows,
    pub keys: &'a HashSet<Key>,
    /// The histories cover these positions.
    pub span: [Lsn; 2],
    /// Of what is read from Postgres.
    pub max_bytes: usize,
}

impl Default for RowCaches {
    fn default() -> RowCaches {
        RowCaches(Cache::new(MAX_CACHES))
    }
}

impl Queries {
    /// If Postgres must be asked at all, it is also asked for the keys that are `likely` to be next.
    pub(super) async fn look_up(
        &self,
        asker: &Asker,
        lookup: Lookup<'_>,
        likely: impl Future<Output = HashSet<Key>>,
    ) -> Result<Histories, QueryError> {
        let Lookup { rows, keys, span: [since, until], .. } = lookup;
        if keys.is_empty() {
            return Ok(Histories::new());
        }
        let name = (rows.id, since.0 / STRETCH_BYTES);
        let Ok(cache) =
            self.row_caches.0.get_or_insert_with(&name, || Ok::<_, Infallible>(Arc::default()));
        let mut cache = cache.lock().await;
        // Taken out, so that an asker who gives up leaves nothing half done.
        let mut kept = std::mem::take(&mut *cache);
        if kept.bytes > MAX_CACHE_BYTES || self.roll(rows, &[], &mut kept, until).await.is_err() {
            kept = RowCache { position: until, ..RowCache::default() };
        }
        *cache = kept;

        let is_missing =
            |key: &Key| cache.histories.get(key).is_none_or(|known| known.since > since);
        let missing = HashSet::from_iter(keys.iter().filter(|key| is_missing(key)).cloned());
        if !missing.is_empty() {
            let mut all = likely.await;
            all.retain(is_missing);
            all.extend(missing.iter().cloned());
            let mut fetched =
                match Box::pin(self.fetch(asker, Lookup { keys: &all, ..lookup })).await {
                    Err(QueryError::TooMuch) if all.len() > missing.len() => {
                        Box::pin(self.fetch(asker, Lookup { keys: &missing, ..lookup })).await?
                    }
                    fetched => fetched?,
                };
            // Each who is behind has keys of their own, and must not read all the log for them.
            let interests = [rows.interest(fetched.histories.keys())];
            self.roll(rows, &interests, &mut fetched, cache.position).await?;
            cache.bytes += fetched.bytes;
            cache.histories.extend(fetched.histories);
        }
        Ok(keys.iter().map(|key| (key.clone(), cache.histories[key].clone())).collect())
    }

    async fn fetch(&self, asker: &Asker, lookup: Lookup<'_>) -> Result<RowCache, QueryError> {
        let Lookup { rows, keys, span: [at, _], max_bytes } = lookup;
        let wanted_key =
            |row: Row<'_>| rows.key.read(row).map(|key| key.filter(|key| keys.contains(key)));
        let wants = |row: Row<'_>| wanted_key(row) != Ok(None);
        let interests = &[rows.interest(keys.iter())];
        let selector = Selector { projection: &rows.projection, interests, wants: &wants };
        let condition = rows.key.sql(keys.iter());
        let request = ScanRequest { selector, condition, limit: Some(MAX_ROWS), reader: None, at };
        let mut scan = Box::pin(self.scan(&self.lookups, asker, request)).await?;

        let (mut found, mut bytes) = (HashMap::<Key, Vec<RowBuf>>::new(), 0);
        while let Some(row) = scan.next().await? {
            let Some(key) = wanted_key(row.row())? else { continue };
            bytes += row.memory();
            if bytes > max_bytes {
                return Err(QueryError::TooMuch);
            }
            found.entry(key).or_default().push(row);
        }
        let history = |key: &Key| History::new(at, found.remove(key).unwrap_or_default()).into();
        let histories = keys.iter().cloned().zip(keys.iter().map(history)).collect();
        Ok(RowCache { histories, position: at, bytes: bytes + KEY_BYTES * keys.len() })
    }

    async fn roll(
        &self,
        rows: &KeyedRows,
        interests: &[Arc<Interest>],
        cache: &mut RowCache,
        to: Lsn,
    ) -> Result<(), QueryError> {
        let cuts = [cache.position, to].map(Cut::at);
        if to > cache.position && !cache.histories.is_empty() {
            self.each_change(&rows.projection, interests, cuts.each_ref(), |part, change, _| {
                let mut known = Vec::new();
                for (row, sign) in change.signed_rows() {
                    if let Some(key) =
                        rows.key.read(row)?.filter(|key| cache.histories.contains_key(key))
                    {
                        known.push((
                            key,
                            rows.projection.of(row).ok_or(QueryError::Altered)?,
                            sign,
                        ));
                    }
                }
                // Most updates are of other columns.
                if matches!(&known[..], [(_, prior, _), (_, post, _)] if prior == post) {
                    return Ok(());
                }
                for (key, row, sign) in known {
                    cache.bytes += row.memory();
                    let history = cache.histories.get_mut(&key).expect("it was just found");
                    Arc::make_mut(history).note(&part.commit, row, sign);
                }
                Ok(())
            })
            .await?;
        }
        cache.position = cache.position.max(to);
        Ok(())
    }
}
