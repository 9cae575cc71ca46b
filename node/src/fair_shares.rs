//! A budget of memory that any number of users share, by the rule of [`is_within_fair_share`].

use std::{collections::HashMap, hash::Hash, sync::Arc};

use metrics::Gauge;
use parking_lot::Mutex;
use pombal_proto::memory::is_within_fair_share;

pub struct FairShares<User>(Arc<Mutex<Usage<User>>>);

struct Usage<User> {
    bytes_max: u64,
    bytes: u64,
    by_user: HashMap<User, u64>,
    gauge: Gauge,
}

/// Given back when it is dropped.
pub struct Reservation<User: Copy + Eq + Hash> {
    usage: Arc<Mutex<Usage<User>>>,
    user: User,
    bytes: u64,
}

impl<User: Copy + Eq + Hash> FairShares<User> {
    /// `gauge` shows the bytes that are in use.
    pub fn new(bytes_max: u64, gauge: Gauge) -> Self {
        FairShares(Arc::new(Mutex::new(Usage { bytes_max, bytes: 0, by_user: HashMap::new(), gauge })))
    }

    /// `None` if the user has had its share.
    pub fn reserve(&self, user: User, bytes: u64) -> Option<Reservation<User>> {
        let mut usage = self.0.lock();
        let own = usage.by_user.get(&user).copied().unwrap_or(0);
        is_within_fair_share(own, bytes, usage.bytes_max - usage.bytes).then(|| {
            usage.by_user.insert(user, own + bytes);
            usage.bytes += bytes;
            usage.gauge.set(usage.bytes as f64);
            Reservation { usage: self.0.clone(), user, bytes }
        })
    }

    pub fn has(&self, user: User) -> bool {
        self.0.lock().by_user.contains_key(&user)
    }
}

impl<User: Copy + Eq + Hash> Drop for Reservation<User> {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        let left = usage.by_user.remove(&self.user).unwrap_or(0).saturating_sub(self.bytes);
        usage.by_user.extend((left > 0).then_some((self.user, left)));
        usage.bytes -= self.bytes;
        usage.gauge.set(usage.bytes as f64);
    }
}

#[test]
fn a_flood_takes_half_of_the_budget_and_gives_it_all_back() {
    let shares = FairShares::new(1000, Gauge::noop());
    let flood: Vec<_> = std::iter::from_fn(|| shares.reserve("flood", 10)).collect();
    assert_eq!(flood.len(), 50);
    assert!(shares.reserve("other", 400).is_some());
    drop(flood);
    assert!(!shares.has("flood") && shares.reserve("flood", 1000).is_some());
}
