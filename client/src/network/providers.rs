//! A stream's providers, and the rotations over their URLs that all reads of one client share.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use pombal_proto::{Address, StreamId};
use tokio::sync::{MappedMutexGuard, MutexGuard};

use crate::{BaseUrl, Rotation, usable};

/// As in the app. After this time the chain is asked again, and a URL that was dropped gets another chance.
const LIFETIME: Duration = Duration::from_secs(600);
const ENTRIES_MAX: usize = 1024;

#[derive(Clone)]
pub struct Provider {
    pub address: Address,
    pub endpoints: Endpoints,
}

/// Some URLs that take turns. Clones share what has been learnt of their health.
#[derive(Clone)]
pub struct Endpoints {
    pub urls: Arc<[BaseUrl]>,
    pub http: reqwest::Client,
    rotation: Arc<tokio::sync::Mutex<(Instant, Rotation)>>,
}

impl Endpoints {
    /// Once all have been dropped, the next request tries them all again.
    pub async fn rotation(&self) -> MappedMutexGuard<'_, Rotation> {
        let mut current = self.rotation.lock().await;
        if current.0.elapsed() > LIFETIME || current.1.is_empty() {
            *current = (Instant::now(), Rotation::new(self.urls.to_vec(), &self.http));
        }
        MutexGuard::map(current, |(_, rotation)| rotation)
    }
}

pub struct Directory {
    http: reqwest::Client,
    allow_loopback: bool,
    by_stream: Mutex<HashMap<StreamId, (Instant, Vec<Provider>)>>,
    by_urls: Mutex<HashMap<Vec<String>, Endpoints>>,
}

fn make_room<K, V>(entries: &mut HashMap<K, V>) {
    if entries.len() >= ENTRIES_MAX {
        entries.clear();
    }
}

impl Directory {
    pub fn new(http: reqwest::Client, allow_loopback: bool) -> Directory {
        Directory { http, allow_loopback, by_stream: Mutex::default(), by_urls: Mutex::default() }
    }

    pub fn endpoints(&self, urls: Vec<BaseUrl>) -> Endpoints {
        let mut known = self.by_urls.lock();
        make_room(&mut known);
        let entry = known.entry(urls.iter().map(|url| url.as_str().to_owned()).collect());
        let endpoints = entry.or_insert_with(|| {
            let rotation = Arc::new((Instant::now(), Rotation::new(urls.clone(), &self.http)).into());
            Endpoints { urls: urls.into(), http: self.http.clone(), rotation }
        });
        endpoints.clone()
    }

    /// `urls` are as it has registered them.
    pub fn provider(&self, address: Address, urls: &[String]) -> Provider {
        Provider { address, endpoints: self.endpoints(usable(urls, self.allow_loopback)) }
    }

    pub fn recall(&self, stream: &StreamId) -> Option<Vec<Provider>> {
        self.by_stream
            .lock()
            .get(stream)
            .filter(|(at, _)| at.elapsed() < LIFETIME)
            .map(|(_, providers)| providers.clone())
    }

    /// That there is none is not remembered, since an RPC that lags says so of every new stream.
    pub fn remember(&self, stream: &StreamId, providers: Vec<Provider>) {
        let mut known = self.by_stream.lock();
        make_room(&mut known);
        match providers.is_empty() {
            true => known.remove(stream),
            false => known.insert(stream.clone(), (Instant::now(), providers)),
        };
    }
}
