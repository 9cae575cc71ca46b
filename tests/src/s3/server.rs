//! MinIO, on loopback.

use std::path::Path;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt, aws::AmazonS3Builder, prefix::PrefixStore};
use tokio::process::Command;

use crate::{
    Member, Provider, eventually, free_address,
    process::{Process, command},
};

const ACCESS_KEY: &str = "tester";
const SECRET_KEY: &str = "not-a-real-secret";
/// It exists from the start.
const BUCKET: &str = "pombal";

pub struct S3 {
    pub address: String,
    _process: Process,
}

/// One prefix of the server's bucket, reached directly.
pub struct Prefix {
    pub url: String,
    store: Box<dyn ObjectStore>,
}

impl S3 {
    pub async fn start(folder: &Path) -> S3 {
        let (address, data) = (free_address(), folder.join(format!("s3-{:x}", rand::random::<u32>())));
        let mut minio = command("minio");
        minio.arg("server").arg(&data).args(["--address", &address, "--quiet"]).env("HOME", folder);
        minio.envs([("MINIO_ROOT_USER", ACCESS_KEY), ("MINIO_ROOT_PASSWORD", SECRET_KEY)]);
        // The last lets it use the disk that the system is on, and keeps its buffers small.
        minio.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")]);
        let s3 = S3 { _process: Process::spawn(minio, &data.with_extension("log")), address };
        eventually("MinIO makes a bucket", async || s3.put_setting(BUCKET, "").await).await;
        s3
    }

    async fn put_setting(&self, path: &str, body: &str) -> anyhow::Result<()> {
        let mut curl = Command::from(command("curl"));
        curl.args(["-fsS", "-X", "PUT", "--aws-sigv4", "aws:amz:us-east-1:s3", "-d", body]);
        curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-H", "content-type: application/xml"]);
        curl.args(["--user", &format!("{ACCESS_KEY}:{SECRET_KEY}"), &format!("http://{}/{path}", self.address)]);
        let output = curl.output().await?;
        crate::holds!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr))
    }

    pub async fn create_versioned_bucket(&self, name: &str) {
        let enabled = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        self.put_setting(name, "").await.expect("cannot make the bucket");
        self.put_setting(&format!("{name}?versioning="), enabled).await.expect("cannot turn versioning on");
    }

    pub fn prefix(&self, name: &str) -> Prefix {
        Prefix::at(&self.address, name)
    }
}

impl Prefix {
    /// `address` is that of the server, or of a front.
    pub fn at(address: &str, name: &str) -> Prefix {
        #[expect(deprecated, reason = "it is the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = AmazonS3Builder::new().with_endpoint(format!("http://{address}")).with_allow_http(true);
        let builder =
            builder.with_bucket_name(BUCKET).with_access_key_id(ACCESS_KEY).with_secret_access_key(SECRET_KEY);
        let store = PrefixStore::new(builder.build().expect("the settings are valid"), name);
        Prefix { url: format!("s3://{BUCKET}/{name}"), store: Box::new(store) }
    }

    /// From the member's next start. `address` is that of the server, or of a front.
    pub fn give_to_member(&self, member: &mut Member, address: &str, cold_after: &str) {
        member.set("POMBAL_BUCKET__URL", &self.url);
        member.set("POMBAL_BUCKET__ENDPOINT", &format!("http://{address}"));
        member.set("POMBAL_BUCKET__COLD_AFTER", cold_after);
        member.set("AWS_ACCESS_KEY_ID", ACCESS_KEY);
        member.set("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
    }

    pub fn give_to(&self, provider: &mut Provider, address: &str, cold_after: &str) {
        provider.members.iter_mut().for_each(|member| self.give_to_member(member, address, cold_after));
    }

    /// The names under `folder`, sorted, with their sizes.
    pub async fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let listed = self.store.list(Some(&folder.into())).map_ok(|it| (it.location.to_string(), it.size));
        let mut names: Vec<_> = listed.try_collect().await.expect("cannot list the bucket");
        names.sort();
        names
    }

    pub async fn bytes(&self, folder: &str) -> u64 {
        self.list(folder).await.iter().map(|(_, bytes)| bytes).sum()
    }

    /// `None` if it has been deleted.
    pub async fn get(&self, name: &str) -> Option<Bytes> {
        match async { self.store.get(&name.into()).await?.bytes().await }.await {
            Err(object_store::Error::NotFound { .. }) => None,
            bytes => Some(bytes.expect("cannot read from the bucket")),
        }
    }

    /// Reads it, and keeps none of it.
    pub async fn drain(&self, name: &str) {
        let body = self.store.get(&name.into()).await.expect("cannot read from the bucket").into_stream();
        body.try_for_each(async |_| Ok(())).await.expect("cannot read from the bucket");
    }

    pub async fn put(&self, name: &str, bytes: impl Into<Bytes>) {
        self.store.put(&name.into(), bytes.into().into()).await.expect("cannot write to the bucket");
    }

    pub async fn delete(&self, name: &str) {
        self.store.delete(&name.into()).await.expect("cannot delete from the bucket");
    }
}
