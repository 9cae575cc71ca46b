//! Pombo's streams, as types.
//!
//! A channel is up to five streams that share a base id and differ in their last two characters. An inbox is the first
//! two under a fixed base. The rules go by the suffix alone, for any id, and partition counts always come from the
//! chain: the counts here are those that today's clients create.

use pombal_proto::{Address, InvalidStream, StreamId, archive::StreamFacts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Messages, edits, moderators' deltas, and nine partitions of file chunks. In an inbox: direct messages, sync
    /// snapshots, sync blobs, notifications, and the nine for files.
    Conversation,
    /// Presence and typing. Clients never assign it.
    Ephemeral,
    /// The moderation snapshot, the image and the password challenge.
    Admin,
    /// A gated channel's key announcements, key requests and roster.
    Keys,
    /// Reactions.
    Interactions,
}

impl Role {
    pub const ALL: [Role; 5] = [Role::Conversation, Role::Ephemeral, Role::Admin, Role::Keys, Role::Interactions];

    pub fn of(stream: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| stream.ends_with(role.suffix()))
    }

    pub fn suffix(self) -> &'static str {
        match self {
            Role::Conversation => "-1",
            Role::Ephemeral => "-2",
            Role::Admin => "-3",
            Role::Keys => "-4",
            Role::Interactions => "-5",
        }
    }
}

/// How many of a partition's newest rows the apps may ask for when they open a channel or an inbox. Pieces of images and of
/// snapshots are among them, so those stay on the members, and opening never waits for the bucket.
pub fn rows_read_on_opening(stream: &str, partition: u32) -> usize {
    if Role::of(stream).is_some() && partition < 3 { 300 } else { 0 }
}

/// What the streams of a channel or an inbox have in common.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Base {
    Channel { owner: Address, name: String },
    Inbox { owner: Address },
}

impl Base {
    pub fn stream(&self, role: Role) -> Result<StreamId, InvalidStream> {
        match self {
            Base::Channel { owner, name } => format!("{owner}/{name}{}", role.suffix()).parse(),
            Base::Inbox { owner } => format!("{owner}/Pombo-DM{}", role.suffix()).parse(),
        }
    }

    /// `None` for a role that it does not have.
    pub fn partitions(&self, role: Role) -> Option<u32> {
        match (self, role) {
            (_, Role::Ephemeral) | (Base::Channel { .. }, Role::Admin | Role::Interactions) => Some(3),
            (Base::Channel { .. }, Role::Conversation) => Some(12),
            (Base::Channel { .. }, Role::Keys) => Some(4),
            (Base::Inbox { .. }, Role::Conversation) => Some(13),
            (Base::Inbox { .. }, _) => None,
        }
    }
}

/// The contract that guards a stream: its own, or that of the stream it links to.
pub fn gate_of(facts: &StreamFacts) -> Option<Address> {
    Address::try_from(&facts.gate[..]).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roles_go_by_suffix() {
        let owner = Address([0xab; 20]);
        for base in [Base::Inbox { owner }, Base::Channel { owner, name: "c0ffee".into() }] {
            for role in Role::ALL {
                assert_eq!(Role::of(base.stream(role).unwrap().as_str()), Some(role));
            }
        }
        assert_eq!(Base::Inbox { owner }.stream(Role::Conversation).unwrap().as_str(), format!("{owner}/Pombo-DM-1"));
        assert_eq!(["a/b", "a/b-13", "a/b-3/c", "a/b-6"].map(Role::of), [None; 4]);
    }
}
