//! What one screen reads from Postgres, as its user and in one snapshot, which begins at the first need.

use super::Member;
use super::advice::SlowRead;
use super::signed_rows::Wanted;
use crate::access::{Selection, View};
use crate::catalog::Table;
use crate::filter::{Fault, Filter};
use crate::log::{Cut, Row, RowBuf};
use crate::offload::{aside, offload};
use crate::pool::Pool;
use crate::postgres::Visibility;
use crate::postgres::value::{Encoding, RowEncoder};
use crate::protocol::{Code, Lsn, MAX_GROUPS, MAX_SCREEN_BYTES};
use crate::query::{Asker, Queries, QueryError};
use crate::screen::sql::{self, Answer, Query, Since};
use crate::screen::{
    Comparer, Draft, MAX_SPARE_BYTES, Node, Reading, SignedRows, too_many_bytes, too_many_groups,
};
use crate::snapshot::{Rows, Snapshot};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Further behind, one difference for all that has happened since is quicker than a query for each step.
const MAX_LAG_TO_READ: Duration = Duration::from_millis(100);
/// Postgres is told the keys of those rows.
const MAX_ROWS_SINCE: usize = 50_000;
/// With an index, a read takes well under the first, and the second for each row.
const SLOW_READ: Duration = Duration::from_millis(10);
const SLOW_ROW: Duration = Duration::from_micros(20);

pub struct Reader<'a> {
    queries: &'a Queries,
    pub(super) asker: &'a Asker,
    pool: &'a Pool,
    subsets: Vec<(&'a View, &'a Selection)>,
    open: Option<(Snapshot, Cut)>,
    /// For queried subsets, the tables to lock.
    behind: Option<Vec<Arc<Table>>>,
    /// Its screen has lately been too slow for the stream to wait for.
    pub(super) is_barred: bool,
    /// The bytes that its screen may hold.
    pub room: usize,
    pub slow_reads: Vec<SlowRead>,
}

impl Queries {
    pub fn reader<'a>(
        &'a self,
        asker: &'a Asker,
        subsets: Vec<(&'a View, &'a Selection)>,
    ) -> Reader<'a> {
        Reader {
            queries: self,
            asker,
            pool: if asker.is_in_a_hurry() { &self.steps } else { &self.snapshots },
            subsets,
            open: None,
            behind: None,
            is_barred: false,
            room: MAX_SCREEN_BYTES,
            slow_reads: Vec::new(),
        }
    }

    /// For queried subsets, which read these tables among others.
    pub(in crate::query) fn queried_reader<'a>(
        &'a self,
        asker: &'a Asker,
        subsets: Vec<(&'a View, &'a Selection)>,
        tables: Vec<Arc<Table>>,
    ) -> Reader<'a> {
        Reader { pool: &self.queried.pool, behind: Some(tables), ..self.reader(asker, subsets) }
    }
}

