//! What Linux knows of a process, and of the machine.

use crate::support::pg_bin;
use std::ffi::OsStr;
use std::process::Command;
use std::time::{Duration, Instant};

fn field(file: &str, name: &str) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find(|line| line.starts_with(name));
    line.and_then(|line| line.split_once(':')).map_or("", |(_, value)| value).trim().into()
}

/// In user and kernel mode, for all of its threads.
pub fn cpu_seconds(process: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process as i32));
    Duration::from(clock.unwrap().now().unwrap()).as_secs_f64()
}

/// From files and sockets.
pub fn bytes_read(process: u32) -> f64 {
    field(&format!("/proc/{process}/io"), "rchar").parse().unwrap()
}

pub fn resident_megabytes(process: u32) -> f64 {
    megabytes(process, "VmRSS")
}

pub fn peak_megabytes(process: u32) -> f64 {
    megabytes(process, "VmHWM")
}

fn megabytes(process: u32, name: &str) -> f64 {
    let kibibytes = field(&format!("/proc/{process}/status"), name);
    // A process that has just ended has none.
    kibibytes.trim_end_matches(" kB").parse::<f64>().unwrap_or(0.0) * 1024.0 / 1e6
}

/// What it printed. It must succeed.
pub fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}\n{command:?}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The seconds and the peak megabytes of a process that has just begun. It must succeed.
pub async fn timed(mut child: tokio::process::Child) -> (f64, f64) {
    let (began, process, mut peak) = (Instant::now(), child.id().unwrap(), 0.0_f64);
    loop {
        peak = peak.max(peak_megabytes(process));
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(20), child.wait()).await {
            assert!(status.unwrap().success());
            return (began.elapsed().as_secs_f64(), peak);
        }
    }
}

/// `cargo bench` builds only this package's program. With the benchmarks, the features stay the same.
pub fn build_the_connector() {
    let mut build = Command::new(env!("CARGO"));
    build.args(["build", "--release", "--workspace", "--bins", "--benches"]);
    output(build.current_dir(env!("CARGO_MANIFEST_DIR")));
}

pub fn machine() -> String {
    let version =
        |program: &OsStr| output(Command::new(program).arg("--version")).trim().to_owned();
    format!(
        "{} cores of {}; {}; Node {}",
        std::thread::available_parallelism().unwrap(),
        field("/proc/cpuinfo", "model name"),
        version(pg_bin().join("postgres").as_os_str()),
        version("node".as_ref()),
    )
}
