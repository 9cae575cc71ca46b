//! The peer's fixed limits and periods, with compile-time checks of how they relate.
//!
//! The largest queues are not bounded here. They get shares of the memory setting.

use std::time::Duration;

pub use pombal_proto::limits::FRAME_BYTES_MAX;

// Connections.

/// What a socket with TLS costs while it carries only small frames. With the default memory, that allows 4,096.
pub const SOCKET_BYTES: usize = 24 << 10;
/// One socket in this many is kept for dialling. As many links may be opening at one time.
pub const DIALLING_SHARE: usize = 16;
/// Bytes of frames that may wait for one link to open.
pub const PENDING_LINK_BYTES_MAX: usize = 256 << 10;
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A dial that takes longer has probably met a firewall. It goes on, but nothing else waits for it.
pub const SLOW_DIAL: Duration = Duration::from_secs(2);
/// How long we wait before dialling a node again after a failure. The node may be listed in thousands of partitions,
/// and each would otherwise dial it.
pub const REDIAL_DELAY: Duration = Duration::from_secs(3);
pub const UNREACHABLE_NODES_MAX: usize = 4096;
pub const HOST_BYTES_MAX: usize = 253;

/// When a linked node dials us again, its old link has this long to show that it is alive. A link that is younger than
/// this is taken to be.
pub const DUPLICATE_PROBE_TIMEOUT: Duration = Duration::from_millis(1500);

pub const PING_PERIOD: Duration = Duration::from_secs(10);
/// A socket is closed when nothing arrives on it for this long, not even a pong.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// A link that the hash table has not needed for this long is unlocked.
pub const LOCK_IDLE_TIMEOUT: Duration = Duration::from_secs(180);
/// Addresses remembered for rejoining the network after every link is lost.
pub const KNOWN_NODES_MAX: usize = 64;

/// Ids of our cluster's servers, past and present. Each takes a new one when it starts.
pub const CLUSTER_IDS_MAX: usize = 16;

pub const ENTRY_POINT_RETRY_MIN: Duration = Duration::from_millis(100);
pub const ENTRY_POINT_RETRY_MAX: Duration = Duration::from_secs(5);

// Queues.

pub const OUTBOX_BYTES_MAX: usize = 16 << 20;
/// Each outbox may hold this much even when the total is at its limit, so that slow readers cannot block our frames to
/// other nodes.
pub const OUTBOX_BYTES_RESERVED: usize = 32 << 10;
/// Added to the size of each queued or stored item, so that the byte limits also bound empty items.
pub const ITEM_OVERHEAD_BYTES: usize = 128;

// Calls and routing.

/// The largest body of any RPC other than a stream message. It is small because a list of empty descriptors takes a
/// hundred times its encoded size in memory.
pub const CONTROL_BYTES_MAX: usize = 256 << 10;
pub const CALL_TIMEOUT: Duration = Duration::from_millis(7500);
/// The longest request id that we keep for a deferred reply. Stock nodes' ids have 36 bytes.
pub const REQUEST_ID_BYTES_MAX: usize = 128;
pub const ROUTE_ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// How many routed messages are kept for a retry, and the largest that is kept. The others are sent once.
pub const ROUTE_RETRIES_MAX: usize = 4096;
pub const ROUTE_RETRY_BYTES_MAX: usize = 4 << 10;
pub const ROUTE_HOPS_MAX: usize = 32;
pub const SEEN_ROUTES_MAX: usize = 50_000;
pub const RELAYS_MAX: usize = 4096;
/// How long a joining node is answered through the relay it named.
pub const RELAY_TTL: Duration = Duration::from_secs(10);
/// How many next hops are considered, how many nodes an answer lists, and how many nodes hold an entry.
pub const NEAREST_NODES: usize = 5;
/// Connections kept to the nodes nearest our id, through which routed messages find us.
pub const NEIGHBORHOOD_SIZE: usize = 8;
/// Links sought in each bucket of the id space.
pub const LINKS_PER_BUCKET: usize = 3;
pub const DISCOVERY_PERIOD: Duration = Duration::from_secs(60);
pub const DISCOVERY_CALLS_MAX: usize = 64;
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a lookup waits for its second path once the first has ended.
pub const LOOKUP_GRACE: Duration = Duration::from_millis(400);
/// With this many lookups running, an entry point refuses to start one for a joining node.
pub const LOOKUPS_MAX: usize = 256;

