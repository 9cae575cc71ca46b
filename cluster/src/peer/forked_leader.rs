//! Refuses a leader whose log contradicts what this member has applied.
//!
//! After an old data folder has been put back, a member can win an election with entries that it never got committed, at
//! indexes where the others have committed their own. It has applied nothing wrong, so its calls pass the check of the
//! route. Its heartbeats have to be refused along with its entries, or nobody would ever stand against it.

use parking_lot::Mutex;
use pombal_proto::archive::{Lineage, ReplicateRequest};

/// The term and the id of the last leader that was refused.
#[derive(Default)]
pub struct ForkedLeader(Mutex<Option<(u64, u64)>>);

impl ForkedLeader {
    /// Whether `request` is from such a leader. `applied` is this member's lineage.
    pub fn has_sent(&self, request: &ReplicateRequest, applied: &Lineage) -> bool {
        let leadership = request.vote.map(|vote| (vote.term, vote.leader));
        // A leader that has been deposed may well have other entries, and openraft tells it so.
        if leadership.is_none() || leadership < applied.epochs.last().map(|epoch| (epoch.term, epoch.leader)) {
            return false;
        }
        let mut refused = self.0.lock();
        if request.previous.is_some_and(|id| applied.contradicts_id(id))
            || request.entries.iter().any(|entry| applied.contradicts_entry(entry))
        {
            *refused = leadership;
        }
        *refused == leadership
    }
}

#[test]
fn a_leader_whose_entries_were_refused_gets_no_heartbeat_through_and_the_next_leader_does() {
    use pombal_proto::archive::{Epoch, LogId, Vote};

    let epoch = |first_index, term| Epoch { first_index, term, leader: 1, origin: 0 };
    let applied = Lineage { epochs: vec![epoch(1, 3), epoch(943, 4)], applied: 943, is_partial: false };
    let forked_leader = ForkedLeader::default();
    let is_refused = |term, leader, previous| {
        let vote = Some(Vote { term, leader, committed: true });
        forked_leader.has_sent(&ReplicateRequest { vote, previous, ..ReplicateRequest::default() }, &applied)
    };
    let contradiction = Some(LogId { term: 4, leader: 2, index: 943 });
    assert!(!is_refused(5, 2, None));
    assert!(is_refused(5, 2, contradiction));
    assert!(is_refused(5, 2, None));
    assert!(!is_refused(3, 2, contradiction));
    assert!(!is_refused(6, 1, None));
    assert!(!is_refused(7, 2, Some(LogId { term: 4, leader: 1, index: 943 })));
}
