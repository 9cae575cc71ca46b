//! Streams a scan to a client.
//!
//! A page is read only when the connection asks for more, so a slow reader holds a page or two and no thread. Neither
//! format has an end marker that clients check: a failure after the headers must break the transfer, never end it.

use std::sync::Arc;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header;
use pombal_cluster::Scan;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    error::{ApiError, storage_failed},
    format::{Encoder, Format},
    gzip::{self, Gzip},
    limits::{PAGE_READS_AT_ONCE, READ_PATIENCE},
    socket::{Claim, Signals},
};

/// What all responses together may hold.
#[derive(Clone)]
pub struct Budget {
    reads: Arc<Semaphore>,
    /// One permit a byte.
    unsent: Arc<Semaphore>,
    unsent_max: usize,
}

impl Budget {
    pub fn new(unsent_max: usize) -> Budget {
        let [reads, unsent] = [PAGE_READS_AT_ONCE, unsent_max].map(|permits| Arc::new(Semaphore::new(permits)));
        Budget { reads, unsent, unsent_max }
    }

    pub fn is_scarce(&self) -> bool {
        self.unsent.available_permits() < self.unsent_max / 4
    }
}

/// Bytes that count against the budget until the connection drops them.
struct Page {
    bytes: Vec<u8>,
    _share: OwnedSemaphorePermit,
    _claim: Claim,
}

impl AsRef<[u8]> for Page {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

struct Download {
    scan: Scan,
    encoder: Encoder,
    /// Until the first page has settled it.
    may_compress: bool,
    gzip: Option<Gzip>,
    budget: Budget,
    connection: Arc<Signals>,
}

impl Download {
    fn rest(self) -> Option<Download> {
        (!self.scan.is_finished()).then_some(self)
    }

    async fn next(mut self) -> Result<(Bytes, Download), ApiError> {
        let turn = self.budget.reads.clone().acquire_owned().await.map_err(|_| ApiError::Overloaded)?;
        let read = tokio::task::spawn_blocking(move || {
            let rows = self.scan.blocking_next_page().map_err(storage_failed)?;
            let mut bytes = self.encoder.page(&rows, self.scan.is_finished()).map_err(storage_failed)?;
            if std::mem::take(&mut self.may_compress) && gzip::is_worthwhile(&rows) {
                self.gzip = Some(Gzip::default());
            }
            if let Some(gzip) = &mut self.gzip {
                bytes = gzip.page(&bytes, self.scan.is_finished()).map_err(storage_failed)?;
            }
            Ok::<_, ApiError>((bytes, self, turn))
        });
        // The turn is held until the page is paid for, so pages outside the budget are few.
        let (bytes, download, _turn) = read.await.map_err(storage_failed)??;
        let share = download.budget.unsent.clone().acquire_many_owned(bytes.capacity() as u32).await;
        let page =
            Page { bytes, _share: share.map_err(|_| ApiError::Overloaded)?, _claim: download.connection.claim() };
        Ok((Bytes::from_owner(page), download))
    }
}

/// The first page is read before the headers are sent, so that an early failure still gets a status.
pub async fn respond(
    scan: Scan,
    format: Format,
    accepts_gzip: bool,
    budget: &Budget,
    connection: Arc<Signals>,
) -> Result<Response, ApiError> {
    let may_compress = accepts_gzip && format == Format::Object;
    let download =
        Download { scan, encoder: Encoder::new(format), may_compress, gzip: None, budget: budget.clone(), connection };
    let (first, download) = timeout(READ_PATIENCE, download.next()).await.map_err(|_| ApiError::Overloaded)??;
    let encoding = download.gzip.as_ref().map(|_| [(header::CONTENT_ENCODING, "gzip")]);
    let body = match download.rest() {
        None => Body::from(first),
        Some(rest) => {
            let later = stream::try_unfold(Some(rest), |rest| async move {
                let Some(download) = rest else { return Ok(None) };
                // A task of its own, so that a client that stops reading cannot stop it while it holds a turn.
                let (bytes, download) =
                    AbortOnDropHandle::new(tokio::spawn(download.next())).await.map_err(storage_failed)??;
                Ok(Some((bytes, download.rest())))
            });
            Body::from_stream(stream::iter([Ok::<_, ApiError>(first)]).chain(later))
        }
    };
    Ok(([(header::CONTENT_TYPE, format.content_type())], encoding, body).into_response())
}
