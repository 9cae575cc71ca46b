//! A storage node that misbehaves when it is asked for history.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream, stream::BoxStream};
use http::{Request, Response, StatusCode, header};
use http_body_util::StreamBody;
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use pombal_proto::Message;
use serde_json::json;
use tokio::{net::TcpListener, sync::watch, task::JoinSet, time::sleep};

use crate::{free_port, publisher::now};

type Body = StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>;

#[derive(Clone)]
pub enum Misdeed {
    /// It sends the headers, and nothing more.
    Stalls,
    /// No answer ever ends.
    Endless,
    /// Every answer is a page of forgeries, dated just after the start of the question.
    Forges(fn(&str, u64) -> Bytes),
    /// These rows, whatever is asked for.
    Serves(Vec<Bytes>),
    /// To this URL.
    Redirects(String),
    /// A gigabyte of zeros, compressed.
    Bomb,
    /// It has these messages, in order. A question that starts before the time is not answered until the flag is raised.
    Delays(Vec<Bytes>, u64, watch::Receiver<bool>),
}

pub struct BadSource {
    pub url: String,
    /// For rows, and not for capabilities or totals.
    requests: Arc<AtomicU64>,
    _server: JoinSet<()>,
}

impl BadSource {
    pub async fn start(misdeed: Misdeed) -> BadSource {
        let port = free_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("cannot listen");
        let requests = Arc::new(AtomicU64::new(0));
        let (mut server, counter) = (JoinSet::new(), requests.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let (misdeed, counter) = (misdeed.clone(), counter.clone());
                let service = service_fn(move |request| answer(request, misdeed.clone(), counter.clone()));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        BadSource { url: format!("http://127.0.0.1:{port}"), requests, _server: server }
    }

    pub fn requests(&self) -> u64 {
        self.requests.load(Ordering::Relaxed)
    }
}

fn body(pieces: impl futures::Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(pieces.map(|piece| Ok(Frame::data(piece))).boxed())
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    body(stream::iter([bytes.into()]))
}

fn framed(message: &[u8]) -> Bytes {
    [&(message.len() as u32).to_be_bytes(), message].concat().into()
}

fn timestamp(message: &Bytes) -> u64 {
    Message::parse(message.clone()).expect("it is a message").timestamp
}

async fn answer(request: Request<Incoming>, misdeed: Misdeed, counter: Arc<AtomicU64>) -> http::Result<Response<Body>> {
    let response = Response::builder();
    let segments: Vec<_> = request.uri().path().split('/').collect();
    let stream = match (&segments[..], &misdeed) {
        (["", "capabilities"], _) => return response.body(whole(json!({ "name": "pombal" }).to_string())),
        (["", "streams", _, "metadata", ..], _) => {
            let (first, last) = match &misdeed {
                Misdeed::Delays(messages, ..) => (timestamp(&messages[0]), timestamp(&messages[messages.len() - 1])),
                _ => (1, now()),
            };
            // So much that it is asked for a little at a time.
            let totals =
                json!({ "totalBytes": 1 << 26, "totalMessages": 1, "firstMessage": first, "lastMessage": last });
            return response.body(whole(totals.to_string()));
        }
        (["", "streams", stream, ..], _) => percent_encoding::percent_decode_str(stream).decode_utf8_lossy(),
        _ => return response.status(StatusCode::NOT_FOUND).body(whole("")),
    };
    counter.fetch_add(1, Ordering::Relaxed);
    let query = request.uri().query().unwrap_or_default();
    let number = |name| query.split('&').find_map(|it| it.strip_prefix(name)?.parse().ok()).unwrap_or(0u64);
    let (from, to) = (number("fromTimestamp="), number("toTimestamp="));
    match misdeed {
        Misdeed::Stalls => response.body(body(stream::pending())),
        Misdeed::Endless => response.body(body(stream::repeat(framed(&[0xff; 60_000])))),
        Misdeed::Forges(forge) => {
            let stream = stream.into_owned();
            response.body(body(stream::iter(from + 1..).map(move |at| framed(&forge(&stream, at)))))
        }
        Misdeed::Serves(rows) => response.body(body(stream::iter(rows).map(|row| framed(&row)))),
        Misdeed::Redirects(url) => response.status(StatusCode::FOUND).header(header::LOCATION, url).body(whole("")),
        Misdeed::Bomb => {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&vec![0; 1 << 20]).expect("it writes to memory");
            let member = Bytes::from(encoder.finish().expect("it writes to memory"));
            response.header(header::CONTENT_ENCODING, "gzip").body(body(stream::repeat(member).take(1024)))
        }
        Misdeed::Delays(_, _, _) if query.contains("metadata") => {
            response.status(StatusCode::BAD_REQUEST).body(whole(""))
        }
        Misdeed::Delays(messages, before, mut flag) => {
            let wanted = messages.iter().filter(|message| (from..=to).contains(&timestamp(message)));
            let rows = Bytes::from(wanted.map(|message| framed(message)).collect::<Vec<_>>().concat());
            // Empty frames keep the transfer from counting as silent.
            let waiting = stream::unfold((), move |()| {
                let is_held = from < before && !*flag.borrow_and_update();
                async move {
                    sleep(Duration::from_millis(if is_held { 100 } else { 0 })).await;
                    is_held.then(|| (framed(&[]), ()))
                }
            });
            response.body(body(stream::iter([rows]).chain(waiting)))
        }
    }
}
