//! Lets concurrent callers of one question share one attempt at the answer.
//!
//! The attempt lasts for as long as anyone waits for it, whoever began it. A cache's own loader will not do: moka's
//! belongs to the first caller, and panics after a run of callers have each given up, as they do under a rate limit.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use futures::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use parking_lot::Mutex;

type Attempts<K, V> = Mutex<HashMap<K, WeakShared<BoxFuture<'static, V>>>>;

pub struct SingleFlight<K, V>(Arc<Attempts<K, V>>);

/// Takes an attempt off the list when it ends, or when its last caller leaves.
struct Listed<K: Eq + Hash, V>(Arc<Attempts<K, V>>, K);

impl<K: Eq + Hash, V> Drop for Listed<K, V> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

impl<K, V> Default for SingleFlight<K, V> {
    fn default() -> Self {
        SingleFlight(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> SingleFlight<K, V> {
    /// `attempt` is run only if none is under way for this key.
    pub async fn run(&self, key: K, attempt: impl Future<Output = V> + Send + 'static) -> V {
        let shared = {
            let mut attempts = self.0.lock();
            attempts.get(&key).and_then(WeakShared::upgrade).unwrap_or_else(|| {
                let listed = Listed(self.0.clone(), key.clone());
                let shared = attempt.inspect(move |_| drop(listed)).boxed().shared();
                attempts.extend(shared.downgrade().map(|weak| (key, weak)));
                shared
            })
        };
        shared.await
    }
}

#[cfg(test)]
mod tests {
    use futures::poll;
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn an_attempt_outlives_its_first_caller_and_not_its_last() {
        let flights = SingleFlight::default();
        let (answer, answered) = oneshot::channel();
        let mut first = Box::pin(flights.run("key", answered.map(Result::unwrap)));
        let mut second = Box::pin(flights.run("key", async { 0 }));
        assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
        drop(first);
        answer.send(7).unwrap();
        assert_eq!(second.await, 7);

        assert!(flights.run("key", std::future::pending()).now_or_never().is_none());
        assert!(flights.0.lock().is_empty());
    }
}
