//! libpq's password file, `~/.pgpass`, with lines of `host:port:database:user:password`.
//!
//! It is read as bytes, as libpq reads it. No error repeats its content.

use anyhow::{Result, bail, ensure};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub struct Passfile(Vec<u8>);

impl Passfile {
    pub fn read(path: &Path) -> Result<Passfile> {
        let metadata = std::fs::metadata(path)?;
        ensure!(metadata.is_file(), "it is not a plain file");
        ensure!(
            metadata.permissions().mode() & 0o077 == 0,
            "it is passed over, since others have access to it; run `chmod 600` on it"
        );
        Ok(Passfile(std::fs::read(path)?))
    }

    /// From the first line that fits. `hosts` are the names of one host.
    pub fn find(&self, hosts: &[&str], port: u16, database: &str, user: &str) -> Result<Vec<u8>> {
        ensure!(!self.0.contains(&0), "it is UTF-16, or otherwise not text; save it as UTF-8");
        let text = self.0.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.0);
        let port = port.to_string();
        for mut line in text.split(|byte| b"\r\n".contains(byte)) {
            let wanted: [&[&str]; 4] = [hosts, &[&port], &[database], &[user]];
            if !line.starts_with(b"#") && wanted.iter().all(|names| take_match(&mut line, names)) {
                let (password, _) = field(line);
                ensure!(!password.is_empty(), "the line that fits has no password");
                return Ok(password);
            }
        }
        bail!("no line starts with {}:{port}:{database}:{user}:", hosts[0])
    }
}

/// Moves past the line's next field, and says whether it stands for one of the names.
fn take_match(line: &mut &[u8], names: &[&str]) -> bool {
    let is_wildcard = line.starts_with(b"*:");
    // libpq also finds an IPv6 address whose colons are not escaped.
    let mut with_colons = names.iter().filter(|name| name.contains(':'));
    if let Some(rest) =
        with_colons.find_map(|name| line.strip_prefix(format!("{name}:").as_bytes()))
    {
        *line = rest;
        return true;
    }
    let (value, Some(rest)) = field(line) else { return false };
    *line = rest;
    is_wildcard || names.iter().any(|name| name.as_bytes() == value)
}

/// The first field without its escapes, and what follows its colon, if it has one.
fn field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let (mut value, mut bytes) = (Vec::new(), line.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (value, Some(bytes.as_slice())),
            b'\\' => value.push(*bytes.next().unwrap_or(byte)),
            _ => value.push(*byte),
        }
    }
    (value, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(text: impl Into<Vec<u8>>, host: &str) -> Result<String> {
        Ok(String::from_utf8(Passfile(text.into()).find(&[host], 5432, "shop", "app")?)?)
    }

    #[test]
    fn the_first_line_that_fits_gives_the_password() {
        for (text, host, expected) in [
            ("db:5432:shop:app:pw", "db", Some("pw")),
            ("db:5433:*:*:no\n*:*:other:*:no\n*:*:*:app:pw\n*:*:*:*:no", "db", Some("pw")),
            ("#db:*:*:*:no\n\ndb:*:*\ndb:*:*:app\ndb:*:*:*:pw\n", "db", Some("pw")),
            (r"*:*:*:*:a\:b\\c:rest", "db", Some(r"a:b\c")),
            (r"*:*:*:*: #a b\", "db", Some(r" #a b\")),
            (r"\:\:1:*:*:*:pw", "::1", Some("pw")),
            ("::1:*:*:*:pw", "::1", Some("pw")),
            ("\u{feff}db:*:*:*:pw\r\n", "db", Some("pw")),
            (r"\*:*:*:*:pw", "db", None),
            ("d*:*:*:*:pw", "db", None),
            ("db2:*:*:*:pw", "db", None),
            ("db:*:*:*:\n*:*:*:*:pw", "db", None),
        ] {
            assert_eq!(find(text, host).ok().as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_comment_may_be_in_any_code_page_and_utf16_is_named() {
        assert_eq!(find(b"# f\xfcr app\r\n*:*:*:*:pw\r\n", "db").unwrap(), "pw");
        let utf16 = Vec::from_iter("\u{feff}*:*:*:*:pw".encode_utf16().flat_map(u16::to_le_bytes));
        assert!(find(utf16, "db").unwrap_err().to_string().contains("UTF-16"));
    }
}
