//! Where the other members are now.
//!
//! A member is its id. The log records its address too, but only a leader can change that, and there is none if all
//! members have moved at once. So an address at which a member has answered comes before the recorded one.

use std::collections::HashMap;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Addresses {
    answered: Mutex<HashMap<u64, String>>,
    /// As members have given them when they called.
    announced: Mutex<HashMap<u64, String>>,
}

impl Addresses {
    pub fn of(&self, member_id: u64, recorded: &str) -> String {
        self.answered.lock().get(&member_id).map_or(recorded, String::as_str).to_owned()
    }

    pub fn set_answered(&self, member_id: u64, address: &str) {
        self.answered.lock().insert(member_id, address.to_owned());
    }

    pub fn set_announced(&self, member_id: u64, address: String) {
        self.announced.lock().insert(member_id, address);
    }

    /// Forgets all who are not members, and returns what the rest have announced.
    pub fn announced_by(&self, is_member: impl Fn(u64) -> bool) -> Vec<String> {
        self.answered.lock().retain(|&id, _| is_member(id));
        let mut announced = self.announced.lock();
        announced.retain(|&id, _| is_member(id));
        announced.values().cloned().collect()
    }
}
