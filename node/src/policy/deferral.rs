//! How long a second listener leaves a message to the first.
//!
//! It waits on while the first seems only busy. Proposing that backlog again would double the load, and keep a cluster
//! that has fallen behind from ever catching up.

use std::time::Duration;

/// One round of waiting.
pub const DEFERRAL: Duration = Duration::from_millis(200);
const ROUNDS_MAX: usize = 25;
/// For this long after a message that we left to others has turned up, a log that stands still is taken for a hiccup.
const HICCUP_MAX: Duration = Duration::from_secs(3);

/// What is known after a round, of messages that our replica still lacks.
#[derive(Clone, Copy)]
pub struct Wait {
    pub rounds: usize,
    /// Another member still listens first.
    pub has_first: bool,
    pub has_log_moved: bool,
    pub since_one_turned_up: Option<Duration>,
}

impl Wait {
    pub fn goes_on(self) -> bool {
        let is_busy = self.has_log_moved || self.since_one_turned_up.is_some_and(|since| since < HICCUP_MAX);
        self.has_first && is_busy && self.rounds < ROUNDS_MAX
    }
}

#[test]
fn only_a_first_listener_that_seems_busy_is_waited_for_and_for_five_seconds_at_most() {
    let busy = Wait { rounds: 1, has_first: true, has_log_moved: true, since_one_turned_up: None };
    let last_round = (1..1000).find(|&rounds| !Wait { rounds, ..busy }.goes_on());
    assert_eq!(last_round.map(|rounds| DEFERRAL * rounds as u32), Some(Duration::from_secs(5)));
    assert!(!Wait { has_first: false, ..busy }.goes_on());

    let still = |since: Option<u64>| {
        Wait { has_log_moved: false, since_one_turned_up: since.map(Duration::from_secs), ..busy }.goes_on()
    };
    assert_eq!([None, Some(1), Some(3)].map(still), [false, true, false]);
}
