//! What peers of the Streamr Network say to each other, apart from the stream messages themselves.

/// Connections, calls, routing and shared storage.
#[allow(clippy::large_enum_variant)]
pub mod dht {
    include!(concat!(env!("OUT_DIR"), "/streamr.dht.rs"));
}

/// Links between the members of one stream partition.
pub mod delivery {
    include!(concat!(env!("OUT_DIR"), "/streamr.delivery.rs"));
}
