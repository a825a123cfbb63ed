//! Learns from pgwake which rows have been written. It keeps no position: whenever changes may have been
//! missed, the tables are compared with what was last synced.

use super::Bridge;
use super::ledger::Ledger;
use crate::fields::{Message, Txn, is_of_type};
use crate::link::Link;
use crate::rest::database;
use crate::rest::pages::text;
use crate::retry::interrupted;
use anyhow::{Result, bail};
use futures::FutureExt;
use pgwake::protocol::{ChangeKind, Code, Request, Response, Subscribe, Subset};
use serde_json::value::to_raw_value;
use std::collections::BTreeSet;
use std::convert::Infallible;

/// More are found as quickly by a comparison.
const MAX_IDS: usize = 10_000;

/// For each resource. `None` stands for all of its rows.
type Written = Vec<Option<BTreeSet<String>>>;

pub async fn follow(bridge: &Bridge) -> Result<Infallible> {
    let (session, mut link) = (
        database::connect(&bridge.database).await?,
        Link::open(&bridge.token.login(&bridge.url)?).await?,
    );
    let subsets =
        bridge.resources.iter().map(|it| to_raw_value(&Subset::whole(it.stream_name.clone())));
    let subsets = Some(subsets.collect::<Result<_, _>>()?);
    link.send(&Request::Subscribe(Subscribe {
        subsets,
        snapshot: Some(false),
        ..Subscribe::default()
    }))
    .await?;
    loop {
        let mut written: Written = vec![Some(BTreeSet::new()); bridge.resources.len()];
        let mut frame = Some(link.frame().await);
        // With those that have arrived behind it.
        while let Some(next) = frame {
            note(bridge, &link, &next?, &mut written)?;
            frame = link.frame().now_or_never();
        }
        for (resource, ids) in bridge
            .resources
            .iter()
            .zip(written)
            .filter(|it| it.1.as_ref().is_none_or(|ids| !ids.is_empty()))
        {
            Ledger { session: &session, resource }.mark(ids.map(Vec::from_iter).as_deref()).await?;
            bridge.news.send_replace(());
        }
    }
}

fn note(bridge: &Bridge, link: &Link, frame: &str, written: &mut Written) -> Result<()> {
    if !is_of_type(frame, "TXN") {
        match link.parse(frame)? {
            Some(Response::Ready(_)) => written.fill(None),
            Some(Response::Error(report)) if report.code == Code::LsnUnavailable => {
                return Err(interrupted(report.message));
            }
            Some(Response::Error(report)) => bail!("pgwake says: {}", report.message),
            _ => {}
        }
        return Ok(());
    }
    for change in serde_json::from_str::<Message<Txn<'_>>>(frame)?.payload.changes {
        for (resource, ids) in
            bridge.resources.iter().zip(&mut *written).filter(|it| it.0.stream_name == change.table)
        {
            ids.take_if(|ids| change.kind == ChangeKind::Truncate || ids.len() > MAX_IDS);
            let keys = [&change.prior, &change.post]
                .into_iter()
                .flatten()
                .filter_map(|row| row.get(&resource.key.0, 0));
            ids.iter_mut()
                .for_each(|ids| ids.extend(keys.clone().map(|json| text(json).into_owned())));
        }
    }
    Ok(())
}
