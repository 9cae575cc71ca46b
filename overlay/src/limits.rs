//! Every fixed bound and period of the peer, and how they depend on each other. The largest queues are bounded by
//! shares of the memory setting instead.

use std::time::Duration;

pub use pombal_proto::limits::FRAME_BYTES_MAX;

// Connections.

pub const SOCKETS_MAX: usize = 4096;
/// Connections being opened from our side. As many sockets are closed to callers, so that we can always dial.
pub const PENDING_LINKS_MAX: usize = 256;
/// Frames that wait for one connection to open.
pub const PENDING_LINK_BYTES_MAX: usize = 256 << 10;
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a node that we failed to reach is left alone. Its entry may be listed in thousands of partitions.
pub const REDIAL_DELAY: Duration = Duration::from_secs(3);
pub const UNREACHABLE_NODES_MAX: usize = 4096;
pub const HOST_BYTES_MAX: usize = 253;

pub const PING_PERIOD: Duration = Duration::from_secs(10);
/// A socket that yields nothing for this long, not even a pong, is dead.
pub const READ_TIMEOUT: Duration = Duration::from_secs(30);
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// A link that the hash table has not needed for this long is unlocked.
pub const LOCK_IDLE_TIMEOUT: Duration = Duration::from_secs(180);
/// Nodes remembered for getting back into the network.
pub const KNOWN_NODES_MAX: usize = 64;

pub const ENTRY_POINT_RETRY_MIN: Duration = Duration::from_millis(100);
pub const ENTRY_POINT_RETRY_MAX: Duration = Duration::from_secs(5);

// Queues.

pub const OUTBOX_BYTES_MAX: usize = 16 << 20;
/// An outbox below this takes a frame whatever the others hold, so that slow readers cannot silence us.
pub const OUTBOX_BYTES_RESERVED: usize = 32 << 10;
/// Charged for each queued or stored item besides its bytes, so that empty items are not free.
pub const ITEM_OVERHEAD_BYTES: usize = 128;

// Calls and routing.

/// The body of anything but a stream message. Decoded, a list of empty descriptors is a hundred times its size.
pub const CONTROL_BYTES_MAX: usize = 256 << 10;
pub const CALL_TIMEOUT: Duration = Duration::from_millis(7500);
/// A request id that we keep while the answer waits. Stock ones have 36 bytes.
pub const REQUEST_ID_BYTES_MAX: usize = 128;
pub const ROUTE_ACK_TIMEOUT: Duration = Duration::from_secs(2);
/// Routed messages kept for a second try, and the size of each. Others get one try.
pub const ROUTE_RETRIES_MAX: usize = 4096;
pub const ROUTE_RETRY_BYTES_MAX: usize = 4 << 10;
pub const ROUTE_HOPS_MAX: usize = 32;
pub const SEEN_ROUTES_MAX: usize = 50_000;
pub const RELAYS_MAX: usize = 4096;
/// How long a joining node is answered through the relay it named.
pub const RELAY_TTL: Duration = Duration::from_secs(10);
/// Next hops considered, peers in an answer, and holders of an entry.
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
/// Beyond these, an entry point makes none for newcomers.
pub const LOOKUPS_MAX: usize = 256;

// Entries held for others.

pub const ENTRY_TTL: Duration = Duration::from_secs(60);
pub const ENTRY_BYTES_MAX: usize = 2 << 10;
pub const ENTRIES_PER_KEY_MAX: usize = 32;
/// A new link is given entries only if fewer than this many others are nearer to us.
pub const HANDOFF_RANK_MAX: usize = 32;
pub const HANDOFF_INTERVAL: Duration = Duration::from_millis(100);
/// To one new link, or at shutdown. The rest are stored afresh within a minute anyway.
pub const HANDOFF_ENTRIES_MAX: usize = 1024;
pub const SWEEP_PERIOD: Duration = Duration::from_secs(5);

// Announcing.

/// With round trips of 100 ms, enough for 50,000 partitions.
pub const CONCURRENT_ANNOUNCEMENTS_MAX: usize = 128;
pub const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// The mean. Like every repeated period, it varies by a fifth either way.
pub const REFRESH_PERIOD: Duration = Duration::from_secs(42);
/// Above this many partitions, each entry has fewer holders than the network's usual five.
pub const MANY_PARTITIONS: usize = 1000;
pub const HOLDERS_WHEN_MANY: usize = 3;
/// Holders lost or outranked, after which an entry is stored again without waiting for its turn.
pub const HOLDER_CHANGES_MAX: u8 = 2;
/// A holder is passed over while it owes this many answers, has given none for this long, or has just refused.
pub const STORES_PER_HOLDER_MAX: usize = 256;
pub const HOLDER_RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);
pub const HOLDER_BACKOFF: Duration = Duration::from_secs(10);
pub const CONCURRENT_SURVEYS_MAX: usize = 32;
/// For an active partition, and for idle ones while they are few.
pub const SURVEY_PERIOD: Duration = Duration::from_secs(30);
/// Between the surveys of idle partitions, when they are many.
pub const IDLE_SURVEY_INTERVAL: Duration = Duration::from_millis(200);
pub const ANNOUNCE_RETRY_MIN: Duration = Duration::from_millis(500);
/// How long a join waits for listed members that do not answer. Dead ones stay listed for a minute.
pub const JOIN_TIMEOUT: Duration = Duration::from_millis(750);
/// Entries withdrawn at shutdown. The others expire, as there is no time for thousands of lookups.
pub const WITHDRAWALS_AT_SHUTDOWN_MAX: usize = 512;

// Partitions.

/// What stock nodes aim for. They drop a neighbour that lists more.
pub const NEIGHBORS_WANTED: usize = 4;
/// Up to this many we call on newly listed members, who may belong to a group that formed apart from ours.
pub const NEIGHBORS_FOR_MERGING_MAX: usize = 16;
pub const NEIGHBORS_MAX: usize = 64;
pub const KNOWN_MEMBERS_MAX: usize = 32;
pub const MEMBER_TTL: Duration = Duration::from_secs(180);
pub const NEIGHBOR_SEARCH_DELAY: Duration = Duration::from_millis(250);
pub const UPDATE_PERIOD: Duration = Duration::from_secs(10);
/// Between Pombal peers, which may share thousands of partitions and always say when they leave one.
pub const POMBAL_UPDATE_PERIOD: Duration = Duration::from_secs(60);
pub const UPDATES_MISSED_MAX: u8 = 2;
/// How often in a row we let a full node send us on to another.
pub const REFERRALS_MAX: u8 = 3;

pub const SEEN_MESSAGES_MAX: usize = 200_000;
pub const REPLAY_TTL: Duration = Duration::from_secs(10);
pub const REPLAY_MESSAGES_MAX: usize = 150;
pub const REPLAY_COPIES: usize = 2;

// The slowest refresh that succeeds must still land before the entry expires.
const _: () = assert!(REFRESH_PERIOD.as_secs() * 6 / 5 + STORE_TIMEOUT.as_secs() < ENTRY_TTL.as_secs());
// All the entries of a key must fit an answer that another Pombal peer will read.
const _: () = assert!(ENTRIES_PER_KEY_MAX * (ENTRY_BYTES_MAX + ITEM_OVERHEAD_BYTES) < CONTROL_BYTES_MAX / 2);
const _: () = assert!(2 * PING_PERIOD.as_secs() < READ_TIMEOUT.as_secs());
const _: () = assert!(FRAME_BYTES_MAX < OUTBOX_BYTES_MAX && PENDING_LINK_BYTES_MAX < OUTBOX_BYTES_MAX);
