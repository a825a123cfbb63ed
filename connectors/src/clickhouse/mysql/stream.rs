//! The binlog, event by event.

use super::Position;
use super::cascades::ForeignKeys;
use super::names::{self, Outlook};
use super::parent::{self, Parent};
use crate::clickhouse::batch::Batch;
use crate::clickhouse::model::{Action, Change, Gap, Place, Shape};
use crate::clickhouse::source::{Stream, Stretch};
use crate::clickhouse::writer::Outdated;
use crate::mysql::binlog::{self, RowFormat};
use crate::mysql::connection::{Address, SILENCE_LIMIT};
use crate::mysql::gtid::{GtidSet, server_of};
use crate::mysql::layout;
use crate::mysql::statement::{Effect, Named, Scope};
use crate::retry::interrupted;
use anyhow::{Context, Result, anyhow, ensure};
use mysql_async::BinlogStream;
use mysql_async::binlog::EventType;
use mysql_async::binlog::events::{
    Event, EventData, GtidEvent, QueryEvent, RowsEventData, TableMapEvent,
};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use tokio::time::{Instant, timeout_at};

pub struct Binlog {
    address: Address,
    events: BinlogStream,
    heard: Instant,
    scope: Scope,
    /// By the ids that events have for tables.
    layouts: HashMap<u64, Layout>,
    outlook: Option<Outlook>,
    foreign_keys: ForeignKeys,
    position: Position,
    until: Option<GtidSet>,
    has_ended: bool,
    place: Place,
    transaction: Transaction,
    /// `None` unless gaps may be passed over.
    warned: Option<HashSet<String>>,
}

#[derive(Default)]
struct Transaction {
    has_begun: bool,
    is_xa: bool,
    has_copied_rows: bool,
    original_time: u64,
}

struct Layout {
    format: RowFormat,
    /// For a table that is copied.
    shape: Option<Rc<Shape>>,
    parent: Option<Parent>,
}

impl Binlog {
    pub async fn open(
        address: Address,
        foreign_keys: ForeignKeys,
        Stretch { tables, from, until }: Stretch<'_, Position>,
    ) -> Result<Binlog> {
        let mut connection = address.connect().await?;
        let purged = connection.gtids("gtid_purged").await?;
        let mut position = from.cloned().unwrap_or_else(|| purged.clone().into());
        position.names.retain(|table, _| tables.contains(table));
        let start = &position.executed;
        ensure!(
            start.includes(&purged),
            Gap(format!("MySQL has purged {purged}, and the position is {start}"))
        );
        ensure!(
            connection.awaits(&start.to_string()).await?,
            Gap(format!(
                "MySQL has not got as far as {start}, as after a restore, or on another server"
            ))
        );

        let scope = Scope::read(&mut connection, tables.into()).await?;
        let is_minimal = connection.value("SELECT @@GLOBAL.binlog_row_metadata").await? != "FULL";
        let mut binlog = Binlog {
            events: address.binlog(start, false).await?,
            heard: Instant::now(),
            scope,
            address,
            layouts: HashMap::new(),
            outlook: None,
            foreign_keys,
            has_ended: until.is_some_and(|until| start.includes(&until.executed)),
            position,
            until: until.map(|position| position.executed.clone()),
            place: Place::default(),
            transaction: Transaction::default(),
            warned: from.is_none().then(HashSet::new),
        };
        // While there is little binlog to look through, and before a migration hides them.
        for table in tables.iter().filter(|_| is_minimal && from.is_some()) {
            binlog.learn_names(table).await?;
        }
        Ok(binlog)
    }

    async fn learn_names(&mut self, table: &str) -> Result<()> {
        let (Position { executed, names, .. }, Place { server, transaction, .. }) =
            (&mut self.position, &self.place);
        if !names.contains_key(table) {
            let outlook = match self.outlook.take() {
                Some(outlook) => outlook,
                None => Outlook::read(&self.address, &self.scope, executed).await?,
            };
            let has_passed = |source: &str, number| {
                (source, number) == (server, *transaction) || executed.has(source, number, number)
            };
            names.extend(
                self.outlook
                    .insert(outlook)
                    .columns(table, has_passed)
                    .map(|columns| (table.into(), columns)),
            );
            self.heard = Instant::now();
        }
        Ok(())
    }

