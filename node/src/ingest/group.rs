//! Who shares the room, in memory and on disk, for messages that wait for the chain's answer.

use pombal_proto::keccak256;

/// Messages that share one allowance. Each owner has two, so that strangers cannot crowd out the known publishers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group(pub u64);

impl Group {
    /// It is the same after a restart, since it names files.
    pub fn new(owner: &str, is_known: bool) -> Group {
        let [a, b, c, d, e, f, g, h, ..] = keccak256(&[owner.as_bytes(), &[u8::from(is_known)]].concat());
        Group(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }

    /// The allowance of this group's messages that come back from disk. A flood that goes on must not keep them there.
    pub fn of_held(self) -> Group {
        Group(!self.0)
    }
}

#[test]
fn a_flood_of_strangers_has_a_group_to_itself() {
    let flooded = Group::new("owner", false);
    assert!(![Group::new("owner", true), Group::new("other", false), flooded.of_held()].contains(&flooded));
}
