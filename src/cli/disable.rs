use super::enable::{self, Target};
use super::{DatabaseOption, say};
use crate::postgres::Text;
use anyhow::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Tables, views or functions, such as todo or sales.Order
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
        // It need not exist any more.
        let sql = "delete from pgwake.named entry where pgwake.object_of(entry) is null
                   and concat(schema, '.', name) in ($1::text, 'public.' || $1::text) returning 1";
        if session.optional_row(sql, &[Text::of(name)]).await?.is_some() {
            reports.push(format!("disabled {name}"));
            continue;
        }
        let (target, sql) = match enable::resolve(&session, name).await? {
            Target::Relation(table) => (
                table,
                "select exists (select from pgwake.enabled where mark = (select pgwake.mark_of($1::regclass)))
                     or exists (select from pgwake.named e where not is_function and pgwake.object_of(e) = $1::regclass)
                 from pgwake.disable($1::regclass)",
            ),
            Target::Function(function) => (
                function,
                "select exists (select from pgwake.named e where is_function and pgwake.object_of(e) = $1::regprocedure)
                 from pgwake.disable_function($1::regprocedure)",
            ),
        };
        reports.push(match session.row(sql, &[Text::of(&target)]).await?.try_get(0)? {
            true => format!("disabled {target}"),
            false => format!("{target} was not enabled"),
        });
    }
    session.run("commit").await?;
    reports.iter().for_each(say);
    Ok(())
}
