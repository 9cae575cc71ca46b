//! One prefix of one bucket: its requests, each counted and with a time limit, and its keys.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutResult, path::Path};
use pombal_proto::{
    archive::FORMAT,
    memory::{Memory, Share},
};
use prost::Message;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    connect::{BucketSettings, BucketUrl},
    error::BucketError,
    seal::Keys,
};

/// For an answer to begin, and for its next bytes. It outlasts the client's own retries.
const SILENCE_MAX: Duration = Duration::from_secs(15);
/// A write gets more time for its bytes, as on a slow line.
const WRITTEN_BYTES_PER_SECOND_MIN: u64 = 128 << 10;
const OBJECT_BYTES_MAX: usize = 8 << 20;
/// About what the HTTP client buffers for one answer that nobody reads.
const OPEN_ANSWER_BYTES: usize = 512 << 10;
const DELETES_AT_ONCE: usize = 16;

pub(super) type Body = BoxStream<'static, Result<Bytes, BucketError>>;

pub struct Bucket {
    pub url: BucketUrl,
    store: Arc<dyn ObjectStore>,
    pub(super) keys: Keys,
    /// The bucket that the provider is moving from. It is only ever read.
    pub(super) previous: Option<Arc<Bucket>>,
    /// An object is closed before it has more than this.
    pub object_bytes: usize,
    /// One permit a byte.
    pub(super) uploads: Arc<Semaphore>,
    /// One for each answer that is kept open for a reader.
    pub(super) open_answers: Arc<Semaphore>,
}

impl Bucket {
    /// `secret` is the provider's key. This dials nothing.
    pub fn new(settings: &BucketSettings, secret: &[u8], memory: Memory) -> Result<Bucket, BucketError> {
        let unusable = |cause: object_store::Error| BucketError::Unusable {
            url: settings.url.to_string(),
            cause: cause.to_string().replace('\n', " "),
        };
        Ok(Bucket {
            url: settings.url.clone(),
            store: settings.connect().map_err(unusable)?,
            keys: Keys::derive(secret),
            previous: None,
            object_bytes: OBJECT_BYTES_MAX.min(memory.of(Share::Uploads) / 2),
            uploads: Arc::new(Semaphore::new(memory.of(Share::Uploads))),
            open_answers: Arc::new(Semaphore::new(memory.of(Share::ColdReads) / OPEN_ANSWER_BYTES)),
        })
    }

    pub fn moving_from(self, previous: Option<Bucket>) -> Bucket {
        Bucket { previous: previous.map(Arc::new), ..self }
    }

    pub fn previous(&self) -> Option<&Arc<Bucket>> {
        self.previous.as_ref()
    }

    async fn request<T>(
        &self,
        kind: &'static str,
        name: &str,
        limit: Duration,
        call: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T, BucketError> {
        metrics::counter!("pombal_bucket_requests_total", "kind" => kind).increment(1);
        settle(&self.url.to_string(), name, limit, call).await
    }

    /// Each item has the time limit to itself.
    fn items<T: Send + 'static>(
        &self,
        name: &str,
        items: BoxStream<'static, object_store::Result<T>>,
    ) -> BoxStream<'static, Result<T, BucketError>> {
        let next = async |(mut items, url, name): (BoxStream<'static, _>, String, String)| {
            let item = settle(&url, &name, SILENCE_MAX, items.try_next()).await?;
            Ok(item.map(|item| (item, (items, url, name))))
        };
        stream::try_unfold((items, self.url.to_string(), name.to_owned()), next).boxed()
    }

    pub(super) fn damaged(&self, name: &str) -> BucketError {
        metrics::counter!("pombal_bucket_failures_total").increment(1);
        BucketError::Damaged { url: self.url.to_string(), name: name.to_owned() }
    }

    pub(super) fn check_format(&self, format: u32) -> Result<(), BucketError> {
        if format > FORMAT { Err(BucketError::NewerFormat { url: self.url.to_string(), format }) } else { Ok(()) }
    }

    /// Never in several parts: those of an upload that is broken off would stay, unlisted, with whatever is erased later.
    pub(super) async fn put_sealed(&self, name: &str, sealed: Vec<u8>) -> Result<PutResult, BucketError> {
        let limit = SILENCE_MAX + Duration::from_secs(sealed.len() as u64 / WRITTEN_BYTES_PER_SECOND_MIN);
        self.request("put", name, limit, self.store.put(&Path::from(name), sealed.into())).await
    }

    pub(super) async fn get_with(&self, name: &str, options: GetOptions) -> Result<Body, BucketError> {
        let answer = self.request("get", name, SILENCE_MAX, self.store.get_opts(&Path::from(name), options)).await?;
        Ok(self.items(name, answer.into_stream()))
    }

    pub(super) async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Body, BucketError> {
        self.get_with(name, GetOptions { range: Some(range.into()), ..GetOptions::default() }).await
    }

    pub(super) async fn get_sealed(&self, name: &str) -> Result<Vec<u8>, BucketError> {
        let mut body = self.get_with(name, GetOptions::default()).await?;
        let mut sealed = Vec::new();
        while let Some(bytes) = body.try_next().await? {
            sealed.extend_from_slice(&bytes);
        }
        Ok(sealed)
    }

    /// As one encrypted block.
    pub async fn put(&self, name: &str, plain: &[u8]) -> Result<(), BucketError> {
        let mut sealed = Vec::new();
        self.keys.of(name).seal(plain, &[], &mut sealed);
        self.put_sealed(name, sealed).await.map(drop)
    }

    pub async fn get(&self, name: &str) -> Result<Bytes, BucketError> {
        self.keys.of(name).open(self.get_sealed(name).await?, &[]).ok_or_else(|| self.damaged(name))
    }

    pub(super) async fn get_message<T: Message + Default>(&self, name: &str) -> Result<T, BucketError> {
        T::decode(self.get(name).await?).map_err(|_| self.damaged(name))
    }

    /// The full names of all that lies under `folder`, in no set order.
    pub fn list(&self, folder: &str) -> BoxStream<'static, Result<String, BucketError>> {
        // A folder is made when it is first written to, so a disk that is not mounted would pass for an empty prefix.
        if self.url.folder().is_some_and(|folder| folder.parent().is_some_and(|parent| !parent.exists())) {
            return stream::iter([Err(BucketError::NoSuchBucket { url: self.url.to_string() })]).boxed();
        }
        metrics::counter!("pombal_bucket_requests_total", "kind" => "list").increment(1);
        self.items(folder, self.store.list(Some(&Path::from(folder)))).map_ok(|it| it.location.to_string()).boxed()
    }

    /// What is not there counts as deleted.
    pub async fn delete(&self, names: Vec<String>) -> Result<(), BucketError> {
        let delete = |name: String| async move {
            match self.request("delete", &name, SILENCE_MAX, self.store.delete(&Path::from(name.as_str()))).await {
                Err(BucketError::Missing { .. }) => Ok(()),
                outcome => outcome,
            }
        };
        stream::iter(names).map(delete).buffer_unordered(DELETES_AT_ONCE).try_collect().await
    }
}

async fn settle<T>(
    url: &str,
    name: &str,
    limit: Duration,
    call: impl Future<Output = object_store::Result<T>>,
) -> Result<T, BucketError> {
    let error = match timeout(limit, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(error)) => BucketError::classify(url, name, &error),
        Err(_) => {
            BucketError::Unreachable { url: url.into(), cause: format!("nothing came for {} s", limit.as_secs()) }
        }
    };
    if !matches!(error, BucketError::Missing { .. }) {
        metrics::counter!("pombal_bucket_failures_total").increment(1);
    }
    Err(error)
}
