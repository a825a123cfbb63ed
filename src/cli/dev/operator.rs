//! Runs Postgres's programs. They refuse to run as root, so for root they run as `nobody`.

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::User;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use tokio::process::Command;

pub struct Operator {
    account: Option<User>,
    /// The cluster's folder, by a path that the account can follow.
    pub home: PathBuf,
    _open_home: File,
}

impl Operator {
    pub fn new(home: &Path) -> Result<Operator> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(home)?;
        let mut operator =
            Operator { account: None, home: home.to_owned(), _open_home: File::open(home)? };
        if nix::unistd::geteuid().is_root() {
            operator.account =
                Some(User::from_name("nobody")?.context("run this as a user other than root")?);
            operator.hand_over(home)?;
            // The way there may lead through /root. An inherited descriptor needs no way.
            if cfg!(target_os = "linux") {
                fcntl(&operator._open_home, FcntlArg::F_SETFD(FdFlag::empty()))?;
                operator.home = format!("/proc/self/fd/{}", operator._open_home.as_raw_fd()).into();
            }
        }
        Ok(operator)
    }

    pub fn is_another_user(&self) -> bool {
        self.account.is_some()
    }

    pub fn hand_over(&self, path: &Path) -> Result<()> {
        let Some(account) = &self.account else { return Ok(()) };
        Ok(std::os::unix::fs::lchown(path, Some(account.uid.as_raw()), Some(account.gid.as_raw()))?)
    }

    /// In a process group of its own, so that Ctrl-C reaches pgwake first.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir("/").stdin(Stdio::null()).process_group(0).env("LC_ALL", "C");
        if let Some(account) = &self.account {
            command.uid(account.uid.as_raw()).gid(account.gid.as_raw());
        }
        command
    }
}
