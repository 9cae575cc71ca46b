//! Stands before the S3 server: counts requests, behaves as a distant or troubled service does, and holds a chosen one.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::{net::TcpListener, sync::oneshot, task::JoinSet, time::sleep};

use super::S3;
use crate::free_address;

type Body = UnsyncBoxBody<Bytes, io::Error>;

/// The shares are of the requests that each can happen to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Manners {
    pub delay: Duration,
    /// Answered with 503 SlowDown.
    pub throttles: f64,
    /// The body of an object ends halfway.
    pub cuts: f64,
    /// A write or a delete is done, and the connection closes before its answer.
    pub loses_replies: f64,
}

impl Manners {
    pub const ROUGH: Manners =
        Manners { delay: Duration::from_millis(5), throttles: 0.1, cuts: 0.1, loses_replies: 0.1 };
    pub const AWAY: Manners = Manners { delay: Duration::ZERO, throttles: 1.0, cuts: 0.0, loses_replies: 0.0 };
}

#[derive(Clone, Debug)]
pub struct Call {
    pub method: Method,
    /// With the bucket and the prefix. A listing has only the bucket.
    pub path: String,
}

impl Call {
    pub fn is_write(&self) -> bool {
        !matches!(self.method, Method::GET | Method::HEAD)
    }
}

/// Where a request is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Before the server, which never gets it.
    Before,
    /// Before the server, which gets it once it is let go.
    Late,
    /// After the server has done it.
    After,
}

/// A request that is being held. Its caller gets no answer.
pub struct Held {
    _release: oneshot::Sender<()>,
}

struct Trap {
    method: Method,
    folder: &'static str,
    moment: Moment,
    sprung: oneshot::Sender<Held>,
}

struct State {
    manners: Manners,
    rng: StdRng,
    calls: Vec<Call>,
    trap: Option<Trap>,
}

#[derive(Clone)]
struct Relay {
    server: String,
    client: Client<HttpConnector, Full<Bytes>>,
    state: Arc<Mutex<State>>,
}

pub struct Front {
    pub address: String,
    state: Arc<Mutex<State>>,
    _listener: JoinSet<()>,
}

impl Front {
    pub async fn start(s3: &S3, manners: Manners, seed: u64) -> Front {
        let address = free_address();
        let listener = TcpListener::bind(&address).await.expect("cannot listen");
        let state =
            Arc::new(Mutex::new(State { manners, rng: StdRng::seed_from_u64(seed), calls: Vec::new(), trap: None }));
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client = Client::builder(TokioExecutor::new()).build(connector);
        let relay = Relay { server: s3.address.clone(), client, state: state.clone() };
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (relay, _) = (relay.clone(), socket.set_nodelay(true));
                // Spawned, so that a request goes on when its caller dies.
                let answer = move |request| {
                    let relaying = tokio::spawn(relay.clone().answer(request));
                    async { relaying.await? }
                };
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service_fn(answer)));
            }
        });
        Front { address, state, _listener: task }
    }

    pub fn behave(&self, manners: Manners) {
        self.state.lock().unwrap().manners = manners;
    }

    /// Those since the last call.
    pub fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.state.lock().unwrap().calls)
    }

    /// Holds the next request with this method whose path has `folder` in it, and resolves once it does.
    pub fn trap(&self, method: Method, folder: &'static str, moment: Moment) -> oneshot::Receiver<Held> {
        let (sprung, held) = oneshot::channel();
        self.state.lock().unwrap().trap = Some(Trap { method, folder, moment, sprung });
        held
    }
}

impl Trap {
    async fn hold(self) {
        let (release, released) = oneshot::channel();
        let _ = self.sprung.send(Held { _release: release });
        let _ = released.await;
    }
}

impl Relay {
    async fn answer(self, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let call = Call { method: head.method.clone(), path: head.uri.path().to_owned() };
        let (delay, [is_throttled, is_cut, is_lost], mut trap) = {
            let state = &mut *self.state.lock().unwrap();
            state.calls.push(call.clone());
            let Manners { delay, throttles, cuts, loses_replies } = state.manners;
            let trap = state.trap.take_if(|trap| trap.method == call.method && call.path.contains(trap.folder));
            (delay, [throttles, cuts, loses_replies].map(|share| state.rng.random_bool(share)), trap)
        };
        let is_trapped = trap.is_some();
        let hang_up = || Err(io::ErrorKind::ConnectionReset.into());
        if !delay.is_zero() {
            sleep(delay).await;
        }
        if let Some(trap) = trap.take_if(|trap| trap.moment != Moment::After) {
            let moment = trap.moment;
            trap.hold().await;
            if moment == Moment::Before {
                return hang_up();
            }
        } else if is_throttled && !is_trapped {
            let body = Full::from("<Error><Code>SlowDown</Code></Error>").map_err(io::Error::other).boxed_unsync();
            return Ok(Response::builder().status(StatusCode::SERVICE_UNAVAILABLE).body(body).unwrap());
        }
        // The Host header stays, since it is signed.
        head.uri = format!("http://{}{}", self.server, head.uri).parse().map_err(io::Error::other)?;
        let response = self.client.request(Request::from_parts(head, body.into())).await.map_err(io::Error::other)?;
        if let Some(trap) = trap {
            trap.hold().await;
        }
        if is_trapped || (is_lost && call.is_write()) {
            return hang_up();
        }
        let (head, body) = response.into_parts();
        if is_cut && head.status.is_success() && head.headers.contains_key("etag") && !call.is_write() {
            let whole = body.collect().await.map_err(io::Error::other)?.to_bytes();
            let half = stream::iter([Ok(whole.slice(..whole.len() / 2))]);
            // Once the first half has left.
            let end = stream::once(async {
                sleep(Duration::from_millis(10)).await;
                Err(io::ErrorKind::ConnectionReset.into())
            });
            return Ok(Response::from_parts(head, StreamBody::new(half.chain(end).map_ok(Frame::data)).boxed_unsync()));
        }
        Ok(Response::from_parts(head, body.map_err(io::Error::other).boxed_unsync()))
    }
}
