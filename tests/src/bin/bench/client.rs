//! Load: kept-alive connections over TLS, and loops that keep them busy.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderValue, Request, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::SendRequest;
use pombal_tests::Http;

use crate::samples::Samples;

pub const MIB: f64 = (1 << 20) as f64;

pub struct Connection(SendRequest<Full<Bytes>>);

pub fn get(path: &str) -> Request<Bytes> {
    Request::get(path).body(Bytes::new()).expect("the path is valid")
}

impl Connection {
    pub async fn open(http: &Http, url: &str) -> Connection {
        Connection::try_open(http, url).await.expect("cannot connect")
    }

    pub async fn try_open(http: &Http, url: &str) -> anyhow::Result<Connection> {
        http.connect(url).await.map(Connection)
    }

    pub async fn many(http: &Http, url: &str, count: usize) -> Vec<Connection> {
        join_all((0..count).map(|_| Connection::open(http, url))).await
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// Hands each piece of the body to `take`. Anything but a whole 200 is an error, which may be a [`StatusCode`].
    pub async fn send(&mut self, request: Request<Bytes>, mut take: impl FnMut(Bytes)) -> anyhow::Result<()> {
        let mut request = request.map(Full::new);
        request.headers_mut().insert(header::HOST, HeaderValue::from_static("localhost"));
        self.0.ready().await?;
        let (head, mut body) = self.0.send_request(request).await?.into_parts();
        while let Some(frame) = body.frame().await {
            take(frame?.into_data().unwrap_or_default());
        }
        anyhow::ensure!(matches!(head.status, StatusCode::OK | StatusCode::NO_CONTENT), head.status);
        Ok(())
    }

    /// The length of the body, which is thrown away.
    pub async fn drain(&mut self, request: Request<Bytes>) -> usize {
        let mut length = 0;
        self.send(request, |piece| length += piece.len()).await.expect("a request failed");
        length
    }

    pub async fn body(&mut self, request: Request<Bytes>) -> Vec<u8> {
        let mut body = Vec::new();
        self.send(request, |piece| body.extend_from_slice(&piece)).await.expect("a request failed");
        body
    }

    /// From a partition's totals, which pass the read barrier. `None` if the member is too far behind to answer.
    pub async fn rows(&mut self, totals_path: &str) -> Option<usize> {
        let mut body = Vec::new();
        self.send(get(totals_path), |piece| body.extend_from_slice(&piece)).await.ok()?;
        let totals: serde_json::Value = serde_json::from_slice(&body).expect("not JSON");
        Some(totals["totalMessages"].as_u64().expect("no count") as usize)
    }
}

/// Each worker repeats `work` for `time`. Returns how many were done a second, and how long each took.
pub async fn closed_loop<W>(workers: &mut [W], time: Duration, work: impl AsyncFn(&mut W)) -> (f64, Samples) {
    let start = Instant::now();
    let each = join_all(workers.iter_mut().map(async |worker| {
        let mut samples = Samples::default();
        while start.elapsed() < time {
            let began = Instant::now();
            work(worker).await;
            samples.record(began.elapsed(), true);
        }
        samples
    }));
    let (each, elapsed, mut all) = (each.await, start.elapsed(), Samples::default());
    each.into_iter().for_each(|samples| all.merge(samples));
    (all.count() as f64 / elapsed.as_secs_f64(), all)
}

/// Starts `work` at a fixed rate, and counts each one's time from when it was due, so that a backlog shows.
pub async fn open_loop(per_second: f64, time: Duration, work: impl AsyncFn(usize)) -> Samples {
    // Setting up thousands of timers takes a moment, which must not count against the first requests.
    let (start, mut samples) = (Instant::now() + Duration::from_millis(300), Samples::default());
    let one = async |number: usize| {
        let due = start + Duration::from_secs_f64(number as f64 / per_second);
        tokio::time::sleep_until(due.into()).await;
        work(number).await;
        due.elapsed()
    };
    let count = (per_second * time.as_secs_f64()) as usize;
    join_all((0..count).map(one)).await.into_iter().for_each(|took| samples.record(took, true));
    samples
}