    /// For a gap in rows, which may be a label that no row had when it was last sought. If one has it now,
    /// the position gets it, and the transaction is read again.
    async fn learn_labels(&mut self, gap: anyhow::Error) -> Result<()> {
        let Position { executed, names, .. } = &mut self.position;
        if names.values().flatten().any(Named::has_unknown_labels) {
            let outlook = Outlook::read(&self.address, &self.scope, executed).await?;
            let has_passed = |server: &str, number| executed.has(server, number, number);
            ensure!(
                !names::fill_labels(names, |table| outlook.columns(table, has_passed)),
                Outdated
            );
        }
        Err(gap)
    }

    /// Lets a gap in older history pass.
    fn excuse(&mut self, outcome: Result<()>) -> Result<()> {
        let (Err(error), Some(warned)) = (&outcome, &mut self.warned) else { return outcome };
        let Some(Gap(cause)) = error.downcast_ref() else { return outcome };
        if warned.insert(cause.clone()) {
            eprintln!("warning: some older changes are left out: {error:#}");
        }
        Ok(())
    }

    fn gap(&mut self, cause: String) -> Result<()> {
        let Place { server, transaction, .. } = &self.place;
        self.excuse(Err(
            anyhow!(Gap(cause)).context(format!("in transaction {server}:{transaction}"))
        ))
    }

    fn begin(&mut self, gtid: &GtidEvent, event: &Event) -> Result<()> {
        let (server, place) = (server_of(gtid), &mut self.place);
        if *place.server != server {
            place.server = server.into();
        }
        (place.transaction, place.number, place.event) = (gtid.gno(), 0, 0);
        place.time = binlog::commit_time(gtid, event)?;
        self.transaction = Transaction {
            original_time: gtid.original_commit_timestamp(),
            ..Transaction::default()
        };
        Ok(())
    }

    fn commit(&mut self) {
        let Place { server, transaction, .. } = &self.place;
        self.position.executed.add(server, *transaction, *transaction);
        self.position.last =
            Some((server.to_string(), *transaction, self.transaction.original_time));
        self.has_ended =
            self.until.as_ref().is_some_and(|until| self.position.executed.includes(until));
    }

    async fn read_statement(&mut self, query: &QueryEvent<'_>, batch: &mut Batch) -> Result<()> {
        let sql = query.query();
        if sql == "BEGIN" || sql.starts_with("XA START") {
            (self.transaction.has_begun, self.transaction.is_xa) = (true, sql != "BEGIN");
            return Ok(());
        }
        if sql.starts_with("ROLLBACK") && self.transaction.has_copied_rows {
            self.gap("rows were logged and then rolled back".into())?;
        }
        let effects = self.scope.effects_of(query);
        let (Place { server, transaction, .. }, is_history) = (&self.place, self.warned.is_some());
        if !is_history && !self.transaction.has_begun {
            self.foreign_keys.require_unchanged(&self.address, server, *transaction).await?;
            self.heard = Instant::now();
        }
        if self.transaction.has_begun {
            parent::note_statement(&sql, &mut batch.repairs);
        }
        // It may be gone again, and so never be seen in the catalog.
        if !self.foreign_keys.cascades.are_logged && parent::may_add_cascade(&sql) {
            effects.iter().for_each(|(table, _)| batch.repairs.note_family(table));
        }
        for (table, effect) in &effects {
            match effect {
                Effect::Written => self.gap(format!(
                    "a session wrote to table \"{table}\" with binlog_format other than ROW"
                ))?,
                Effect::Refilled => batch.repairs.note_table(table),
                Effect::Emptied => {
                    self.place.number = 1;
                    batch.push(
                        &self.place,
                        Change {
                            action: Action::Truncate,
                            shape: &Shape::without_cells(table),
                            prior: &[],
                            post: &[],
                        },
                    )?;
                }
                Effect::Altered(_) | Effect::Replaced(_) => {}
            }
        }
        for (table, effect) in effects {
            let Place { server, transaction, .. } = &self.place;
            self.outlook.take_if(|outlook| !outlook.seen.has(server, *transaction, *transaction));
            self.layouts.clear();
            let columns = names::after(&effect, self.position.names.remove(&table));
            self.position.names.extend(columns.map(|columns| (table, columns)));
        }
        if !self.transaction.has_begun || sql == "COMMIT" || sql == "ROLLBACK" {
            self.commit();
        }
        Ok(())
    }

