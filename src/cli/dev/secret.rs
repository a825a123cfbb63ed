//! The secret for dev's tokens: made on first use, so that tokens last between runs.

use anyhow::{Context, Result};
use pgwake_serving::secrets::read_line;
use pgwake_serving::tokens::Secret;
use std::io::Write;
use std::path::{Path, PathBuf};

const FILE_NAME: &str = "jwt-secret";

pub fn path_in(data_dir: &Path) -> PathBuf {
    data_dir.join(FILE_NAME)
}

pub fn read_or_create(data_dir: &Path) -> Result<Secret> {
    let path = path_in(data_dir);
    if !path.exists() {
        create(data_dir).with_context(|| format!("cannot write {}", path.display()))?;
    }
    read_line(&path)
        .and_then(|text| Secret::new(text, "the secret"))
        .with_context(|| format!("cannot use {}; delete it to get a new one", path.display()))
}

/// A temporary file is private to its owner, and gets its name only once it is whole.
fn create(data_dir: &Path) -> Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(data_dir)?;
    writeln!(file, "{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())?;
    file.persist(path_in(data_dir))?;
    Ok(())
}
