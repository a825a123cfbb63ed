//! Waking a connection's task at the least cost.

use futures::task::AtomicWaker;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

#[derive(Default)]
pub struct Notify {
    is_notified: AtomicBool,
    listener: AtomicWaker,
}

impl Notify {
    pub fn notify(&self) {
        self.is_notified.store(true, Ordering::Release);
        self.listener.wake();
    }

    /// Safe to cancel. Returns at once if it has been notified since the last call.
    pub fn notified(&self) -> impl Future<Output = ()> {
        poll_fn(|context| {
            self.listener.register(context.waker());
            if self.is_notified.swap(false, Ordering::AcqRel) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
    }
}

struct Call {
    is_due: AtomicBool,
    task: std::sync::OnceLock<Waker>,
}

impl Wake for Call {
    fn wake(self: Arc<Call>) {
        self.is_due.store(true, Ordering::Release);
        self.task.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

/// Polls `future` only when it has been woken itself, not whenever its task has. It must stay in
/// that task. Among thousands of connections, each needless poll is a string of cache misses.
pub fn only_when_woken<F: Future>(
    mut future: Pin<&mut F>,
) -> impl Future<Output = F::Output> + Unpin {
    let call = Arc::new(Call { is_due: true.into(), task: Default::default() });
    poll_fn(move |context| {
        if !call.is_due.swap(false, Ordering::AcqRel) {
            return Poll::Pending;
        }
        call.task.get_or_init(|| context.waker().clone());
        future.as_mut().poll(&mut Context::from_waker(&call.clone().into()))
    })
}
