//! Room for large messages on their way in, which all connections share.
//!
//! One that has no room yet is not read further, which holds its client back.

use super::deframer::Violation;
use super::wire::{Arrival, Incoming};
use crate::limits::Limits;
use crate::pool::Crowded;
use crate::protocol::Code;
use crate::server::close::CloseReason;
use crate::turns::{Turn, Turns, User};
use anyhow::anyhow;
use std::time::Duration;
use tokio::time::timeout;

/// A message of up to this size never waits.
const FREE_BYTES: usize = 64 << 10;
const MEDIUM_BYTES: usize = 1 << 20;
const MEDIUM_TURNS: usize = 32;
const LARGE_TURNS: usize = 8;
/// While others wait, a message must grow by this much in each period.
const PACE_BYTES: usize = 64 << 10;
const PACE_PERIOD: Duration = Duration::from_secs(2);

pub struct Intake {
    medium: Turns,
    large: Turns,
}

impl Intake {
    pub fn new() -> Intake {
        Intake { medium: Turns::new(MEDIUM_TURNS), large: Turns::new(LARGE_TURNS) }
    }

    /// The next message. Keep its turn for as long as its text.
    pub async fn next(
        &self,
        incoming: &mut Incoming,
        limits: &Limits,
        user: User,
    ) -> Result<(String, Option<Turn>), CloseReason> {
        match incoming.next(FREE_BYTES).await.map_err(|violation| refuse(violation, limits))? {
            Arrival::Whole(text) => Ok((text, None)),
            Arrival::Gone => Err(CloseReason::Gone),
            // Boxed, so that idle connections do not carry its state.
            Arrival::Outgrown => Box::pin(self.rest(incoming, limits, user)).await,
        }
    }

    async fn rest(
        &self,
        incoming: &mut Incoming,
        limits: &Limits,
        user: User,
    ) -> Result<(String, Option<Turn>), CloseReason> {
        let mut outgrown = None;
        loop {
            let (turns, most) = match incoming.announced_bytes() {
                ..=MEDIUM_BYTES => (&self.medium, MEDIUM_BYTES),
                _ => (&self.large, usize::MAX),
            };
            let turn = tokio::select! {
                turn = timeout(limits.queue_timeout, turns.take(user)) => turn.ok(),
                () = until_wanted(&self.medium), if outgrown.is_some() => None,
            };
            drop(outgrown);
            let turn = turn.ok_or_else(|| anyhow!(Crowded))?;
            match keeping_pace(incoming, most, turns, limits).await? {
                Arrival::Whole(text) => return Ok((text, Some(turn))),
                Arrival::Gone => return Err(CloseReason::Gone),
                Arrival::Outgrown => outgrown = Some(turn),
            }
        }
    }
}

async fn until_wanted(turns: &Turns) {
    loop {
        tokio::time::sleep(PACE_PERIOD).await;
        if turns.is_anyone_waiting() {
            return;
        }
    }
}

async fn keeping_pace(
    incoming: &mut Incoming,
    most: usize,
    turns: &Turns,
    limits: &Limits,
) -> Result<Arrival, CloseReason> {
    loop {
        let due = incoming.payload_bytes() + PACE_BYTES;
        if let Ok(arrival) = timeout(PACE_PERIOD, incoming.next(most)).await {
            return arrival.map_err(|violation| refuse(violation, limits));
        } else if incoming.payload_bytes() < due && turns.is_anyone_waiting() {
            let message = "this connection sends a large message too slowly; connect again";
            return Err(Code::Unavailable.because(message).into());
        }
    }
}

fn refuse(violation: Violation, limits: &Limits) -> CloseReason {
    let refusal = match violation {
        Violation::TooLarge => limits.oversized_message(),
        Violation::Protocol => Code::Invalid.because("a frame breaks the rules of RFC 6455"),
        _ => Code::Invalid.because("every frame must be JSON text, in UTF-8"),
    };
    CloseReason::Violation(refusal, violation.close_code())
}
