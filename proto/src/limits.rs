//! Limits on what arrives from outside. Each is above what clients really send.

/// One WebSocket frame of the overlay. Stock nodes close a connection that carries more.
pub const FRAME_BYTES_MAX: usize = 1 << 20;

/// One encoded stream message. It has to fit a frame; Pombo's largest are 240 KiB.
pub const MESSAGE_BYTES_MAX: usize = FRAME_BYTES_MAX;

/// Streamr's index ignores longer ids, so no client can find such a stream.
pub const STREAM_ID_BYTES_MAX: usize = 1000;

/// The SDK's chain ids have 20 characters, but an application may choose its own.
pub const CHAIN_ID_BYTES_MAX: usize = 1024;

/// No signature covers a key id, so a relay could otherwise pad a message with one. The SDK's have about 45 characters.
pub const KEY_ID_BYTES_MAX: usize = 256;

/// Partitions of one stream.
pub const PARTITIONS_MAX: u32 = 100;

/// JavaScript clients cannot decode a larger timestamp, so one such row would break their whole page.
pub const TIMESTAMP_MAX: i64 = (1 << 53) - 1;

/// September 2001. A digit moved out of a timestamp leaves the signature valid and makes a copy that is older than this,
/// which no tombstone would catch.
pub const TIMESTAMP_MIN: u64 = 1_000_000_000_000;
/// What a tombstone counts as in a quota: about what it takes on disk.
pub const TOMBSTONE_BYTES: u64 = 100;
