//! The bucket, as this machine's settings and credentials reach it.

use pombal_node::config::Config;

use super::finding::{Finding, failure, ok, warn};

pub async fn examine(config: &Config) -> Vec<Finding> {
    let Some(settings) = &config.bucket else { return Vec::new() };
    let url = &settings.place.url;
    let probe = async {
        let bucket = settings.open(&config.read_key()?, config.memory)?;
        // First, so that nothing is written among another's files.
        bucket.owners().await?;
        anyhow::Ok(bucket.probe().await?)
    };
    let finding = match probe.await {
        Ok(()) => {
            ok("bucket", format!("{url} can be written, listed, read and deleted from, and keeps no old versions"))
        }
        Err(error) => failure("bucket", error),
    };
    let moving = settings.move_from.as_ref().map(|old| {
        let cure = "once `pombal verify` passes, remove bucket.move_from, and delete what is there";
        warn("bucket", format!("{} is still read, and nothing is erased there", old.url), cure)
    });
    [finding].into_iter().chain(moving).collect()
}
