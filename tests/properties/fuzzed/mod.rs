//! What must hold for any input. This is also the library of the targets in `fuzz/`.

pub mod copy;
pub mod filter;
pub mod pgoutput;
pub mod requests;
pub mod values;

/// Fails if `work` allocates more often than `most`. Unlike time, that is the same on every run.
#[track_caller]
pub fn within_allocations<T>(most: usize, input: &str, work: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    let count = allocation_counter::measure(|| outcome = Some(work())).count_total;
    assert!(count <= most as u64, "{count} allocations for {} bytes: {input:.300}", input.len());
    outcome.unwrap()
}

/// Of any depth, and with any number or escape that the grammar allows.
pub fn is_one_line_of_json(bytes: &[u8]) -> bool {
    let is_json = |text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    !bytes.contains(&b'\n') && std::str::from_utf8(bytes).is_ok_and(is_json)
}
