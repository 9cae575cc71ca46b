//! openraft's types and settings, and their translation to our own protobuf, which is all that reaches a disk or a wire.

use std::{collections::BTreeMap, fmt, io};

use openraft::{
    BasicNode, EntryPayload, SnapshotPolicy,
    type_config::alias::{EntryOf, LeaderIdOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf},
};
use pombal_proto::archive::{self as pb, FIRST_FORMAT, command::Kind, log_entry::Payload};
use pombal_store::{check_format, command_weight, damaged};

use crate::limits::{ELECTION_TIMEOUT_MAX, ELECTION_TIMEOUT_MIN, HEARTBEAT};

openraft::declare_raft_types!(pub Types: D = Command, R = pb::Outcome);

pub type Entry = EntryOf<Types>;
pub type LogId = LogIdOf<Types>;
pub type Vote = VoteOf<Types>;
pub type Membership = openraft::Membership<u64, BasicNode>;
pub type StoredMembership = StoredMembershipOf<Types>;
pub type SnapshotMeta = SnapshotMetaOf<Types>;

/// Prints its kind alone, since openraft logs entries and these hold users' messages.
#[derive(Clone)]
pub struct Command {
    pub kind: Kind,
    /// Tells the leader's process from any other. See [`pb::Lineage`].
    pub origin: u64,
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Append(append) => write!(f, "append {} rows", append.rows.len()),
            Kind::CatalogUpdate(update) => write!(f, "update {} streams", update.streams.len()),
            Kind::SpendNonces(spend) => write!(f, "spend {} nonces", spend.nonces.len()),
            Kind::ForgetNonces(_) => f.write_str("forget nonces"),
            Kind::Purge(purge) => write!(f, "purge {} targets", purge.targets.len()),
            Kind::Expire(_) => f.write_str("expire rows"),
            Kind::NoteMissing(_) => f.write_str("note a deleted stream"),
            Kind::Resolve(_) => f.write_str("resolve unverified rows"),
            Kind::Judge(judge) => write!(f, "judge {} unverified rows", judge.verdicts.len()),
            Kind::Verify(_) => f.write_str("verify"),
            Kind::Erase(erase) => write!(f, "erase at {} places", erase.tombstones.len()),
            Kind::Block(_) => write!(f, "block or unblock"),
            Kind::TenantChange(_) => f.write_str("change a tenant"),
            Kind::Backfill(_) => f.write_str("note the progress of backfill"),
            Kind::Audit(_) => f.write_str("record an operator's command"),
            Kind::Declare(_) => f.write_str("declare a member's settings"),
            Kind::Succeed(_) => f.write_str("succeed another cluster"),
            Kind::Objects(_) => f.write_str("change the bucket's objects"),
            Kind::Open(open) => write!(f, "open in format {}", open.format),
        }
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn config() -> openraft::Config {
    openraft::Config {
        cluster_name: "pombal".into(),
        heartbeat_interval: HEARTBEAT.as_millis() as u64,
        election_timeout_min: ELECTION_TIMEOUT_MIN.as_millis() as u64,
        election_timeout_max: ELECTION_TIMEOUT_MAX.as_millis() as u64,
        enable_pre_vote: Some(true),
        // Neither the rows nor the note of the commit index are synced, so a restarted leader could serve a read from its past.
        // An election tells it what was committed.
        enable_leader_restore: Some(false),
        // The log is trimmed by bytes instead: see `trim`.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX / 2,
        // Keeps a follower that is behind on the log, for as long as the log reaches back that far.
        replication_lag_threshold: 1000,
        ..Default::default()
    }
}

