use anyhow::{Context, Result, ensure};
use pgwake_serving::options::{Listen, TlsOptions, TokenOptions, tidy};
use pgwake_serving::secrets::value_or_file;

#[derive(clap::Args)]
#[command(
    after_help = "Every valid token may read all of these tables, and write those named with --writable. There is no row security.\n\
    Example: pgwake-connect mysql-master --database-url mysql://sync:PASSWORD@127.0.0.1/shop --jwt-secret-file secret product --writable invoice"
)]
pub struct Options {
    /// The tables to serve
    #[arg(value_name = "TABLE", env = "PGWAKE_TABLES", value_delimiter = ',')]
    tables: Vec<String>,
    /// A table to serve that clients may also write. Repeatable
    #[arg(long, value_name = "TABLE", env = "PGWAKE_WRITABLE", value_delimiter = ',')]
    writable: Vec<String>,
    /// Like mysql://USER:PASSWORD@HOST:3306/DATABASE
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// A file that holds that URL, on one line
    #[arg(long, value_name = "FILE", env = "DATABASE_URL_FILE", hide_env_values = true)]
    database_url_file: Option<String>,
    #[command(flatten)]
    pub listen: Listen,
    #[command(flatten)]
    pub tls: TlsOptions,
    #[command(flatten)]
    pub tokens: TokenOptions,
}

pub struct Tables {
    pub all: Vec<String>,
    pub writable: Vec<String>,
}

impl Options {
    pub fn database_url(&self) -> Result<String> {
        let url = value_or_file("--database-url", &self.database_url, &self.database_url_file)?;
        tidy(url).pop().context("give --database-url mysql://USER:PASSWORD@HOST:3306/DATABASE")
    }

    pub fn tables(&self) -> Result<Tables> {
        let writable = tidy(self.writable.clone());
        let mut all = [tidy(self.tables.clone()), writable.clone()].concat();
        all.sort();
        all.dedup();
        ensure!(!all.is_empty(), "name the tables to serve");
        ensure!(
            !all.iter().any(|name| name.eq_ignore_ascii_case(super::ledger::TABLE)),
            "the ledger of writes cannot be served"
        );
        Ok(Tables { all, writable })
    }
}
