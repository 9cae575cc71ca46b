//! Publishing, and finding out whether it worked. The overlay acknowledges nothing, so a provider has to be asked.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use futures::{
    FutureExt,
    future::{select_ok, try_join_all},
};
use parking_lot::Mutex;
use pombal_proto::{Draft, SigningKey, StreamPart};
use tokio::time::{sleep, timeout};

use super::{
    connection::{JOIN_TIMEOUT, NO_NEIGHBOR, Network},
    peer::Joined,
    providers::Provider,
};
use crate::{Error, window::Window};

/// Browsers reach each other over WebRTC, which may not carry more.
const CONTENT_BYTES_MAX: usize = 240 << 10;
const STORED_TIMEOUT: Duration = Duration::from_secs(45);
/// For a row that we may not read, and which counts as sent without a provider's word.
const UNREADABLE_TIMEOUT: Duration = Duration::from_secs(10);
const RESEND_INTERVAL: Duration = Duration::from_secs(4);
const FIRST_POLL: Duration = Duration::from_millis(20);
const POLL_MAX: Duration = Duration::from_secs(2);
const ROWS_OF_ONE_MILLISECOND_MAX: usize = 1000;

/// How far a message is known to have got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Delivery {
    /// A provider has it.
    Stored,
    /// It has gone to a neighbour. The stream has no provider, or none that would tell.
    Relayed,
}

/// Which providers have to have the rows.
pub enum Audience {
    /// Any one of the stream's.
    AnyProvider,
    Each(Vec<Provider>),
}

/// How a provider shows that it has a row.
#[derive(Clone, Copy)]
pub enum Proof<'a> {
    /// It serves it, to this account if the stream is private.
    ReadBack(Option<&'a SigningKey>),
    /// It tells the row's publisher so, if it has that feature.
    AskAsPublisher,
}

struct Outgoing {
    key: SigningKey,
    timestamp: i64,
    bytes: Bytes,
}

struct Publication<'a> {
    part: &'a StreamPart,
    rows: Vec<Outgoing>,
    proof: Proof<'a>,
    /// Why the last question to a provider failed.
    last_failure: Mutex<Option<Error>>,
}

impl Network {
    /// Each row is the key that signs it, and its JSON.
    pub async fn publish(
        &self,
        part: &StreamPart,
        rows: Vec<(SigningKey, String)>,
        audience: Audience,
        proof: Proof<'_>,
    ) -> anyhow::Result<Delivery> {
        for (_, content) in &rows {
            let bytes = content.len();
            ensure!(
                bytes <= CONTENT_BYTES_MAX,
                "the message takes {bytes} bytes, over the limit of {CONTENT_BYTES_MAX}"
            );
        }
        let joined = self.peer().join_to_publish(part);
        let (providers, needs_all) = match audience {
            Audience::Each(providers) => (providers, true),
            Audience::AnyProvider => {
                // This fails if none of them could be asked afterwards.
                self.endpoints(&part.stream).await?;
                (self.providers(&part.stream).await?, false)
            }
        };
        let found = timeout(JOIN_TIMEOUT, joined.find_neighbor()).await;
        ensure!(found.is_ok(), "nothing was sent to {}: {NO_NEIGHBOR}", part.stream);

        let sign = |(key, content): (SigningKey, String)| {
            let timestamp = self.next_timestamp();
            let bytes = Draft::json(part.clone(), timestamp, rand::random(), content).sign(&key);
            Outgoing { key, timestamp: timestamp.cast_signed(), bytes }
        };
        let publication =
            Publication { part, rows: rows.into_iter().map(sign).collect(), proof, last_failure: None.into() };
        timeout(JOIN_TIMEOUT, publication.send(&joined)).await.context("the neighbours take no messages")??;
        if providers.is_empty() {
            return Ok(Delivery::Relayed);
        }
        tokio::select! {
            delivery = publication.confirm(&providers, needs_all) => delivery,
            Err(error) = publication.keep_sending(&joined) => Err(error),
        }
    }
}

impl Publication<'_> {
    async fn send(&self, joined: &Joined) -> anyhow::Result<()> {
        for row in &self.rows {
            joined.send(&row.bytes).await?;
        }
        Ok(())
    }

    /// A provider that was not listed at our search cannot dial us. The bytes stay the same, so nobody shows a message twice.
    async fn keep_sending(&self, joined: &Joined) -> anyhow::Result<Infallible> {
        loop {
            sleep(RESEND_INTERVAL).await;
            joined.search_again();
            joined.find_neighbor().await;
            self.send(joined).await?;
        }
    }

    async fn confirm(&self, providers: &[Provider], needs_all: bool) -> anyhow::Result<Delivery> {
        let each: Vec<_> = providers.iter().map(|provider| self.until_held_by(provider).boxed()).collect();
        let held =
            async { if needs_all { try_join_all(each).await.map(drop) } else { select_ok(each).await.map(drop) } };
        let is_unreadable = matches!(self.proof, Proof::AskAsPublisher);
        let cause = match timeout(if is_unreadable { UNREADABLE_TIMEOUT } else { STORED_TIMEOUT }, held).await {
            Ok(Ok(())) => return Ok(Delivery::Stored),
            _ if is_unreadable => return Ok(Delivery::Relayed),
            Ok(Err(refusal)) => anyhow!(refusal),
            Err(_) => match self.last_failure.lock().take() {
                Some(failure) => anyhow!(failure),
                None => anyhow!("it may be over its quota or block this stream, or this machine's clock may be wrong"),
            },
        };
        bail!("the message went out to {}, but a provider does not show that it has it: {cause}", self.part.stream)
    }

    async fn until_held_by(&self, provider: &Provider) -> Result<(), Error> {
        let mut pause = FIRST_POLL;
        sleep(pause).await;
        for row in &self.rows {
            loop {
                match self.is_held_by(provider, row).await {
                    Ok(true) => break,
                    Ok(false) => *self.last_failure.lock() = None,
                    Err(failure @ Error::NoAnswer(_)) if matches!(self.proof, Proof::ReadBack(_)) => {
                        *self.last_failure.lock() = Some(failure);
                    }
                    Err(failure) => return Err(failure),
                }
                sleep(pause).await;
                pause = POLL_MAX.min(pause * 3 / 2);
            }
        }
        Ok(())
    }

    async fn is_held_by(&self, provider: &Provider, row: &Outgoing) -> Result<bool, Error> {
        let mut rotation = provider.endpoints.rotation().await;
        match self.proof {
            Proof::ReadBack(key) => {
                let (part, at) = (self.part.clone(), row.timestamp);
                let window = Window { part, from: at, to: Some(at), count: ROWS_OF_ONE_MILLISECOND_MAX };
                // Other nodes encode a message anew, so its bytes may differ.
                Ok(rotation.newest(&window, key).await?.lines.iter().any(|line| line.publisher == row.key.address().0))
            }
            Proof::AskAsPublisher => {
                Ok(rotation.post_targets("stored", self.part, &[(row.timestamp, 0)], &row.key).await? == ["present"])
            }
        }
    }
}