// Entries held for others.

pub const ENTRY_TTL: Duration = Duration::from_secs(60);
pub const ENTRY_BYTES_MAX: usize = 2 << 10;
pub const ENTRIES_PER_KEY_MAX: usize = 32;
/// A newly linked node is sent held entries only if fewer than this many linked nodes are nearer to us.
pub const HANDOFF_RANK_MAX: usize = 32;
pub const HANDOFF_INTERVAL: Duration = Duration::from_millis(100);
/// The most entries sent to one newly linked node, or handed off at shutdown. The creators of the rest store them again
/// within a minute.
pub const HANDOFF_ENTRIES_MAX: usize = 1024;
pub const SWEEP_PERIOD: Duration = Duration::from_secs(5);

// Announcing.

/// With round trips of 100 ms, one announcement at a time keeps 420 partitions listed. This leaves a margin.
const PARTITIONS_PER_CONCURRENT_ANNOUNCEMENT: usize = 256;

pub fn concurrent_announcements_max(partitions: usize) -> usize {
    (partitions / PARTITIONS_PER_CONCURRENT_ANNOUNCEMENT).clamp(128, 2048)
}

pub const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// The mean time between a partition's announcements. Like every repeated period, it varies by a fifth either way.
pub const REFRESH_PERIOD: Duration = Duration::from_secs(42);
/// Above this many partitions, each entry has fewer holders than the network's usual five.
pub const MANY_PARTITIONS: usize = 1000;
pub const HOLDERS_WHEN_MANY: usize = 3;
/// With the nodes that tie with a holder.
pub const HOLDERS_MAX: usize = 32;
/// How long we wait for one answer while we look for a key's nearest nodes.
pub const LOCATE_CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long, or this many calls, no more are made. The entry is stored at the nearest nodes found so far.
pub const LOCATE_TIMEOUT: Duration = Duration::from_secs(4);
pub const LOCATE_CALLS_MAX: usize = 16;
/// A holder is asked about the nodes around it at most this often.
pub const EXPLORE_PERIOD: Duration = Duration::from_secs(30);
/// After this many holders are lost or displaced by nearer nodes, an entry is stored again before its refresh is due.
pub const HOLDER_CHANGES_MAX: u8 = 2;
/// A holder is skipped while this many of our store requests to it are unanswered.
pub const STORES_PER_HOLDER_MAX: usize = 256;
/// A holder is skipped while it has requests outstanding and has answered none for this long.
pub const HOLDER_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
/// A holder is skipped for this long after a store request to it fails.
pub const HOLDER_BACKOFF: Duration = Duration::from_secs(10);
pub const CONCURRENT_SURVEYS_MAX: usize = 64;
/// The time between surveys of an active partition. Idle partitions use it too while there are few.
pub const SURVEY_PERIOD: Duration = Duration::from_secs(30);
/// With many idle partitions, one of them is surveyed in each such interval.
pub const IDLE_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
/// A stock member's entry has a gap each minute, so one survey of a new partition is not enough.
pub const RECHECKS_AFTER_JOIN: u8 = 2;
/// Between those two, so that they cannot both fall into a gap. It lasts a second, or some 20 s when the member first
/// tries holders that it cannot reach.
pub const RECHECK_DELAY_PAST_GAP: Duration = Duration::from_secs(28);
/// After the last sign of a member that is not our neighbour.
pub const RECHECKS_AFTER_MEMBER: u8 = 3;
pub const RECHECK_DELAY_MIN: Duration = Duration::from_secs(2);
/// The delay doubles up to this, which is less than a publisher keeps a message.
pub const RECHECK_DELAY_STEADY: Duration = Duration::from_secs(8);
/// After this many rechecks in a row, the member has outlasted an entry and is probably out of reach. The delay then
/// doubles again.
pub const STEADY_RECHECKS_MAX: u8 = 10;
pub const ANNOUNCE_RETRY_MIN: Duration = Duration::from_millis(500);
/// How long a join waits for listed members that do not answer. Dead ones stay listed for a minute.
pub const JOIN_TIMEOUT: Duration = Duration::from_millis(750);
/// Entries withdrawn at shutdown. The others expire, as there is no time for thousands of lookups.
pub const WITHDRAWALS_AT_SHUTDOWN_MAX: usize = 512;

