//! Sends a table's rows. MySQL is read at its own speed, and what the client has yet to take waits on disk.

use super::feed::{Feed, turn};
use super::position::Position;
use super::scratch::Scratch;
use super::socket::Sender;
use super::view::{Frames, View};
use anyhow::Result;
use pgwake_protocol::{Lsn, SubsetId};
use pgwake_serving::turns::{Turn, Turns, User};
use std::collections::VecDeque;
use std::ops::Range;

/// Each takes a connection to MySQL.
const MAX_LOADS: usize = 8;
const DISK_SHARES: usize = 256;
const DISK_SHARE_BYTES: u64 = 16 << 20;

pub struct Loads {
    turns: Turns,
    disk: Turns,
}

/// Frames that the client has not taken.
#[derive(Default)]
struct Backlog {
    scratch: Scratch,
    frames: VecDeque<Range<u64>>,
    shares: Vec<Turn>,
}

impl Default for Loads {
    fn default() -> Loads {
        Loads { turns: Turns::new(MAX_LOADS), disk: Turns::new(DISK_SHARES) }
    }
}

impl Loads {
    /// The rows have every transaction up to the first position, and none after the second. So the changes
    /// between the two, put over them, make them exact.
    pub async fn load(
        &self,
        feed: &Feed,
        user: User,
        id: &SubsetId,
        view: &View,
        socket: &Sender,
    ) -> Result<(Position, Lsn)> {
        let (turn, table) = (turn(&self.turns, user).await?, &view.table);
        let earliest = feed.committed().await?;
        let mut lease = feed.database.lease().await?;
        lease.run("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY").await?;
        let latest = feed.database.binlog_end().await?;
        let (mut frames, mut row, mut backlog) =
            (Frames::of_rows(id), Vec::new(), Backlog::default());
        let sql = table.select("", view.places.iter().copied());
        lease
            .each_row(&sql, async |cells| {
                row.clear();
                for (number, (place, cell)) in view.places.iter().zip(cells).enumerate() {
                    view.label(*place, number == 0, &mut row);
                    table.columns[*place].print(*cell, &table.readings[*place].1, &mut row)?;
                }
                row.push(b'}');
                table.require_small(row.len())?;
                if let Some(frame) = frames.push(&row) {
                    backlog.send(frame, socket, || self.disk.try_take(user)).await?;
                    tokio::task::yield_now().await;
                }
                Ok(())
            })
            .await?;
        lease.roll_back().await;
        drop(turn);
        backlog.drain(socket).await?;
        if let Some(frame) = frames.finish() {
            socket.send_frame(frame).await?;
        }
        Ok((earliest, latest))
    }
}

impl Backlog {
    /// Waits for the client only if there is no room on disk.
    async fn send(
        &mut self,
        mut frame: Vec<u8>,
        socket: &Sender,
        share: impl Fn() -> Option<Turn>,
    ) -> Result<()> {
        while let Some(first) = self.frames.front()
            && socket.offer(|| self.scratch.read(first))?
        {
            self.frames.pop_front();
        }
        if self.frames.is_empty() {
            self.scratch.bytes = 0;
            if socket.offer(|| Ok(std::mem::take(&mut frame)))? {
                return Ok(());
            }
        }
        while self.scratch.bytes + frame.len() as u64 > self.shares.len() as u64 * DISK_SHARE_BYTES
        {
            let Some(share) = share() else {
                self.drain(socket).await?;
                return socket.send_frame(frame).await;
            };
            self.shares.push(share);
        }
        self.frames.push_back(self.scratch.push(&frame)?);
        Ok(())
    }

    async fn drain(&mut self, socket: &Sender) -> Result<()> {
        while let Some(first) = self.frames.pop_front() {
            socket.send_frame(self.scratch.read(&first)?).await?;
        }
        Ok(())
    }
}
