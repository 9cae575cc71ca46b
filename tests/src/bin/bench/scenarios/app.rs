//! Requests as the apps make them, over connections that are kept for the next.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, StatusCode};
use pombal_tests::{
    Http, Provider, TIMEOUT, Testbed, data_path,
    pombo::{Channel, Kind, Role},
    publisher::Note,
    signed::Envelope,
};
use tokio::sync::Semaphore;

use crate::client::{Connection, get};

const CONNECTIONS_PER_MEMBER: usize = 128;

/// The connections to one member.
///
/// A request waits for one of them, and does not open another. Real users shake hands on their own devices, but here
/// the load's one thread would do it for all, and so turn a short delay into a long one.
struct Pool {
    url: String,
    /// Used in turn, so that none is closed for being idle.
    idle: RefCell<VecDeque<Connection>>,
    places: Semaphore,
}

pub struct App<'a> {
    http: &'a Http,
    pools: Vec<Pool>,
    turn: Cell<usize>,
    /// While members are being stopped, a read that fails is tried on the next. Otherwise it ends the benchmark.
    pub rotates: bool,
    /// Answers of 4xx meanwhile, which the apps take as final.
    pub refusals: Cell<usize>,
}

impl<'a> App<'a> {
    pub fn new(testbed: &'a Testbed, provider: &Provider) -> App<'a> {
        let pool = |url: &str| Pool {
            url: url.to_owned(),
            idle: RefCell::default(),
            places: Semaphore::new(CONNECTIONS_PER_MEMBER),
        };
        App {
            http: &testbed.http,
            pools: provider.urls().into_iter().map(pool).collect(),
            turn: 0.into(),
            rotates: false,
            refusals: 0.into(),
        }
    }

    /// As apps that have been open for a while. Hundreds of handshakes at once would measure the load generator.
    pub async fn connect(&self) {
        for Pool { url, idle, .. } in &self.pools {
            idle.replace(Connection::many(self.http, url, CONNECTIONS_PER_MEMBER).await.into());
        }
    }

    pub async fn send(&self, request: Request<Bytes>, take: impl FnMut(Bytes)) {
        self.try_send(request, take).await.expect("a request failed");
    }

    /// Returns the length of the answer.
    async fn fetch(&self, request: impl Fn() -> Request<Bytes>) -> usize {
        let start = Instant::now();
        loop {
            let mut length = 0;
            let Err(cause) = self.try_send(request(), |piece| length += piece.len()).await else { return length };
            assert!(self.rotates && start.elapsed() < TIMEOUT, "a request failed: {cause:#}");
            self.refusals.update(|it| it + usize::from(cause.downcast_ref().is_some_and(StatusCode::is_client_error)));
        }
    }

    async fn try_send(&self, request: Request<Bytes>, take: impl FnMut(Bytes)) -> anyhow::Result<()> {
        let pool = &self.pools[self.turn.replace(self.turn.get() + 1) % self.pools.len()];
        let _place = pool.places.acquire().await;
        let mut connection = loop {
            let kept = pool.idle.borrow_mut().pop_front();
            match kept {
                Some(connection) if connection.is_closed() => {}
                Some(connection) => break connection,
                None => break Connection::try_open(self.http, &pool.url).await?,
            }
        };
        connection.send(request, take).await?;
        pool.idle.borrow_mut().push_back(connection);
        Ok(())
    }

    /// Returns the length of the answer that was asked for.
    pub async fn read(&self, channel: &Channel, role: Role, partition: u32, query: String) -> usize {
        let stream = channel.stream(role);
        let one = async |query: &str| {
            let path = data_path(&stream, partition, query);
            if channel.kind != Kind::Inbox && (!channel.is_gated() || role == Role::Admin) {
                return self.fetch(|| get(&path)).await;
            }
            self.fetch(|| Request::options(&path).body(Bytes::new()).expect("the path is valid")).await;
            self.fetch(|| Envelope::new(&channel.owner.signing_key()).read(&stream, partition, query)).await
        };
        let twin = format!("{}&format=metadata", query.trim_end_matches("&format=raw"));
        tokio::join!(one(&query), one(&twin)).0
    }

    pub async fn first_byte(&self, channel: &Channel) -> Duration {
        let (start, mut first) = (Instant::now(), None);
        let request = get(&data_path(&channel.stream(Role::Messages), 0, "from?fromTimestamp=0&format=raw"));
        self.send(request, |_| _ = first.get_or_insert_with(|| start.elapsed())).await;
        first.expect("the history is empty")
    }

    /// For a public stream.
    pub async fn is_visible(&self, Note { stream, partition, timestamp, .. }: &Note) -> bool {
        let query = format!("range?fromTimestamp={timestamp}&toTimestamp={timestamp}&format=metadata");
        self.fetch(|| get(&data_path(stream, *partition, &query))).await > "[]".len()
    }

    pub async fn wait_until_visible(&self, note: &Note, pause: Duration) {
        let start = Instant::now();
        loop {
            tokio::time::sleep(pause).await;
            if self.is_visible(note).await {
                return;
            }
            assert!(start.elapsed() < TIMEOUT, "a message is lost");
        }
    }
}
