//! Mistakes that need no server to be found. The other tests are in the root's `tests/end_to_end/sqlite`.

use std::process::Command;

#[test]
fn each_mistake_is_named_before_any_file_is_made() {
    let folder = tempfile::tempdir().unwrap();
    let start = "url = 'ws://127.0.0.1:1/sync'\nfile = 'app.db'\n";
    for (config, flags, complaint) in [
        ("", "", "give --url"),
        ("", "--url http://localhost --file app.db", "ws://"),
        (&format!("\u{feff}{start}\r\n[[subset]]\r\ntabel = 'a'"), "", "line 5"),
        (&format!("{start}on_conflict = 'mine'"), "", "`server` or `local`"),
        (&format!("{start}subset = [{{table = 'a'}}, {{table = 'public.a'}}]"), "", "two subsets"),
        (start, "--where done", "TABLE=…"),
        (start, "--token secret", "not a JWT"),
        (start, "--token-file missing", "token file is of no use: cannot read missing"),
        (start, "--file sync.toml", "not a database"),
    ] {
        std::fs::write(folder.path().join("sync.toml"), config).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgwake-connect"));
        command.env_clear().current_dir(&folder).args(["sqlite", "--config", "sync.toml"]);
        let output = command.args(flags.split_whitespace()).output().unwrap();
        let printed = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && printed.contains(complaint), "{complaint}: {printed}");
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1, "{complaint}");
    }
}
