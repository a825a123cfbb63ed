//! Keeps what a client's text makes us compute off the threads that serve others.

use crate::turns::{Turns, User};
use std::sync::LazyLock;
use tokio::runtime::{Handle, RuntimeFlavor};

/// Work on less SQL than this is over in a millisecond or two at the worst.
pub const SMALL_BYTES: usize = 2 << 10;
/// Work on this much can take megabytes.
const LARGE_BYTES: usize = 8 << 10;
/// Reading or hashing this much JSON takes no longer than binding one byte of SQL.
pub const JSON_BYTES_PER_BYTE: usize = 16;

/// Few at once, which also bounds the memory that such work takes.
static TURNS: LazyLock<Turns> = LazyLock::new(|| {
    Turns::new(std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2)))
});

/// `work` must cost in proportion to `bytes`. Only the calling task waits for it.
pub async fn offload<T>(user: User, bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < SMALL_BYTES {
        return work();
    }
    // Between two pieces of work, the task learns that its client has left or the server stops.
    tokio::task::yield_now().await;
    // Boxed, so that idle connections do not carry its state.
    let _turn = Box::pin(TURNS.take(user)).await;
    if bytes >= LARGE_BYTES {
        return_large_blocks();
    }
    aside(bytes, work)
}

/// Encoding a large row would hold up the connections on the same thread.
#[inline]
pub fn off_thread_if_large<T>(row_bytes: usize, encode: impl FnOnce() -> T) -> T {
    if row_bytes <= 1 << 20 {
        return encode();
    }
    return_large_blocks();
    tokio::task::block_in_place(encode)
}

/// Once glibc has freed a large block, it keeps such blocks for the thread that had them. Large work
/// moves from thread to thread, so it would take three times the memory that it uses.
#[allow(unsafe_code)]
pub fn return_large_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use nix::libc::{M_MMAP_THRESHOLD, M_TRIM_THRESHOLD, mallopt};
        static ONCE: std::sync::Once = std::sync::Once::new();
        // SAFETY: `mallopt` takes no pointers, and sets two numbers that `free` itself changes at any time.
        ONCE.call_once(|| unsafe {
            mallopt(M_MMAP_THRESHOLD, 1 << 20);
            mallopt(M_TRIM_THRESHOLD, 2 << 20);
        });
    }
}

/// Like [`offload`] without a turn, for callers that cannot wait for one.
pub fn aside<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    let has_threads = |runtime: Handle| runtime.runtime_flavor() == RuntimeFlavor::MultiThread;
    if bytes >= SMALL_BYTES && Handle::try_current().is_ok_and(has_threads) {
        tokio::task::block_in_place(work)
    } else {
        work()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;
    use std::time::Duration;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_during_the_work_even_with_one_thread() {
        let work = || {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            receiver.recv_timeout(Duration::from_secs(30))
        };
        assert_eq!(tokio::spawn(offload(User(1), SMALL_BYTES, work)).await.unwrap(), Ok(()));
    }
}
