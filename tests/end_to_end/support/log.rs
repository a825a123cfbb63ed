//! What tests do to a sidecar's log, whichever kind it is.

use super::{Sidecar, copy_folder};
use std::path::PathBuf;
use tempfile::TempDir;

/// `PGWAKE_TEST_LOG=nats` gives each sidecar a NATS server of its own.
pub fn tests_the_shared_log() -> bool {
    match std::env::var("PGWAKE_TEST_LOG").as_deref() {
        Ok("nats") => true,
        Ok("embedded" | "") | Err(_) => false,
        Ok(other) => panic!("PGWAKE_TEST_LOG must be embedded or nats, not {other}"),
    }
}

pub struct LogImage(TempDir);

impl Sidecar {
    fn stored_log(&self) -> PathBuf {
        self.nats.as_ref().map_or_else(|| self.log_folder(), |nats| nats.store(0))
    }

    pub async fn has_log(&self) -> bool {
        match &self.nats {
            Some(nats) => nats.stream().await.is_some_and(|it| it.cached_info().state.messages > 0),
            None => self.log_folder().join("label.json").exists(),
        }
    }

    pub async fn lose_log(&self) {
        match &self.nats {
            Some(nats) => drop(nats.context().await.delete_stream("pgwake").await),
            None => drop(std::fs::remove_dir_all(self.log_folder())),
        }
    }

    /// At the first place that has these bytes.
    pub async fn damage_log(&self, needle: &[u8]) {
        if let Some(nats) = &self.nats {
            return nats.lose_message(needle).await;
        }
        let segment = self.log_folder().join(format!("{:020}.segment", 0));
        let place = memchr::memmem::find(&std::fs::read(&segment).unwrap(), needle).unwrap();
        let file = std::fs::File::options().write(true).open(segment).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"7", (place + needle.len() - 1) as u64)
            .unwrap();
    }

    /// Nothing may be writing to it.
    pub fn copy_log(&self) -> LogImage {
        let image = LogImage(tempfile::tempdir().unwrap());
        copy_folder(&self.stored_log(), &image.0.path().join("copy"));
        image
    }

    pub async fn restore_log(&self, image: &LogImage) {
        if let Some(nats) = &self.nats {
            nats.kill(0).await;
        }
        copy_folder(&image.0.path().join("copy"), &self.stored_log());
        self.nats.iter().for_each(|nats| nats.launch(0));
    }
}
