//! ClickHouse's HTTP interface, and the quoting of its SQL.

use crate::retry::interrupted;
use anyhow::{Context, Error, Result, anyhow, ensure};
use hyper::body::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::{Client, Url, redirect};
use serde::de::DeserializeOwned;
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A dump's last step takes as long as its table is large, and has no limit.
pub const TIMEOUT: Option<Duration> = Some(Duration::from_secs(300));
/// Time-outs, overload, a full disk, a replica that has lost its Keeper, and a query that was cancelled.
const PASSING_CODES: [u32; 12] = [159, 202, 209, 210, 236, 241, 242, 243, 252, 319, 394, 999];
/// Or an error may come after a 200, and inside the rows.
const PLAIN_ERRORS: [(&str, &str); 2] =
    [("wait_end_of_query", "1"), ("http_write_exception_in_output_format", "0")];
const LOGIN_CODES: [u32; 3] = [192, 194, 516];
pub const SAME_QUERY_ID: u32 = 216;

pub struct Server {
    client: Client,
    url: Url,
    login: Option<(String, String)>,
    pub database: String,
}

#[derive(Debug, thiserror::Error)]
#[error("ClickHouse says: {message}")]
pub struct Refused {
    pub code: u32,
    message: String,
}

fn escaped(text: &str, quote: char) -> String {
    format!("{quote}{}{quote}", text.replace('\\', "\\\\").replace(quote, &format!("\\{quote}")))
}

pub fn quoted(name: &str) -> String {
    escaped(name, '`')
}

pub fn text(text: &str) -> String {
    escaped(text, '\'')
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

impl Server {
    pub fn new(url: &str) -> Result<Server> {
        const FORM: &str = "--to must be like http://USER:PASSWORD@127.0.0.1:8123/DATABASE, with any @, /, ? or # in the password percent-encoded";
        let mut url = Url::parse(url.trim()).context(FORM)?;
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let database = decoded(url.path().trim_matches('/'));
        let is_plain =
            url.fragment().is_none() && url.query().is_none() && !url.path().contains('@');
        ensure!(
            ["http", "https"].contains(&url.scheme()) && !database.is_empty() && is_plain,
            FORM
        );
        let user = Some(decoded(url.username())).filter(|user| !user.is_empty());
        let login = (user.is_some() || url.password().is_some()).then(|| {
            (user.unwrap_or("default".into()), decoded(url.password().unwrap_or_default()))
        });
        let _ = (url.set_username(""), url.set_password(None), url.set_path("/"));
        let client =
            Client::builder().connect_timeout(CONNECT_TIMEOUT).redirect(redirect::Policy::none());
        // ClickHouse closes idle connections after 3 s by an old default, which would cut off a request.
        let client = client.pool_idle_timeout(Duration::from_secs(2)).build()?;
        Ok(Server { client, url, login, database })
    }

    pub fn table(&self, name: &str) -> String {
        format!("{}.{}", quoted(&self.database), quoted(name))
    }

    /// `data` follows the statement, and `parameters` are settings.
    pub async fn send(
        &self,
        sql: &str,
        data: Bytes,
        parameters: &[(&str, &str)],
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>> {
        // A URL has a limit that a dump of a wide table would pass.
        let (query, body) = if data.is_empty() {
            (None, sql.to_owned().into())
        } else {
            (Some(("query", sql)), data)
        };
        let mut url = self.url.clone();
        url.query_pairs_mut()
            .extend_pairs(parameters)
            .extend_pairs(PLAIN_ERRORS)
            .extend_pairs(query);
        let mut request = self.client.post(url).body(body);
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, Some(password));
        }
        if let Some(timeout) = timeout {
            request = request.timeout(timeout);
        }
        let unreachable = |error: reqwest::Error| match error.is_builder() {
            true => anyhow!("the table has too many columns for one request"),
            false => interrupted(
                Error::from(error.without_url())
                    .context(format!("cannot reach ClickHouse at {}", self.url)),
            ),
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, body) = (response.status(), response.bytes().await.map_err(unreachable)?);
        if status.is_success() {
            return Ok(body.into());
        }
        let message = format!("{:.600}", String::from_utf8_lossy(&body).trim());
        let code = message
            .strip_prefix("Code: ")
            .and_then(|rest| rest.split(['.', ',']).next()?.parse().ok());
        Err(match code {
            Some(code) if PASSING_CODES.contains(&code) => interrupted(Refused { code, message }),
            Some(code) if LOGIN_CODES.contains(&code) => Error::from(Refused { code, message })
                .context("check the user and the percent-encoded password in --to"),
            Some(code) => Refused { code, message }.into(),
            None if status.is_server_error() || status == 429 => {
                interrupted(format!("{} answers {status}", self.url))
            }
            None => anyhow!(
                "{} answers {status}; --to needs ClickHouse's HTTP port, normally 8123: {message:.200}",
                self.url
            ),
        })
    }

    pub async fn run(&self, sql: &str) -> Result<()> {
        self.send(sql, Bytes::new(), &[], TIMEOUT).await.map(drop)
    }

    /// Each row is read as a tuple.
    pub async fn rows<T: DeserializeOwned>(&self, sql: &str) -> Result<Vec<T>> {
        let settings = [("output_format_json_quote_64bit_integers", "0")];
        let body = self
            .send(&format!("{sql} FORMAT JSONCompactEachRow"), Bytes::new(), &settings, TIMEOUT)
            .await?;
        let rows =
            serde_json::Deserializer::from_slice(&body).into_iter().collect::<Result<_, _>>();
        rows.with_context(|| format!("{} does not answer as ClickHouse does", self.url))
    }
}
