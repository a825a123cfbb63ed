//! What Linux knows of a process, and of the machine.

use crate::support::pg_bin;
use std::ffi::OsStr;
use std::process::Command;

fn field(file: &str, name: &str) -> String {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find(|line| line.starts_with(name));
    line.and_then(|line| line.split_once(':')).map_or("", |(_, value)| value).trim().into()
}

/// In user and kernel mode, for all of its threads.
pub fn cpu_seconds(process: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(process as i32));
    std::time::Duration::from(clock.unwrap().now().unwrap()).as_secs_f64()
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