impl Reader<'_> {
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// `filter` has no sets yet.
    pub async fn filter_at(
        &mut self,
        view: &View,
        filter: Filter,
        at: Lsn,
    ) -> Result<Filter, QueryError> {
        if filter.program.sets.is_empty() {
            return Ok(filter);
        }
        let (queries, asker) = (self.queries, self.asker);
        let (snapshot, cut) = self.open().await?;
        let filter = queries.filter_in(snapshot, filter).await;
        let filter = filter.map_err(|error| explained(error, snapshot, view))?;
        Ok(queries.transition(asker, &filter, [cut, &Cut::at(at)], false).await?.after)
    }

    /// Call it unless a query may be under way, which dropping it cancels.
    pub fn end(&mut self) {
        if let Some((snapshot, _)) = self.open.take() {
            tokio::spawn(snapshot.end());
        }
    }

    /// Postgres's answer, and the rows that were there at the position and are not in it.
    pub(super) async fn read(
        &mut self,
        member: &Member<'_>,
        reading: &Reading,
        at: Lsn,
    ) -> Result<(Answer, Vec<RowBuf>), QueryError> {
        let (plan, view, at) = (member.plan(), member.view, Cut::at(at));
        let (leading, mut condition) = (member.leading_column(), view.condition_sql());
        if let Some((_, test)) = &leading {
            condition = format!("({condition}) and ({test})");
        }
        let write = |since: &Since| {
            let bytes = reading.keys() + since.gained.len() + since.lost.len();
            aside(bytes, || sql::reading(plan, &condition, reading, since))
        };
        // Its rows are those of the snapshot, wherever that lies.
        if view.is_queried() {
            return Ok((self.select(view, write(&Since::default())?).await?, Vec::new()));
        }
        // Mostly, no row that it reads has changed since the position.
        if self.is_brief()
            && let Some((answer, cut)) = self.select_once(view, write(&Since::default())?).await?
            && self.since(member, reading, [&at, &cut]).await?.is_empty()
        {
            return Ok((answer, Vec::new()));
        }
        let cut = self.open().await?.1.clone();
        let since = self.since(member, reading, [&at, &cut]).await?;
        let (query, began) = (write(&since)?, Instant::now());
        let answer = self.select(view, query).await?;
        if began.elapsed() > SLOW_READ + SLOW_ROW * answer.rows.len() as u32 {
            self.slow_reads
                .push(SlowRead { plan: plan.clone(), leading: leading.map(|(column, _)| column) });
        }
        Ok((answer, since.lost))
    }

    /// What takes the base to the snapshot, if only the rows with the member's changed keys differ.
    pub(super) async fn reread(
        &mut self,
        member: &Member<'_>,
        base: &Node,
    ) -> Result<SignedRows, QueryError> {
        let plan = member.plan();
        let query = sql::rereading(plan, &member.view.condition_sql(), member.changed_keys)?;
        let found = self.select(member.view, query).await?.rows;
        let keys = member
            .changed_keys
            .iter()
            .chain(&found)
            .map(|row| Some(plan.key_in(row.row())?.row().to_json()));
        let keys = keys.collect::<Option<foldhash::HashSet<_>>>().ok_or(Fault)?;
        let held = base.held_rows().filter(|item| keys.contains(&*item.key));
        let mut counts = HashMap::<_, _>::from_iter(held.map(|item| (item.row.clone(), -1)));
        found.into_iter().for_each(|row| *counts.entry(row).or_default() += 1);
        Ok(counts.into_iter().filter(|(_, sign)| *sign != 0).collect())
    }

    /// From the position to the snapshot.
    async fn since(
        &self,
        member: &Member<'_>,
        reading: &Reading,
        cuts: [&Cut; 2],
    ) -> Result<Since, QueryError> {
        let (Reader { queries, asker, .. }, plan) = (self, member.plan());
        if !queries.are_apart(cuts).await? {
            return Ok(Since::default());
        }
        let mut transition = None;
        if let Some(own) = member.transition {
            transition = Some(Box::pin(queries.transition(asker, &own.after, cuts, true)).await?);
        }
        let onward = Member { transition: transition.as_ref(), ..*member };
        let wants = |row: Row<'_>| reading.covers(plan, row);
        let interests = plan.has_parent().then(Vec::new);
        let wanted = Wanted { wants: &wants, interests, is_worth_a_scan: !asker.is_in_a_hurry() };
        let rows = Box::pin(queries.signed_rows(asker, &onward, wanted, cuts)).await?;
        if rows.len() > MAX_ROWS_SINCE {
            return Err(QueryError::TooMuch);
        }
        let mut since = Since::default();
        for (row, sign) in rows {
            if sign > 0 { &mut since.gained } else { &mut since.lost }.push(row);
        }
        Ok(since)
    }

    /// Does the work again until Postgres has ranked all that only it can order. It costs as
    /// much as binding `bytes` of SQL.
    pub(super) async fn with_ranks(
        &mut self,
        view: &View,
        bytes: usize,
        work: impl Fn(&Comparer) -> Result<Draft, Fault>,
    ) -> Result<Draft, QueryError> {
        let mut comparer = Comparer::default();
        loop {
            let (work, comparer) = (&work, &mut comparer);
            let attempt = || (work(comparer), comparer.take_questions());
            let (draft, questions) = offload(self.asker.user(), bytes, attempt).await;
            if questions.is_empty() {
                return Ok(draft?);
            }
            for (term, values) in questions {
                let rank =
                    |row: &RowBuf| str::from_utf8(row.row().values().next()??).ok()?.parse().ok();
                let ranks = Box::pin(self.rank(view, &sql::ranking(&term, &values)?)).await?;
                let ranks = ranks.rows.iter().map(rank).collect::<Option<Vec<i64>>>();
                let ranks = ranks.filter(|ranks| ranks.len() == values.len()).ok_or(Fault)?;
                comparer.answer(term, values.into_iter().zip(ranks));
            }
        }
    }

    async fn rank(&mut self, view: &View, sql: &str) -> Result<Answer, QueryError> {
        let query = || {
            let encoder = RowEncoder::new([("rank", &Encoding::Number)]);
            Query { sql: sql.into(), encoder, has_groups: false, needed_rows: None }
        };
        if self.is_brief()
            && let Some((answer, _)) = self.select_once(view, query()).await?
        {
            return Ok(answer);
        }
        self.select(view, query()).await
    }

    /// The stream waits for it, and it has needed no lasting snapshot so far.
    fn is_brief(&self) -> bool {
        self.asker.is_in_a_hurry() && self.open.is_none()
    }

    /// In a snapshot of its own. `None` if it fails, since only a snapshot that stays can tell why.
    async fn select_once(
        &self,
        view: &View,
        Query { sql, encoder, has_groups, needed_rows }: Query,
    ) -> Result<Option<(Answer, Cut)>, QueryError> {
        let Some(identity) = &self.asker.identity else { return Ok(None) };
        let (settled, room) = (self.before_a_snapshot()?, self.room);
        let read =
            async move |rows| collect(rows, has_groups, needed_rows, (room, usize::MAX)).await;
        let source = (self.pool, &self.queries.limits);
        match Snapshot::once(source, identity, view.tables(), (&sql, encoder), read).await {
            Ok((answer, visibility)) => Ok(Some((answer, self.place(settled, &visibility).await?))),
            Err(QueryError::Failed(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn select(&mut self, view: &View, query: Query) -> Result<Answer, QueryError> {
        self.open().await?;
        // Taken out, so that a query that is given up does not outlive its snapshot.
        let (mut snapshot, cut) = self.open.take().expect("it was just opened");
        let read = async {
            let rows = snapshot.select(view.role(), &query.sql, query.encoder).await?;
            let most =
                if view.is_queried() { self.queries.limits.max_queried_rows } else { usize::MAX };
            collect(rows, query.has_groups, query.needed_rows, (self.room, most)).await
        };
        let found = read.await.map_err(|error| explained(error, &snapshot, view))?;
        self.open = Some((snapshot, cut));
        Ok(found)
    }

    pub(in crate::query) async fn open(&mut self) -> Result<&mut (Snapshot, Cut), QueryError> {
        if self.open.is_none() {
            Box::pin(self.begin()).await?;
        }
        Ok(self.open.as_mut().expect("it has begun"))
    }

    async fn begin(&mut self) -> Result<(), QueryError> {
        let Reader { queries, asker, pool, .. } = *self;
        let (identity, settled) = (asker.identity.as_ref(), self.before_a_snapshot()?);
        let tables = self.subsets.iter().flat_map(|(view, _)| view.tables());
        let snapshot = match (identity, &self.behind) {
            (Some(identity), Some(tables)) => {
                Snapshot::begin_to_query(pool, &queries.limits, identity, tables.iter()).await?
            }
            (Some(identity), None) if asker.is_in_a_hurry() => {
                Snapshot::begin_briefly(pool, &queries.limits, identity, tables).await?
            }
            _ => Snapshot::begin(pool, &queries.limits, identity, tables).await?,
        };
        match self.place(settled, &snapshot.visibility).await {
            Ok(cut) => self.open = Some((snapshot, cut)),
            Err(error) => {
                snapshot.end().await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// The position up to which queries see everything.
    fn before_a_snapshot(&self) -> Result<Lsn, QueryError> {
        if self.asker.is_in_a_hurry() && (self.is_barred || self.asker.lag > MAX_LAG_TO_READ) {
            return Err(QueryError::Late);
        }
        Ok(self.queries.source.fanout.head().progress.settled)
    }

    async fn place(&self, settled: Lsn, visibility: &Visibility) -> Result<Cut, QueryError> {
        let is_logged = self.subsets.iter().all(|(view, _)| view.table.is_logged());
        let (cut, catalog) = self.queries.place(settled, visibility, is_logged).await?;
        let holds = |(view, selection): &(&View, &Selection)| {
            view.holds_under(&catalog, selection, view.role())
        };
        self.subsets.iter().all(holds).then_some(cut).ok_or(QueryError::Altered)
    }
}

async fn collect(
    mut rows: Rows,
    has_groups: bool,
    needed_rows: Option<usize>,
    (room, max_rows): (usize, usize),
) -> Result<Answer, QueryError> {
    let (mut found, mut bytes, mut spare_bytes) = (Answer::default(), 0, 0);
    while let Some(row) = rows.next().await?.map(Row::to_buf) {
        if needed_rows.is_some_and(|needed| found.rows.len() >= needed) {
            spare_bytes += row.memory();
            found.is_cut = spare_bytes > MAX_SPARE_BYTES;
            if found.is_cut {
                continue;
            }
        }
        bytes += row.memory();
        if bytes > room {
            let has_too_many = has_groups && found.rows.len() > MAX_GROUPS;
            let refusal = if has_too_many { too_many_groups() } else { too_many_bytes() };
            return Err(QueryError::Refused(refusal));
        }
        if found.rows.len() == max_rows {
            return Err(QueryError::Refused(Code::TooLarge.because(format!(
                "it is queried, and has more than the {max_rows} rows of --max-queried-rows; \
                 give a `limit`, or narrow it with `where`"
            ))));
        }
        found.rows.push(row);
    }
    Ok(found)
}

fn explained(error: QueryError, snapshot: &Snapshot, view: &View) -> QueryError {
    match error {
        QueryError::Failed(error) => {
            snapshot.refusal_of(error, view).map_or_else(QueryError::Failed, QueryError::Refused)
        }
        other => other,
    }
}
