//! A stand-in for the storage node that a provider migrates from, which needs Cassandra and so cannot run here.
//!
//! It serves one stream's partitions as that node does, its faults included.

use std::{
    collections::HashMap,
    convert::Infallible,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};

use crate::free_port;

type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Clone, Debug)]
pub struct OldRow {
    pub timestamp: u64,
    pub sequence: u32,
    pub publisher: String,
    pub message: Bytes,
    pub stored_at: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Manners {
    /// The share of answers that end early, as if they were whole. It never strikes a partition twice running.
    pub truncates: f64,
    /// The share that break off.
    pub breaks: f64,
    /// The share that stop and never go on.
    pub stalls: f64,
    pub lacks_metadata: bool,
    pub wants_signatures: bool,
}

pub struct OldNode {
    pub url: String,
    shared: Arc<Shared>,
    _server: JoinSet<()>,
}

struct Shared {
    /// Each sorted by place.
    partitions: Vec<Vec<OldRow>>,
    /// With the partitions whose last answer was truncated.
    mood: Mutex<(Manners, StdRng, Vec<bool>)>,
    faults: AtomicU64,
}

impl OldNode {
    pub async fn start(partitions: Vec<Vec<OldRow>>) -> OldNode {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("cannot listen");
        let mood = Mutex::new((Manners::default(), StdRng::seed_from_u64(1), vec![false; partitions.len()]));
        let shared = Arc::new(Shared { partitions, mood, faults: 0.into() });
        let (mut server, served) = (JoinSet::new(), shared.clone());
        server.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (shared, _) = (served.clone(), socket.set_nodelay(true));
                let service =
                    service_fn(move |request| std::future::ready(Ok::<_, Infallible>(shared.answer(&request))));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        OldNode { url: format!("http://127.0.0.1:{port}"), shared, _server: server }
    }

    pub fn behave(&self, manners: Manners) {
        self.shared.mood.lock().expect("no holder panics").0 = manners;
    }

    pub fn partitions(&self) -> &[Vec<OldRow>] {
        &self.shared.partitions
    }

    /// Answers that it has spoiled so far.
    pub fn faults(&self) -> u64 {
        self.shared.faults.load(Ordering::Relaxed)
    }
}

fn plain(status: StatusCode, body: serde_json::Value) -> Response<Body> {
    let body = StreamBody::new(stream::iter([Ok(Frame::data(body.to_string().into()))]));
    Response::builder().status(status).body(Body::new(body)).expect("it is valid")
}

/// A bucket has this many rows.
pub const BUCKET_ROWS: usize = 97;

/// A row that closely follows the start of a bucket came from a clock that ran ahead, and lies in the bucket before.
/// So it comes early, and only if the question starts before that bucket ends.
fn in_bucket_order(rows: &[OldRow], from: (u64, u32), to: u64) -> Vec<usize> {
    let is_stray =
        |at: usize| at % BUCKET_ROWS == 1 && (1..60_000).contains(&(rows[at].timestamp - rows[at - 1].timestamp));
    let span = rows.partition_point(|row| (row.timestamp, row.sequence) < from)
        ..rows.partition_point(|row| row.timestamp <= to);
    let mut chosen: Vec<_> = span.filter(|&at| !is_stray(at) || from.0 < rows[at - 1].timestamp).collect();
    chosen.sort_by_key(|&at| if is_stray(at) { 2 * at - 2 } else { 2 * at + 1 });
    chosen
}

impl Shared {
    fn answer(self: &Arc<Self>, request: &Request<Incoming>) -> Response<Body> {
        let segments: Vec<&str> = request.uri().path().split('/').collect();
        let query: HashMap<_, _> =
            request.uri().query().unwrap_or_default().split('&').filter_map(|it| it.split_once('=')).collect();
        let number = |name| query.get(name).map_or(0, |text| text.parse::<u64>().expect("not a number"));
        let ["", "streams", _, section, "partitions", partition, ref kind @ ..] = segments[..] else {
            return plain(StatusCode::NOT_FOUND, json!({}));
        };
        let partition: usize = partition.parse().expect("not a partition");
        let (rows, is_raw) = (&self.partitions[partition], query.get("format") == Some(&"raw"));
        let (manners, rng, was_truncated) = &mut *self.mood.lock().expect("no holder panics");
        if manners.wants_signatures {
            return plain(StatusCode::UNAUTHORIZED, json!({ "error": "Signature required" }));
        } else if section == "metadata" {
            return plain(
                StatusCode::OK,
                json!({
                    "totalBytes": rows.iter().map(|row| row.message.len()).sum::<usize>(),
                    "totalMessages": rows.len(),
                    "firstMessage": rows.first().map_or(0, |row| row.timestamp),
                    "lastMessage": rows.last().map_or(0, |row| row.timestamp),
                }),
            );
        } else if manners.lacks_metadata && !is_raw {
            return plain(StatusCode::BAD_REQUEST, json!({ "error": "Query parameter \"format\" is invalid" }));
        }

        let (from, to) = ((number("fromTimestamp"), number("fromSequenceNumber") as u32), number("toTimestamp"));
        let mut chosen: Vec<usize> = match kind {
            ["last"] => (rows.len().saturating_sub(1)..rows.len()).collect(),
            _ => in_bucket_order(rows, from, to),
        };
        assert!(kind == ["last"] || from.0 < to || from.1 == 0, "the real node answers this question wrongly");
        let is_truncated = !std::mem::take(&mut was_truncated[partition]) && rng.random_bool(manners.truncates);
        let (is_broken, is_stalled) = (rng.random_bool(manners.breaks), rng.random_bool(manners.stalls));
        if (is_truncated || is_broken || is_stalled) && !chosen.is_empty() {
            chosen.truncate(rng.random_range(0..chosen.len()));
            was_truncated[partition] = is_truncated;
            self.faults.fetch_add(1, Ordering::Relaxed);
        }

        let shared = self.clone();
        let pieces = stream::iter(chosen).enumerate().map(move |(number, at)| {
            let OldRow { timestamp, sequence, publisher, message, stored_at } = &shared.partitions[partition][at];
            let comma = if number == 0 { "" } else { "," };
            match is_raw {
                true => [&(message.len() as u32).to_be_bytes()[..], message].concat(),
                false => format!(r#"{comma}{{"timestamp":{timestamp},"sequenceNumber":{sequence},"publisherId":"{publisher}","size":null,"storedAt":{stored_at}}}"#).into(),
            }
        });
        let bracket = |text: &str| stream::iter((!is_raw).then(|| Ok(Vec::from(text))));
        let ending = match (is_broken, is_stalled) {
            (true, _) => stream::iter([Err(io::Error::other("cut"))]).boxed(),
            (_, true) => stream::pending().boxed(),
            _ => bracket("]").boxed(),
        };
        let body = bracket("[").chain(pieces.chunks(16).map(|pieces| Ok(pieces.concat()))).chain(ending);
        Response::new(Body::new(StreamBody::new(body.map(|piece| piece.map(|bytes| Frame::data(bytes.into()))))))
    }
}
