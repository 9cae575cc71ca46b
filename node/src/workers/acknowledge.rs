//! Tells a client that waits in `addToStorageNode` that a publisher can now find us in a partition.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use pombal_chain::assignments_stream;
use pombal_overlay::Overlay;
use pombal_proto::{Draft, SigningKey, StreamPart};
use tokio::time::{Instant, timeout_at};

use crate::clock;

/// A client waits 30 s for its acknowledgements, so a later one would reach nobody.
const CLIENT_WAIT: Duration = Duration::from_secs(30);
/// Enough for any one stream's partitions to wait side by side.
const AT_ONCE: usize = 128;

pub struct Acknowledger {
    /// Where clients listen. Every member is always there.
    pub assignments_part: StreamPart,
    overlay: Overlay,
    key: Arc<SigningKey>,
    /// Each with the time at which its client gives up. The newest come first: nobody waits for the thousands that a search
    /// has just found.
    waiting: VecDeque<(StreamPart, Instant)>,
    under_way: FuturesUnordered<BoxFuture<'static, ()>>,
}

impl Acknowledger {
    pub fn new(overlay: Overlay, key: SigningKey) -> Acknowledger {
        let assignments_part = assignments_stream(key.address()).part(0);
        overlay.join(assignments_part.clone());
        Acknowledger {
            assignments_part,
            overlay,
            key: Arc::new(key),
            waiting: VecDeque::new(),
            under_way: FuturesUnordered::new(),
        }
    }

    pub fn add(&mut self, parts: Vec<StreamPart>) {
        let deadline = Instant::now() + CLIENT_WAIT;
        parts.into_iter().for_each(|part| self.waiting.push_front((part, deadline)));
    }

    pub fn keep_only(&mut self, is_assigned: impl Fn(&StreamPart) -> bool) {
        self.waiting.retain(|(part, _)| is_assigned(part));
    }

    /// Resolves when one acknowledgement has been sent or given up, and never while there is none. It is safe to cancel.
    pub async fn send_next(&mut self) {
        while self.under_way.len() < AT_ONCE
            && let Some((part, deadline)) = self.waiting.pop_front()
        {
            if deadline <= Instant::now() {
                // The rest are older still.
                self.waiting = VecDeque::new();
                break;
            }
            self.under_way.push(self.acknowledge(part, deadline).boxed());
        }
        if self.under_way.next().await.is_none() {
            std::future::pending().await
        }
    }

    /// Does not wait for a partition that this member has left to others: they have claimed it.
    fn acknowledge(&self, part: StreamPart, deadline: Instant) -> impl Future<Output = ()> + use<> {
        let (overlay, key, assignments_part) = (self.overlay.clone(), self.key.clone(), self.assignments_part.clone());
        async move {
            if timeout_at(deadline, overlay.joined(&part)).await.is_err() {
                return;
            }
            let content = serde_json::json!({ "streamPart": part.to_string() }).to_string();
            let message = json_draft(assignments_part.clone(), content).sign(&key);
            // The client subscribes just before its transaction, and may link to us only after the other members have this.
            if let Err(cause) = overlay.publish_retained(&assignments_part, message) {
                tracing::warn!(part = ?part.to_string(), "cannot acknowledge an assignment: {cause}");
            }
        }
    }
}

/// A JSON message dated now.
pub fn json_draft(part: StreamPart, content: String) -> Draft {
    Draft::json(part, clock::now_millis(), rand::random(), content)
}
