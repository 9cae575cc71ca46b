//! From a URL and the environment to one of `object_store`'s clients. Nothing is dialled here.

use std::{fmt, path::PathBuf, str::FromStr, sync::Arc, time::Duration};

use object_store::{
    BackoffConfig, ClientConfigKey, ObjectStore, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    azure::{AzureConfigKey, MicrosoftAzureBuilder},
    gcp::{GoogleCloudStorageBuilder, GoogleConfigKey},
    local::LocalFileSystem,
    path::Path,
    prefix::PrefixStore,
};
use url::Url;

/// Work that fails for longer than this is taken up again by its worker, or by the client that asked.
const RETRY: RetryConfig = RetryConfig {
    backoff: BackoffConfig { init_backoff: Duration::from_millis(25), max_backoff: Duration::from_secs(1), base: 2.0 },
    max_retries: 6,
    retry_timeout: Duration::from_secs(10),
};

/// `s3://`, `gs://` or `az://` with a bucket and a prefix, or `file://` with a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl(Url);

#[derive(Clone, Debug)]
pub struct BucketSettings {
    pub url: BucketUrl,
    pub endpoint: Option<Url>,
    /// Variables that begin with this count as if they did not, and go before the usual ones.
    pub variable_prefix: &'static str,
}

impl FromStr for BucketUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<BucketUrl, &'static str> {
        let mut url = Url::parse(text).map_err(|_| "it is not a URL")?;
        match (url.scheme(), url.host_str()) {
            ("file", Some(_)) => return Err("a folder's URL begins with three slashes"),
            ("s3" | "gs" | "az", None) => return Err("it names no bucket"),
            ("s3" | "gs" | "az" | "file", _) => {}
            _ => return Err("it begins with none of s3://, gs://, az:// and file://"),
        }
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err("it has more than a bucket and a prefix, and credentials belong in the environment");
        }
        let path = url.path().trim_end_matches('/').to_owned();
        url.set_path(&path);
        Path::from_url_path(url.path()).map_err(|_| "its prefix has an empty or unusable part")?;
        Ok(BucketUrl(url))
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl BucketUrl {
    pub fn of_folder(folder: &std::path::Path) -> Option<BucketUrl> {
        Url::from_file_path(std::path::absolute(folder).ok()?).ok().map(BucketUrl)
    }

    pub fn scheme(&self) -> &str {
        self.0.scheme()
    }

    /// `None` unless it is a `file://` URL.
    pub fn folder(&self) -> Option<PathBuf> {
        self.0.to_file_path().ok().filter(|_| self.0.scheme() == "file")
    }

    /// Whether one of the two lies within the other.
    pub fn overlaps(&self, other: &BucketUrl) -> bool {
        let [ours, theirs] = [self, other].map(|url| format!("{url}/"));
        ours.starts_with(&theirs) || theirs.starts_with(&ours)
    }
}

impl BucketSettings {
    /// Each cloud's own variables that begin with `family`, and then the overriding ones.
    fn variables<Key: FromStr>(&self, family: &str) -> Vec<(Key, String)> {
        let all =
            || std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let overriding =
            all().filter_map(|(name, value)| Some((name.strip_prefix(self.variable_prefix)?.into(), value)));
        let ours = all().chain(overriding).filter(|(name, value)| name.starts_with(family) && !value.trim().is_empty());
        // A secret that was made from a file often ends in a line break.
        ours.filter_map(|(name, value)| Some((name.to_lowercase().parse().ok()?, value.trim().to_owned()))).collect()
    }

    fn client_options(&self) -> Vec<(ClientConfigKey, String)> {
        let mut options = vec![(ClientConfigKey::Timeout, "10m".to_owned())];
        if self.endpoint.as_ref().is_some_and(|endpoint| endpoint.scheme() == "http") {
            options.push((ClientConfigKey::AllowHttp, "true".to_owned()));
        }
        options
    }

    pub(super) fn connect(&self) -> object_store::Result<Arc<dyn ObjectStore>> {
        #[expect(deprecated, reason = "the other provider needs cmake, and would be a second one")]
        let provider = rustls::crypto::ring::default_provider();
        // Its HTTP client takes the default. This fails only if there is one already.
        let _ = provider.install_default();
        let url = &self.url.0;
        let endpoint = self.endpoint.as_ref().map(|endpoint| endpoint.as_str().trim_end_matches('/').to_owned());
        let client = self.client_options().into_iter();
        let store: Box<dyn ObjectStore> = match url.scheme() {
            "s3" => {
                let mut options = self.variables("AWS_");
                options.extend(client.map(|(key, value)| (AmazonS3ConfigKey::Client(key), value)));
                options.extend(endpoint.map(|endpoint| (AmazonS3ConfigKey::S3Endpoint, endpoint)));
                // Not every S3 service deletes in bulk, and a single delete is free where a bulk one is billed.
                let builder =
                    AmazonS3Builder::new().with_url(url.as_str()).with_retry(RETRY).with_disable_bulk_delete(true);
                Box::new(options.into_iter().fold(builder, |it, (key, value)| it.with_config(key, value)).build()?)
            }
            "gs" => {
                let mut options = self.variables("GOOGLE_");
                options.extend(client.map(|(key, value)| (GoogleConfigKey::Client(key), value)));
                options.extend(endpoint.map(|endpoint| (GoogleConfigKey::BaseUrl, endpoint)));
                let builder = GoogleCloudStorageBuilder::new().with_url(url.as_str()).with_retry(RETRY);
                Box::new(options.into_iter().fold(builder, |it, (key, value)| it.with_config(key, value)).build()?)
            }
            "az" => {
                let mut options = self.variables("AZURE_");
                options.extend(client.map(|(key, value)| (AzureConfigKey::Client(key), value)));
                options.extend(endpoint.map(|endpoint| (AzureConfigKey::Endpoint, endpoint)));
                let builder = MicrosoftAzureBuilder::new().with_url(url.as_str()).with_retry(RETRY);
                Box::new(options.into_iter().fold(builder, |it, (key, value)| it.with_config(key, value)).build()?)
            }
            _ => Box::new(LocalFileSystem::new().with_fsync(true)),
        };
        Ok(Arc::new(PrefixStore::new(store, Path::from_url_path(url.path())?)))
    }
}

#[test]
fn a_url_has_one_spelling_and_no_secret() {
    let parse = |text: &str| text.parse::<BucketUrl>().map(|url| url.to_string());
    assert_eq!(parse("S3://name/a/b/").unwrap(), "s3://name/a/b");
    assert_eq!(parse("gs://name/").unwrap(), "gs://name");
    assert_eq!(parse("file:///mnt/cold/").unwrap(), "file:///mnt/cold");
    for bad in ["name/prefix", "https://host/name", "s3:///a", "s3://key:secret@name", "s3://name/a//b", "file://cold"]
    {
        assert!(parse(bad).is_err(), "{bad}");
    }
    let [one, within, beside] = ["s3://n/a", "s3://n/a/b", "s3://n/ab"].map(|text| text.parse::<BucketUrl>().unwrap());
    assert!(one.overlaps(&within) && within.overlaps(&one) && !one.overlaps(&beside));
}
