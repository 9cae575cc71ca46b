//! Keeps the overlay in exactly the partitions that are assigned to us, and acknowledges each new one.

use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use pombal_overlay::Overlay;
use pombal_proto::{Draft, SigningKey, StreamPart, wire::ContentType};
use tokio::time::timeout;

use crate::{
    chain::assignments_stream,
    clock,
    streams::{Known, Streams},
};

/// Enough for any one stream's partitions to wait side by side.
const ACKNOWLEDGEMENTS_AT_ONCE: usize = 128;
/// A client waits 30 s for its acknowledgements, so a later one would reach nobody.
const JOIN_PATIENCE: Duration = Duration::from_secs(30);

fn assigned_parts(known: &Known) -> HashSet<StreamPart> {
    let assigned = known.iter().filter(|(_, facts)| facts.assigned);
    assigned.flat_map(|(id, facts)| (0..facts.partitions).map(|partition| id.part(partition))).collect()
}

/// Joins what is known already at once, and returns the task that follows changes.
pub fn start(streams: &Streams, overlay: Overlay, key: SigningKey) -> impl Future<Output = ()> + use<> {
    let outlet = assignments_stream(key.address()).part(0);
    overlay.join(outlet.clone());
    let mut changes = streams.subscribe();
    // These were acknowledged before the restart.
    let mut joined = assigned_parts(&changes.borrow_and_update());
    joined.iter().for_each(|part| overlay.join(part.clone()));

    async move {
        let mut unacknowledged = VecDeque::new();
        let mut acknowledging = FuturesUnordered::new();
        loop {
            while acknowledging.len() < ACKNOWLEDGEMENTS_AT_ONCE
                && let Some(part) = unacknowledged.pop_front()
            {
                acknowledging.push(acknowledge(&overlay, &key, &outlet, part));
            }
            tokio::select! {
                Some(()) = acknowledging.next() => {}
                Ok(()) = changes.changed() => {
                    let wanted = assigned_parts(&changes.borrow_and_update());
                    joined.difference(&wanted).filter(|part| **part != outlet).for_each(|part| overlay.leave(part));
                    unacknowledged.retain(|part| wanted.contains(part));
                    for part in wanted.difference(&joined) {
                        overlay.join(part.clone());
                        unacknowledged.push_back(part.clone());
                        if part.partition == 0 {
                            tracing::info!(stream = ?part.stream.as_str(), "storing a stream");
                        }
                    }
                    joined = wanted;
                }
                else => return,
            }
        }
    }
}

/// Tells a client that waits in `addToStorageNode` that a publisher can now find us in this partition.
async fn acknowledge(overlay: &Overlay, key: &SigningKey, outlet: &StreamPart, part: StreamPart) {
    if timeout(JOIN_PATIENCE, overlay.joined(&part)).await.is_err() {
        return;
    }
    let content = serde_json::json!({ "streamPart": part.to_string() }).to_string();
    // The client subscribes just before its transaction, and may link to us only after our fellow members have this.
    if let Err(cause) = overlay.post_notice(outlet, lone_message(outlet.clone(), content).sign(key)) {
        tracing::warn!(part = ?part.to_string(), "cannot acknowledge an assignment: {cause}");
    }
}

/// A JSON message dated now. It has a chain of its own, since relays drop what looks old within a chain.
pub fn lone_message(part: StreamPart, content: String) -> Draft {
    Draft {
        part,
        timestamp: clock::now_millis(),
        sequence: 0,
        chain_id: hex::encode(rand::random::<[u8; 10]>()),
        content_type: ContentType::Json,
        content: content.into(),
    }
}
