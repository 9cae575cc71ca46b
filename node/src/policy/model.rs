//! What a provider knows of Pombo's streams.

pub use pombal_client::format::streams::{Base, Role};
use pombal_proto::{Address, archive::StreamFacts};

/// How many of a partition's newest rows the apps may ask for when they open a channel or an inbox. Pieces of images and of
/// snapshots are among them, so those stay on the members, and opening never waits for the bucket.
pub fn rows_read_on_opening(stream: &str, partition: u32) -> usize {
    if Role::of(stream).is_some() && partition < 3 { 300 } else { 0 }
}

/// The contract that guards a stream: its own, or that of the stream it links to.
pub fn gate_of(facts: &StreamFacts) -> Option<Address> {
    Address::try_from(&facts.gate[..]).ok()
}
