use super::{DatabaseOption, enable, say};
use crate::postgres::Text;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Tables, such as todo or sales.Order
    #[arg(value_name = "TABLE", required = true)]
    tables: Vec<String>,
    #[command(flatten)]
    database: DatabaseOption,
}

pub async fn run(options: Options) -> Result<()> {
    let session = options.database.open_installed().await?;
    session.run("begin").await?;
    let mut reports = Vec::new();
    for name in &options.tables {
        let table = enable::resolve(&session, name).await?;
        let sql =
            "select exists (select from pgwake.enabled where mark = (select pgwake.mark_of($1::regclass)))
                   from pgwake.disable($1::regclass)";
        reports.push(match session.row(sql, &[Text::of(&table)]).await?.try_get(0)? {
            true => format!("disabled {table}"),
            false => format!("{table} was not enabled"),
        });
    }
    session.run("commit").await?;
    reports.iter().for_each(say);
    Ok(())
}