    async fn read_map(
        &mut self,
        map: &TableMapEvent<'_>,
        event: &Event,
        batch: &Batch,
    ) -> Result<()> {
        if self.layouts.get(&map.table_id()).is_some_and(|layout| layout.format.is_of(event)) {
            return Ok(());
        }
        let mut shape = None;
        if let Some(table) = self.scope.table(&map.database_name(), &map.table_name()).cloned() {
            // Also if a statement changed them unnoticed.
            self.position
                .names
                .retain(|name, all| *name != table || all.len() as u64 == map.columns_count());
            if !layout::has_names(map) {
                self.learn_names(&table).await?;
            }
            let known = self.position.names.get(&table).map(Vec::as_slice);
            let outcome = layout::shape(&table, map, known, &self.scope.charsets)
                .map(|found| shape = Some(found));
            self.excuse(outcome)?;
        }
        self.layouts.insert(
            map.table_id(),
            Layout {
                format: RowFormat::of(map, event)?,
                shape,
                parent: Parent::of(map, &self.scope, &batch.repairs)?,
            },
        );
        Ok(())
    }

    /// The rows of other tables are counted too.
    fn read_rows(
        &mut self,
        rows: &RowsEventData<'_>,
        event: &Event,
        batch: &mut Batch,
    ) -> Result<()> {
        self.place.event += 1;
        let Layout { format, shape, parent } =
            self.layouts.get(&rows.table_id()).context("the binlog has rows before their table")?;
        let (mut rows, mut shape) = (format.rows(rows), shape.clone());
        let action = rows.action;
        let parent =
            parent.clone().filter(|_| action != Action::Insert && binlog::may_hide_cascades(event));
        let in_xa = "in an XA transaction, which is logged before its outcome is known";
        let fault = rows.fault().or(self.transaction.is_xa.then_some(in_xa));
        if let Some((shape, fault)) = shape.take_if(|_| fault.is_some()).zip(fault) {
            self.gap(format!("a session wrote to table \"{}\" {fault}", shape.table))?;
        }
        self.transaction.has_copied_rows |= shape.is_some();
        while rows.advance().with_context(|| format!("after {}", self.place))? {
            let cells = &rows.cells;
            self.place.number += 1;
            if let Some(parent) = &parent {
                parent.note(action, (!rows.lacks_columns).then_some(cells), &mut batch.repairs);
            }
            if let Some(shape) = &shape {
                let outcome = batch
                    .push(&self.place, Change { action, shape, prior: &cells[0], post: &cells[1] });
                self.excuse(outcome)?;
            }
        }
        Ok(())
    }
}

impl Stream for Binlog {
    type Position = Position;
    type Message = Event;

    async fn next(&mut self) -> Result<Event> {
        let event =
            timeout_at(self.heard + SILENCE_LIMIT, self.address.next_event(&mut self.events)).await;
        self.heard = Instant::now();
        event
            .map_err(|_| interrupted("MySQL is silent"))??
            .ok_or_else(|| interrupted("MySQL has ended its binlog"))
    }

    async fn read(&mut self, event: Event, batch: &mut Batch) -> Result<()> {
        if event.header().event_type() == Ok(EventType::TRANSACTION_PAYLOAD_EVENT) {
            return Ok(());
        }
        match event.read_data()? {
            Some(EventData::GtidEvent(gtid)) => self.begin(&gtid, &event)?,
            Some(EventData::TableMapEvent(map)) => self.read_map(&map, &event, batch).await?,
            Some(EventData::RowsEvent(rows)) => match self.read_rows(&rows, &event, batch) {
                Err(gap) if gap.is::<Gap>() => self.learn_labels(gap).await?,
                outcome => outcome?,
            },
            Some(EventData::QueryEvent(query)) => self.read_statement(&query, batch).await?,
            Some(EventData::XidEvent(_) | EventData::XaPrepareLogEvent(_)) => self.commit(),
            Some(EventData::ExecuteLoadQueryEvent(_)) => {
                self.gap("a session ran LOAD DATA with binlog_format other than ROW".into())?
            }
            Some(EventData::IncidentEvent(_)) => {
                self.gap("MySQL failed to log some changes".into())?
            }
            Some(EventData::RotateEvent(_)) => {
                self.layouts.clear();
                return Ok(());
            }
            _ => return Ok(()),
        }
        batch.newest = Some(self.place.time);
        Ok(())
    }

    fn position(&self) -> Position {
        self.position.clone()
    }

    fn has_ended(&self) -> bool {
        self.has_ended
    }

    fn has_passed_over_a_gap(&self) -> bool {
        self.warned.as_ref().is_some_and(|warned| !warned.is_empty())
    }
}
