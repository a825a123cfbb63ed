//! The foreign keys that change rows, as MySQL has them today.

use crate::clickhouse::writer::Outdated;
use crate::mysql::cascade::Cascades;
use crate::mysql::connection::Address;
use crate::mysql::foreign_keys;
use crate::mysql::gtid::GtidSet;
use crate::retry::interrupted;
use anyhow::{Result, ensure};

#[derive(Clone, Default)]
pub struct ForeignKeys {
    pub cascades: Cascades,
    /// They were read after these.
    executed: GtidSet,
}

impl ForeignKeys {
    pub async fn read(address: &Address) -> Result<ForeignKeys> {
        let mut connection = address.connect().await?;
        let executed = connection.gtids("gtid_executed").await?;
        let (_, cascades) = foreign_keys::read(&mut connection).await?;
        Ok(ForeignKeys { cascades, executed })
    }

    /// Fails if they are different after this transaction, which has changed a definition.
    pub async fn require_unchanged(
        &mut self,
        address: &Address,
        server: &str,
        number: u64,
    ) -> Result<()> {
        if !self.executed.has(server, number, number) {
            if !address.connect().await?.awaits(&format!("{server}:{number}")).await? {
                return Err(interrupted("a table is being altered"));
            }
            let today = ForeignKeys::read(address).await?;
            ensure!(today.cascades == self.cascades, Outdated);
            *self = today;
        }
        Ok(())
    }
}
