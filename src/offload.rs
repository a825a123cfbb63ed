//! Keeps what a client's text makes us compute off the threads that serve others.

use crate::turns::{Turns, User};
use std::sync::LazyLock;

/// Work on less text than this takes no longer than handing it over would.
const SMALL_BYTES: usize = 2 << 10;

/// Few at once, which also bounds the memory that such work takes.
static TURNS: LazyLock<Turns> = LazyLock::new(|| {
    Turns::new(std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2)))
});

/// `work` must cost in proportion to `bytes`. Only the calling task waits for it.
pub async fn offload<T>(user: User, bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes < SMALL_BYTES {
        return work();
    }
    // Boxed, so that idle connections do not carry its state.
    let _turn = Box::pin(TURNS.take(user)).await;
    tokio::task::block_in_place(work)
}
