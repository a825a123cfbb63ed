//! One asking for all who want the same fresh answer at the same time.

use anyhow::Result;
use std::cell::Cell;
use tokio::sync::Mutex;

pub struct Coalesced<T> {
    begun: Cell<u64>,
    /// With the number of the asking that gave it.
    latest: Mutex<Option<(u64, T)>>,
}

impl<T> Default for Coalesced<T> {
    fn default() -> Self {
        Coalesced { begun: Cell::new(0), latest: Mutex::new(None) }
    }
}

impl<T: Clone> Coalesced<T> {
    /// The answer to an asking that began after this call. Only one runs at a time.
    pub async fn get(&self, asking: impl Future<Output = Result<T>>) -> Result<T> {
        let (earlier, mut latest) = (self.begun.get(), self.latest.lock().await);
        if let Some((_, answer)) = latest.as_ref().filter(|(number, _)| *number > earlier) {
            return Ok(answer.clone());
        }
        self.begun.update(|count| count + 1);
        Ok(latest.insert((self.begun.get(), asking.await?)).1.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn those_who_come_during_an_asking_share_the_next() {
        let (coalesced, count) = (Coalesced::default(), Cell::new(0));
        let asking = async || {
            count.update(|count| count + 1);
            tokio::task::yield_now().await;
            Ok(count.get())
        };
        let answers = futures::future::try_join_all((0..4).map(|_| coalesced.get(asking()))).await;
        assert_eq!(answers.unwrap(), [1, 2, 2, 2]);
    }
}
