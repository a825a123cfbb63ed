//! Keeps what a client's text makes us compute off the threads that serve others.

use crate::turns::{Turns, User};
use std::sync::LazyLock;
use std::thread;
use tokio::runtime::{Handle, RuntimeFlavor};

/// Work on less SQL than this is over in a millisecond or two at the worst.
pub const SMALL_BYTES: usize = 2 << 10;
/// Work on this much can take megabytes.
const LARGE_BYTES: usize = 8 << 10;
/// Reading or hashing this much JSON takes no longer than binding one byte of SQL.
pub const JSON_BYTES_PER_BYTE: usize = 16;

/// Few at once, which also bounds the memory that such work takes.
static TURNS: LazyLock<Turns> = LazyLock::new(|| {
    Turns::new(thread::available_parallelism().map_or(2, |cores| cores.get().max(2)))
});

/// `work` must cost in proportion to `bytes`. Only the calling task waits for it.
pub async fn offload<T: Send>(user: User, bytes: usize, work: impl FnOnce() -> T + Send) -> T {
    if bytes < SMALL_BYTES {
        return work();
    }
    // Between two pieces of work, the task learns that its client has left or the server stops.
    tokio::task::yield_now().await;
    // Boxed, so that idle connections do not carry its state.
    let _turn = Box::pin(TURNS.take(user)).await;
    aside(bytes, || if bytes < LARGE_BYTES { work() } else { on_a_new_thread(work) })
}

/// The allocator keeps what a thread has freed for that thread, and a task moves from one thread to
/// the next. A thread that ends leaves its memory to the next one that starts.
fn on_a_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let mut work = Some(work);
    let mut run = || work.take().expect("it runs once")();
    let outcome = thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, &mut run).map(|worker| worker.join())
    });
    match outcome {
        Ok(joined) => joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => run(),
    }
}

/// The same without a turn, for callers that cannot wait for one.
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
