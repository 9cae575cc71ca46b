//! Pombal's promises, checked on the real binary with the real contracts and the unmodified SDK.
//!
//! One test binary, because each takes long to link.

mod admission;
mod assignment;
mod backup;
mod browser;
mod client;
mod crashes;
mod damage;
mod doctor;
mod erasure;
mod files;
mod import;
mod listeners;
mod membership;
mod nonces;
mod observability;
mod openapi;
mod outage;
mod quorum;
mod quotas;
mod reading;
mod retention;
mod rights;
mod scrubbing;
mod takedown;

use bytes::Bytes;
use pombal_tests::{Client, Published};
use serde_json::json;

fn bytes_of<'a>(messages: impl IntoIterator<Item = &'a Published>) -> Vec<Bytes> {
    messages.into_iter().map(Published::bytes).collect()
}

/// Publishes in partition 0, in one chain.
async fn publish_many(publisher: &Client, stream: &str, count: usize) -> Vec<Published> {
    let mut messages = Vec::new();
    for number in 0..count {
        messages.push(publisher.publish(stream, 0, json!({ "number": number })).await);
    }
    messages
}