pub fn log_id_to_pb(id: LogId) -> pb::LogId {
    pb::LogId { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
}

pub fn log_id_from_pb(id: pb::LogId) -> LogId {
    LogId::new(LeaderIdOf::<Types> { term: id.term, node_id: id.leader }, id.index)
}

pub fn vote_to_pb(vote: Vote) -> pb::Vote {
    pb::Vote { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
}

pub fn vote_from_pb(vote: pb::Vote) -> Vote {
    Vote { leader_id: LeaderIdOf::<Types> { term: vote.term, node_id: vote.leader }, committed: vote.committed }
}

pub fn membership_to_pb(membership: &Membership) -> pb::Membership {
    let voter_sets =
        membership.get_joint_config().iter().map(|ids| pb::VoterSet { ids: ids.iter().copied().collect() });
    let members = membership.nodes().map(|(&id, node)| pb::Member { id, address: node.addr.clone() });
    pb::Membership { voter_sets: voter_sets.collect(), members: members.collect() }
}

pub fn membership_from_pb(membership: pb::Membership) -> io::Result<Membership> {
    if membership == pb::Membership::default() {
        return Ok(Membership::default());
    }
    let voter_sets = membership.voter_sets.into_iter().map(|set| set.ids.into_iter().collect()).collect();
    let members = membership.members.into_iter().map(|member| (member.id, BasicNode { addr: member.address }));
    Membership::new(voter_sets, members.collect::<BTreeMap<_, _>>()).map_err(damaged)
}

pub fn snapshot_meta(progress: &pb::Progress) -> io::Result<SnapshotMeta> {
    let membership = membership_from_pb(progress.membership.clone().unwrap_or_default())?;
    Ok(SnapshotMeta {
        last_log_id: progress.applied.map(log_id_from_pb),
        last_membership: StoredMembership::new(progress.membership_id.map(log_id_from_pb), membership),
    })
}

pub fn command_of(entry: &Entry) -> Option<&Kind> {
    if let EntryPayload::Normal(command) = &entry.payload { Some(&command.kind) } else { None }
}

pub fn command_mut(entry: &mut Entry) -> Option<&mut Kind> {
    if let EntryPayload::Normal(command) = &mut entry.payload { Some(&mut command.kind) } else { None }
}

/// About the bytes that an entry takes once it is decoded.
pub fn weight(entry: &Entry) -> usize {
    command_weight(command_of(entry))
}

pub fn entry_to_pb(entry: Entry) -> pb::LogEntry {
    let format = command_of(&entry).map_or(FIRST_FORMAT, Kind::format);
    let (payload, origin) = match entry.payload {
        EntryPayload::Blank => (Payload::Blank(pb::Blank {}), 0),
        EntryPayload::Normal(Command { kind, origin }) => (Payload::Command(pb::Command { kind: Some(kind) }), origin),
        EntryPayload::Membership(membership) => (Payload::Membership(membership_to_pb(&membership)), 0),
    };
    pb::LogEntry { format, id: Some(log_id_to_pb(entry.log_id)), payload: Some(payload), origin }
}

/// Refuses what this release cannot apply: skipping it would let the replicas diverge.
pub fn entry_from_pb(entry: pb::LogEntry) -> io::Result<Entry> {
    check_format("a log entry", entry.format)?;
    let payload = match entry.payload {
        Some(Payload::Blank(_)) => EntryPayload::Blank,
        Some(Payload::Command(pb::Command { kind: Some(kind) })) => {
            EntryPayload::Normal(Command { kind, origin: entry.origin })
        }
        Some(Payload::Membership(membership)) => EntryPayload::Membership(membership_from_pb(membership)?),
        Some(Payload::Command(_)) | None => return Err(damaged("a log entry is of an unknown kind")),
    };
    Ok(Entry { log_id: log_id_from_pb(entry.id.ok_or_else(|| damaged("a log entry has no id"))?), payload })
}

#[cfg(test)]
mod tests {
    use pombal_proto::archive::FORMAT;

    use super::*;

    #[test]
    fn an_entry_of_a_newer_format_or_an_unknown_kind_is_refused() {
        let id = Some(pb::LogId::default());
        let blank = pb::LogEntry { format: FORMAT, id, payload: Some(Payload::Blank(pb::Blank {})), origin: 0 };
        assert!(entry_from_pb(blank.clone()).is_ok());
        let newer = entry_from_pb(pb::LogEntry { format: FORMAT + 1, ..blank.clone() }).unwrap_err();
        assert!(newer.to_string().contains("run a newer one"));
        assert!(entry_from_pb(pb::LogEntry { payload: Some(Payload::Command(Default::default())), ..blank }).is_err());
    }
}
