//! Streams a scan to a client.
//!
//! A page is read when the connection asks for more, or one page sooner while memory is ample. So a slow reader holds a few
//! pages and no thread. Neither format has an end marker that clients check: a failure after the headers must break the
//! transfer, never end it.

use std::sync::Arc;

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future, stream};
use http::{header, request::Parts};
use pombal_cluster::{Query, Reader, Scan, Selection};
use tokio::{task::JoinError, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Api,
    budget::{Budget, PageKind},
    error::{ApiError, bucket_failed, storage_failed},
    format::{Encoder, Format},
    gzip::{self, Gzip},
    last_cache::{Answer, CacheKey},
    limits::READ_TIMEOUT,
    socket::ConnectionState,
};

struct Download {
    scan: Scan,
    encoder: Encoder,
    /// The size of the page before, before any compression. `None` until the first has been read.
    page_bytes: Option<usize>,
    may_compress: bool,
    gzip: Option<Gzip>,
    budget: Arc<Budget>,
    connection: Arc<ConnectionState>,
}

impl Download {
    /// `None` if the page begins with a cold row, which has yet to be fetched.
    fn blocking_page(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        let rows = self.scan.blocking_next_page().map_err(storage_failed)?;
        if rows.is_empty() && self.scan.needs_bucket() {
            return Ok(None);
        }
        let bytes = self.encoder.page(&rows, self.scan.is_finished()).map_err(storage_failed)?;
        if self.page_bytes.replace(bytes.len()).is_none() && self.may_compress && gzip::is_worthwhile(&rows) {
            self.gzip = self.budget.compressor();
        }
        let Some(gzip) = &mut self.gzip else { return Ok(Some(bytes)) };
        gzip.page(&bytes, self.scan.is_finished()).map(Some).map_err(storage_failed)
    }

    async fn next(mut self, turn: PageKind) -> Result<(Bytes, Download), ApiError> {
        let budget = self.budget.clone();
        let (bytes, download, _permit) = loop {
            let permit = budget.turn(if self.scan.needs_bucket() { PageKind::Cold } else { turn }).await?;
            self.scan.fetch().await.map_err(bucket_failed)?;
            let _paced_turn = match self.page_bytes {
                Some(bytes) => budget.give_way(bytes).await,
                None => None,
            };
            let read = tokio::task::spawn_blocking(move || (self.blocking_page(), self, permit));
            let (bytes, download, permit) = read.await.map_err(storage_failed)?;
            match bytes? {
                Some(bytes) => break (bytes, download, permit),
                None => self = download,
            }
        };
        let (held, bytes) = (bytes.capacity(), Bytes::from(bytes));
        // Only now is it known to be a download. Many that begin at once would otherwise take the cores.
        if turn == PageKind::FirstOfRange && !download.scan.is_finished() {
            budget.give_way(bytes.len()).await;
        }
        Ok((budget.pay(bytes, held, &download.connection).await?, download))
    }

    fn next_later(self) -> impl Future<Output = Result<Result<(Bytes, Download), ApiError>, JoinError>> {
        let reads_ahead = self.budget.is_ample();
        // A task of its own, so that a client that stops reading cannot stop it while it holds a turn.
        let start = || AbortOnDropHandle::new(tokio::spawn(self.next(PageKind::Later)));
        if reads_ahead { start().left_future() } else { future::lazy(|_| start()).flatten().right_future() }
    }

    fn into_body(self, first: Bytes) -> Body {
        let later = stream::try_unfold(Some(self.next_later()), |next| async move {
            let Some(next) = next else { return Ok(None) };
            let (bytes, download) = next.await.map_err(storage_failed)??;
            Ok(Some((bytes, (!download.scan.is_finished()).then(|| download.next_later()))))
        });
        Body::from_stream(stream::iter([Ok::<_, ApiError>(first)]).chain(later))
    }
}

impl Api {
    /// The first page is read before the headers are sent, so that an early failure still gets a status.
    pub(super) async fn send_rows(
        &self,
        reader: Reader,
        partition: u32,
        (format, selection): (Format, Selection),
        request: &Parts,
    ) -> Result<Response, ApiError> {
        let may_compress = format == Format::Object && gzip::is_accepted(&request.headers);
        let connection = request.extensions.get().cloned().unwrap_or_default();
        let cache_key = CacheKey::of(&reader, partition, &selection, format, may_compress);
        let begin = async {
            if let Some(cache_key) = cache_key
                && let Some(Answer { body, is_gzip }) = self.last_cache.get(cache_key).await
            {
                let held = body.len();
                return Ok((Body::from(self.budget.pay(body, held, &connection).await?), is_gzip));
            }
            let turn = if matches!(selection, Selection::Last { .. }) {
                PageKind::FirstOfLast
            } else {
                PageKind::FirstOfRange
            };
            let scan = reader.scan(partition, Query { selection, with_messages: format != Format::Metadata });
            let encoder = Encoder::new(format);
            let budget = self.budget.clone();
            let download = Download { scan, encoder, page_bytes: None, may_compress, gzip: None, budget, connection };
            let (first, download) = download.next(turn).await?;
            let is_gzip = download.gzip.is_some();
            if !download.scan.is_finished() {
                return Ok((download.into_body(first), is_gzip));
            }
            if let Some(cache_key) = cache_key {
                self.last_cache.insert(cache_key, &first, is_gzip).await;
            }
            Ok::<_, ApiError>((Body::from(first), is_gzip))
        };
        let (body, is_gzip) = timeout(READ_TIMEOUT, begin).await.map_err(|_| ApiError::Overloaded)??;
        let encoding = is_gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
        Ok(([(header::CONTENT_TYPE, format.content_type())], encoding, body).into_response())
    }
}
