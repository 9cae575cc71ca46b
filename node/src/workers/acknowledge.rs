//! Tells a client that waits in `addToStorageNode` that a publisher can now find us in a partition.

use std::time::Duration;

use pombal_chain::assignments_stream;
use pombal_overlay::Overlay;
use pombal_proto::{Draft, SigningKey, StreamPart};
use tokio::time::timeout;

use crate::clock;

/// A client waits 30 s for its acknowledgements, so a later one would reach nobody.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Acknowledger {
    /// Where clients listen. Every member is always there.
    pub outlet: StreamPart,
    overlay: Overlay,
    key: SigningKey,
}

impl Acknowledger {
    pub fn new(overlay: Overlay, key: SigningKey) -> Acknowledger {
        let outlet = assignments_stream(key.address()).part(0);
        overlay.join(outlet.clone());
        Acknowledger { outlet, overlay, key }
    }

    /// Does not wait for a partition that this member has left to others: they have claimed it.
    pub async fn acknowledge(&self, part: StreamPart) {
        if timeout(JOIN_TIMEOUT, self.overlay.joined(&part)).await.is_err() {
            return;
        }
        let content = serde_json::json!({ "streamPart": part.to_string() }).to_string();
        let message = lone_message(self.outlet.clone(), content).sign(&self.key);
        // The client subscribes just before its transaction, and may link to us only after the other members have this.
        if let Err(cause) = self.overlay.publish_retained(&self.outlet, message) {
            tracing::warn!(part = ?part.to_string(), "cannot acknowledge an assignment: {cause}");
        }
    }
}

/// A JSON message dated now.
pub fn lone_message(part: StreamPart, content: String) -> Draft {
    Draft::json(part, clock::now_millis(), rand::random(), content)
}
