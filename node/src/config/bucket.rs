//! The `[bucket]` section.

use std::{path::Path, sync::Arc, time::Duration};

use pombal_client::HttpUrl;
use pombal_cluster::{BucketSettings, BucketUrl};
use pombal_proto::{SigningKey, memory::Memory};

use super::source::Source;

/// The credentials of the bucket that is being left may differ, so its variables can be given under this prefix.
const MOVE_FROM_VARIABLES: &str = "MOVE_FROM_";

pub struct Bucket {
    pub place: BucketSettings,
    /// `None` keeps every payload on the members too.
    pub cold_after: Option<Duration>,
    pub move_from: Option<BucketSettings>,
}

impl Bucket {
    pub(super) fn from_source(source: &Source, data_dir: &Path) -> anyhow::Result<Bucket> {
        let url: BucketUrl = source.required("bucket.url")?;
        if url.folder().is_some() && BucketUrl::of_folder(data_dir).is_some_and(|data_dir| data_dir.overlaps(&url)) {
            return Err(
                source.error("bucket.url", "and data_dir lie within each other; put the bucket on another disk")
            );
        }
        let endpoint = |key| anyhow::Ok(source.get(key)?.map(|HttpUrl(url)| url));
        let place = BucketSettings { url, endpoint: endpoint("bucket.endpoint")?, variable_prefix: "" };
        let old_endpoint = endpoint("bucket.move_from_endpoint")?;
        let move_from = source.get("bucket.move_from")?.map(|url| BucketSettings {
            url,
            endpoint: old_endpoint.or(place.endpoint.clone()),
            variable_prefix: MOVE_FROM_VARIABLES,
        });
        if move_from.as_ref().is_some_and(|old| old.endpoint == place.endpoint && old.url.overlaps(&place.url)) {
            return Err(source.error("bucket.move_from", "and bucket.url lie within each other; name two places"));
        }
        let cold_after = match source.get::<String>("bucket.cold_after")? {
            None => Some(Duration::from_secs(86_400)),
            Some(word) if word.eq_ignore_ascii_case("never") => None,
            Some(_) => Some(source.required::<humantime::Duration>("bucket.cold_after")?.into()),
        };
        Ok(Bucket { place, cold_after, move_from })
    }

    /// This dials nothing. The encryption goes by the provider's key, which unlike `cluster.secret_file` never changes.
    pub fn open(&self, key: &SigningKey, memory: Memory) -> anyhow::Result<Arc<pombal_cluster::Bucket>> {
        let open = |place| pombal_cluster::Bucket::new(place, &key.secret_bytes(), memory);
        Ok(Arc::new(open(&self.place)?.moving_from(self.move_from.as_ref().map(open).transpose()?)))
    }
}
