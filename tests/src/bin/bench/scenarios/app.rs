//! Requests as the apps make them, over connections that are kept for the next.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, Request};
use pombal_tests::{
    Http, PATIENCE, Provider, Testbed, data_path,
    pombo::{Channel, Kind, Role},
    publisher::Note,
    signed::Envelope,
};
use tokio::sync::Semaphore;

use crate::client::{Connection, get};

const CONNECTIONS_MAX: usize = 256;

pub struct App<'a> {
    http: &'a Http,
    urls: Vec<&'a str>,
    idle: [RefCell<Vec<Connection>>; 3],
    places: Semaphore,
    turn: Cell<usize>,
}

impl<'a> App<'a> {
    pub fn new(testbed: &'a Testbed, provider: &'a Provider) -> App<'a> {
        App {
            http: &testbed.http,
            urls: provider.urls(),
            idle: Default::default(),
            places: Semaphore::new(CONNECTIONS_MAX),
            turn: 0.into(),
        }
    }

    pub async fn send(&self, request: Request<Bytes>, take: impl FnMut(Bytes)) {
        let (_place, member) = (self.places.acquire().await, self.turn.replace(self.turn.get() + 1) % 3);
        let mut connection = loop {
            let kept = self.idle[member].borrow_mut().pop();
            match kept {
                Some(connection) if connection.is_closed() => {}
                Some(connection) => break connection,
                None => break Connection::open(self.http, self.urls[member]).await,
            }
        };
        connection.send(request, take).await.expect("a request failed");
        self.idle[member].borrow_mut().push(connection);
    }

    /// Returns the length of the answer that was asked for.
    pub async fn read(&self, channel: &Channel, role: Role, partition: u32, query: String) -> usize {
        let stream = channel.stream(role);
        let one = async |query: &str| {
            let (mut request, mut length) = (get(&data_path(&stream, partition, query)), 0);
            if channel.kind == Kind::Inbox || (channel.is_gated() && role != Role::Admin) {
                *request.method_mut() = Method::OPTIONS;
                self.send(request, drop).await;
                request = Envelope::new(&channel.owner.signing_key()).read(&stream, partition, query);
            }
            self.send(request, |piece| length += piece.len()).await;
            length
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
        let (query, mut length) =
            (format!("range?fromTimestamp={timestamp}&toTimestamp={timestamp}&format=metadata"), 0);
        self.send(get(&data_path(stream, *partition, &query)), |piece| length += piece.len()).await;
        length > "[]".len()
    }

    pub async fn wait_until_visible(&self, note: &Note, pause: Duration) {
        let start = Instant::now();
        loop {
            tokio::time::sleep(pause).await;
            if self.is_visible(note).await {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "a message is lost");
        }
    }
}
