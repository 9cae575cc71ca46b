//! Bounds on what clients can make the API hold, or wait for.

use std::time::Duration;

/// The URL and headers together. The longest real URL, with an ML-DSA key as `publisherId`, has about 6 KiB.
pub const HEADER_BYTES_MAX: usize = 32 << 10;
/// hyper's own limit is higher than ours, since its refusal is bare: no CORS headers and no reason.
pub const HEADER_BUFFER_BYTES: usize = 2 * HEADER_BYTES_MAX;
pub const BODY_BYTES_MAX: u64 = 64 << 10;
/// How much of a refused body is still read and thrown away, and for how long.
pub const DISCARD_BYTES_MAX: usize = 1 << 20;
pub const DISCARD_TIMEOUT: Duration = Duration::from_secs(1);
/// A larger `count` is cut to this, as clients expect.
pub const LAST_COUNT_MAX: usize = 10_000;

/// The most that a connection's buffers hold, however much it sends: a head, and the bodies that nobody has read yet.
pub const CONNECTION_BUFFER_BYTES_MAX: usize = 2 * HEADER_BUFFER_BYTES + 2 * BODY_BYTES_MAX as usize;
/// What a request costs while it is being answered, beyond its URL and headers.
pub const REQUEST_OVERHEAD_BYTES: usize = 8 << 10;
/// How long a connection outranks newcomers after its last progress, while a request or a response is under way.
pub const BUSY_CONNECTION_WANTED_FOR: Duration = Duration::from_secs(30);
/// The same between requests. It is short, since closing such a connection fails nothing.
pub const IDLE_CONNECTION_WANTED_FOR: Duration = Duration::from_secs(5);
pub const STREAMS_PER_CONNECTION_MAX: u32 = 128;
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a Pombo client lets a paused download stand.
pub const CONNECTION_IDLE_MAX: Duration = Duration::from_secs(180);
/// A connection takes no new requests after this long, and is cut after as long again. That bounds how long a response
/// can hold its snapshot.
pub const CONNECTION_AGE_MAX: Duration = Duration::from_secs(4 * 3600);

/// While memory for pages is scarce, a connection that takes none of its pages for this long is cut.
pub const PAGE_HOLD_MAX: Duration = Duration::from_secs(2);
/// For each kind of turn.
pub const PAGE_READS_AT_ONCE: usize = 8;
/// These mostly wait.
pub const COLD_PAGE_READS_AT_ONCE: usize = 24;
/// For this long after a request for `last`, each later page of a download rests first. It outlasts the gaps that an
/// overload puts between requests, or the downloads would be let loose just then.
pub const BUSY_FOR: Duration = Duration::from_millis(200);
pub const RESTED_BYTES_PER_MILLISECOND: u32 = 384 << 10;
/// Enough to ride out an election, and less than the shortest client time-out.
pub const READ_TIMEOUT: Duration = Duration::from_secs(4);
/// Clients do not retry `purge` or `stored`, and wait 30 s for them.
pub const TARGETS_TIMEOUT: Duration = Duration::from_secs(25);
pub const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// Answers that are being sent with gzip. Each holds a compressor of about a third of a MiB, however slowly it is read.
pub const COMPRESSORS_MAX: usize = 32;
/// `purge` and `stored` requests under way, each with a body.
pub const BODIES_AT_ONCE: usize = 1024;

const _: () = assert!(TARGETS_TIMEOUT.as_secs() < BUSY_CONNECTION_WANTED_FOR.as_secs());