// Sampling.

/// Entry points serve the whole network, so we ask little of them.
pub const SAMPLE_PERIOD: Duration = Duration::from_secs(3);
pub const SAMPLE_PERIOD_AFTER_MISS: Duration = Duration::from_secs(1);
/// A stock node gives its own lookup ten seconds, and then answers with what it has. That says nothing about our entry.
pub const SAMPLE_TIMEOUT: Duration = Duration::from_secs(8);
pub const SAMPLES_KEPT: usize = 50;
/// With more misses than this among the kept samples, publishers cannot find us.
pub const SAMPLE_MISSES_MAX: usize = 10;
/// With this few, they can again. The gap keeps other members from taking over and handing back in turn.
pub const SAMPLE_MISSES_RECOVERED: usize = 3;

// Partitions.

/// The number of neighbours that stock nodes aim for. A stock node with more drops a neighbour that also lists more.
pub const NEIGHBORS_WANTED: usize = 4;
/// Below this many neighbours, we send a handshake to each newly listed member. It may belong to a group that formed
/// separately from ours.
pub const NEIGHBORS_FOR_MERGING_MAX: usize = 16;
pub const NEIGHBORS_MAX: usize = 64;
pub const KNOWN_MEMBERS_MAX: usize = 32;
pub const MEMBER_TTL: Duration = Duration::from_secs(180);
pub const NEIGHBOR_SEARCH_DELAY: Duration = Duration::from_millis(250);
pub const UPDATE_PERIOD: Duration = Duration::from_secs(10);
/// The time between neighbour updates to another Pombal peer. It is longer because two such peers may share thousands
/// of partitions, and always say when they leave one.
pub const POMBAL_UPDATE_PERIOD: Duration = Duration::from_secs(60);
pub const UPDATES_MISSED_MAX: u8 = 2;
/// How many referrals in a row we follow from a full node to one of its neighbours.
pub const REFERRALS_MAX: u8 = 3;

pub const SEEN_MESSAGES_MAX: usize = 200_000;
pub const REPLAY_TTL: Duration = Duration::from_secs(10);
/// For an acknowledgement, which the SDK waits this long for.
pub const RETAINED_TTL: Duration = Duration::from_secs(30);
pub const REPLAY_MESSAGES_MAX: usize = 150;
pub const REPLAY_COPIES: usize = 2;

/// A smaller message costs little to copy, and relaying it to another server of the cluster costs no more than a receipt.
pub const LARGE_MESSAGE_BYTES: usize = 32 << 10;
/// How long a relay to such a server waits for its receipt.
pub const RECEIPT_TIMEOUT: Duration = Duration::from_millis(200);
/// Receipts that came before their message, over all servers.
pub const EARLY_RECEIPTS_MAX: usize = 256;

// The slowest refresh that succeeds must still land before the entry expires.
const _: () = assert!(REFRESH_PERIOD.as_secs() * 6 / 5 + STORE_TIMEOUT.as_secs() < ENTRY_TTL.as_secs());
// All the entries of a key must fit an answer that another Pombal peer will read.
const _: () = assert!(ENTRIES_PER_KEY_MAX * (ENTRY_BYTES_MAX + ITEM_OVERHEAD_BYTES) < CONTROL_BYTES_MAX / 2);
const _: () = assert!(RECHECK_DELAY_STEADY.as_millis() * 6 / 5 < REPLAY_TTL.as_millis());
const _: () = assert!(2 * PING_PERIOD.as_secs() < READ_TIMEOUT.as_secs());
const _: () = assert!(FRAME_BYTES_MAX < OUTBOX_BYTES_MAX && PENDING_LINK_BYTES_MAX < OUTBOX_BYTES_MAX);

#[test]
fn announcements_keep_up_with_ten_thousand_channels_at_a_round_trip_of_100_ms() {
    for partitions in [1, 40_000, 180_000] {
        let each_period = concurrent_announcements_max(partitions) * (REFRESH_PERIOD.as_millis() / 100) as usize;
        assert!(each_period > partitions * 5 / 4, "{partitions}");
    }
}
