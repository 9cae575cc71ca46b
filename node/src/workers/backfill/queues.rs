//! The streams that wait to be fetched. Each provider has a queue of its own, so a slow one delays no other's.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use pombal_chain::ProviderUrls;
use pombal_proto::{Address, StreamId};

use super::provider::Provider;

const FETCHES_PER_PROVIDER_MAX: usize = 8;
/// This bounds the sockets.
const PROVIDERS_AT_ONCE: usize = 32;

/// Which streams go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Without it a channel has no bans, and nobody can join a protected one.
    NewAdmin,
    New,
    Admin,
    Other,
}

#[derive(Default)]
pub struct Queues {
    by_provider: HashMap<Address, Queue>,
    /// Among streams of one urgency, the one that has waited longest goes first.
    serial: u64,
}

struct Queue {
    provider: Arc<Provider>,
    waiting: BTreeMap<(Urgency, u64), StreamId>,
    running: usize,
}

impl Queues {
    pub fn push(&mut self, listed: ProviderUrls, urgency: Urgency, stream: StreamId) {
        let fresh = |listed| Arc::new(Provider::new(listed));
        let queue = self.by_provider.entry(listed.provider).or_insert_with(|| Queue {
            provider: fresh(listed.clone()),
            waiting: BTreeMap::new(),
            running: 0,
        });
        if queue.provider.listed != listed {
            queue.provider = fresh(listed);
        }
        self.serial += 1;
        queue.waiting.insert((urgency, self.serial), stream);
    }

    /// The next fetch that may start. Call [`Queues::finish`] when it has ended.
    pub fn start(&mut self) -> Option<(Arc<Provider>, Urgency, StreamId)> {
        let has_room = self.by_provider.values().filter(|queue| queue.running > 0).count() < PROVIDERS_AT_ONCE;
        let ready = self.by_provider.values_mut().filter(|queue| {
            !queue.waiting.is_empty() && queue.running < FETCHES_PER_PROVIDER_MAX && (queue.running > 0 || has_room)
        });
        let queue = ready.min_by_key(|queue| queue.waiting.keys().next().copied())?;
        let ((urgency, _), stream) = queue.waiting.pop_first()?;
        queue.running += 1;
        Some((queue.provider.clone(), urgency, stream))
    }

    pub fn finish(&mut self, provider: Address) {
        self.by_provider.entry(provider).and_modify(|queue| queue.running -= 1);
    }

    /// A provider that has failed is remembered for as long as it is left alone.
    pub fn forget_idle(&mut self) {
        self.by_provider
            .retain(|_, queue| queue.running > 0 || !queue.waiting.is_empty() || queue.provider.pause().is_some());
    }
}

#[test]
fn a_providers_backlog_delays_neither_another_providers_streams_nor_its_own_new_ones() {
    let mut queues = Queues::default();
    let push = |queues: &mut Queues, provider, urgency, id: &str| {
        queues.push(ProviderUrls { provider: Address([provider; 20]), urls: Vec::new() }, urgency, id.parse().unwrap())
    };
    let started = |queues: &mut Queues| Vec::from_iter(std::iter::from_fn(|| Some(queues.start()?.2.to_string())));
    (0..100).for_each(|number| push(&mut queues, 1, Urgency::Other, &format!("a/{number}")));
    assert_eq!(started(&mut queues).len(), FETCHES_PER_PROVIDER_MAX);

    push(&mut queues, 1, Urgency::New, "a/new-1");
    push(&mut queues, 1, Urgency::NewAdmin, "a/new-3");
    push(&mut queues, 2, Urgency::Other, "b/other");
    assert_eq!(started(&mut queues), ["b/other"]);
    (0..3).for_each(|_| queues.finish(Address([1; 20])));
    assert_eq!(started(&mut queues), ["a/new-3", "a/new-1", "a/8"]);
}
