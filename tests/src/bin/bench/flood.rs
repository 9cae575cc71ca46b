//! Publishes as fast as a follower comes to serve the messages.

use std::time::{Duration, Instant};

use bytes::Bytes;
use pombal_tests::{Journal, TIMEOUT, stream_path};
use tokio::time::sleep;

use crate::client::Connection;

/// Each look passes the read barrier, which etcd's puts do not pay for. A window lasts several times as long.
const POLL: Duration = Duration::from_millis(10);

/// Sends for `time`, or until the messages run out, with at most `in_flight` of them not readable yet. Returns how many
/// became readable in a second.
pub async fn flood(
    journal: &Journal,
    reader: &mut Connection,
    messages: &[Bytes],
    in_flight: usize,
    time: Duration,
) -> f64 {
    let Journal { stream, publisher, .. } = journal;
    let totals = stream_path(stream, "metadata", 0);
    let before = reader.rows(&totals).await.expect("the member does not answer");
    let (start, mut sent, mut readable) = (Instant::now(), 0, 0);
    while readable < sent || (sent < messages.len() && start.elapsed() < time) {
        while sent < messages.len().min(readable + in_flight) && start.elapsed() < time {
            assert!(publisher.send_now(stream, 0, messages[sent].clone()), "the publisher is congested");
            sent += 1;
        }
        sleep(POLL).await;
        readable = reader.rows(&totals).await.map_or(readable, |rows| rows - before);
        assert!(start.elapsed() < time + TIMEOUT, "{} messages are lost", sent - readable);
    }
    readable as f64 / start.elapsed().as_secs_f64()
}
