//! A queue in which owners take turns, and so do each owner's streams.
//!
//! Anyone can assign a stream to us and flood it under fresh keys. Here that delays only the flooded stream's own jobs.

use std::collections::{BTreeMap, VecDeque};

/// Hashes of a job's owner and stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub owner: u64,
    pub stream: u64,
}

pub trait Job {
    /// Nobody is waiting for it any more.
    fn is_abandoned(&self) -> bool;
}

pub struct FairQueue<J>(RoundRobin<RoundRobin<StreamJobs<J>>>);

struct RoundRobin<T> {
    members: BTreeMap<u64, T>,
    last_served: u64,
}

/// The oldest and the newest are served alternately. So no job waits for ever, and one that comes just after a flood
/// does not wait for all of it.
struct StreamJobs<J> {
    jobs: VecDeque<J>,
    is_newest_next: bool,
    /// At this length the abandoned jobs are cleared out. Serving removes only those at the two ends.
    clear_out_at: usize,
}

impl<T> Default for RoundRobin<T> {
    fn default() -> Self {
        RoundRobin { members: BTreeMap::new(), last_served: 0 }
    }
}

impl<J> Default for FairQueue<J> {
    fn default() -> Self {
        FairQueue(RoundRobin::default())
    }
}

impl<T> RoundRobin<T> {
    /// Offers each member in turn to `serve`, until one yields. Members that have become empty are removed.
    fn next<R>(&mut self, is_empty: fn(&T) -> bool, mut serve: impl FnMut(u64, &mut T) -> Option<R>) -> Option<R> {
        let mut key = self.last_served;
        for _ in 0..self.members.len() {
            let later = key.checked_add(1).and_then(|next| self.members.range(next..).next());
            key = *later.or(self.members.first_key_value())?.0;
            let member = self.members.get_mut(&key)?;
            let served = serve(key, member);
            if is_empty(member) {
                self.members.remove(&key);
            }
            if served.is_some() {
                self.last_served = key;
                return served;
            }
        }
        None
    }
}

impl<J: Job> StreamJobs<J> {
    fn pop(&mut self, accepts: &impl Fn(&J) -> bool) -> Option<J> {
        while self.jobs.pop_front_if(|job| job.is_abandoned()).is_some() {}
        while self.jobs.pop_back_if(|job| job.is_abandoned()).is_some() {}
        let is_newest_next = self.is_newest_next;
        let job = [is_newest_next, !is_newest_next].into_iter().find_map(|takes_newest| match takes_newest {
            true => self.jobs.pop_back_if(|job| accepts(job)),
            false => self.jobs.pop_front_if(|job| accepts(job)),
        });
        self.is_newest_next ^= job.is_some();
        job
    }
}

impl<J: Job> FairQueue<J> {
    pub fn is_empty(&self) -> bool {
        self.0.members.is_empty()
    }

    pub fn push(&mut self, place: Place, job: J) {
        let streams = &mut self.0.members.entry(place.owner).or_default().members;
        let new = || StreamJobs { jobs: VecDeque::new(), is_newest_next: false, clear_out_at: 0 };
        let StreamJobs { jobs, clear_out_at, .. } = streams.entry(place.stream).or_insert_with(new);
        if jobs.len() >= *clear_out_at {
            jobs.retain(|job| !job.is_abandoned());
            *clear_out_at = 2 * jobs.len() + 16;
        }
        jobs.push_back(job);
    }

    /// The next job that `accepts` takes, of an owner that `is_eligible`, with that owner.
    pub fn pop(&mut self, is_eligible: impl Fn(u64) -> bool, accepts: impl Fn(&J) -> bool) -> Option<(u64, J)> {
        let of_owner = |owner, streams: &mut RoundRobin<StreamJobs<J>>| {
            is_eligible(owner).then_some(())?;
            Some((owner, streams.next(|stream| stream.jobs.is_empty(), |_, stream| stream.pop(&accepts))?))
        };
        self.0.next(|streams| streams.members.is_empty(), of_owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Job for &'static str {
        fn is_abandoned(&self) -> bool {
            *self == "abandoned"
        }
    }

    fn drain(queue: &mut FairQueue<&'static str>, is_eligible: fn(u64) -> bool) -> Vec<&'static str> {
        std::iter::from_fn(|| Some(queue.pop(is_eligible, |_| true)?.1)).collect()
    }

    #[test]
    fn a_flood_delays_neither_other_owners_nor_other_streams_nor_the_job_that_follows_it() {
        let mut queue = FairQueue::default();
        let place = |owner, stream| Place { owner, stream };
        (0..1000).for_each(|_| queue.push(place(1, 1), "flood"));
        queue.push(place(1, 1), "same stream");
        queue.push(place(1, 2), "same owner");
        queue.push(place(2, 1), "other owner");
        let order = drain(&mut queue, |_| true);
        assert_eq!(order[..4], ["flood", "other owner", "same owner", "same stream"]);
        assert!(order.len() == 1003 && queue.is_empty());
    }

    #[test]
    fn abandoned_jobs_do_not_pile_up_between_live_ones() {
        let mut queue = FairQueue::default();
        (0..100_000).for_each(|at| queue.push(Place::default(), if at % 1000 == 0 { "live" } else { "abandoned" }));
        assert!(queue.0.members[&0].members[&0].jobs.len() < 300);
        assert_eq!(drain(&mut queue, |_| true), ["live"; 100]);
    }

    #[test]
    fn abandoned_jobs_are_dropped_and_a_busy_owner_keeps_its_place() {
        let mut queue = FairQueue::default();
        for (owner, job) in [(1, "abandoned"), (2, "busy"), (3, "abandoned"), (3, "free")] {
            queue.push(Place { owner, stream: 0 }, job);
        }
        assert_eq!(drain(&mut queue, |owner| owner != 2), ["free"]);
        assert_eq!(drain(&mut queue, |_| true), ["busy"]);
        assert!(queue.is_empty());
    }
}
