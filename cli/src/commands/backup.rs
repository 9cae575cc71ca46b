//! `backup`.

use std::{collections::HashSet, num::NonZeroUsize, path::Path, time::SystemTime};

use anyhow::ensure;
use bytesize::ByteSize;
use clap::Args;
use pombal_cluster::{BackupReport, KeepPolicy};
use pombal_node::{clock, config::Config};
use pombal_proto::archive::BackupManifest;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{audit::Reason, backup_place::BackupPlace};
use crate::terminal::{remark, say, say_json, tell, tell_json};

#[derive(Args)]
pub struct Backup {
    /// A new or empty folder, or one that holds earlier backups; or the URL of such a folder in a bucket
    dir: BackupPlace,
    /// Make no backup, but read those in the folder through. This needs no cluster, and settings only for a URL
    #[arg(long)]
    check: bool,
    /// How many backups of this cluster the folder keeps
    #[arg(long, value_name = "N", default_value = "7", conflicts_with = "check")]
    keep: NonZeroUsize,
    /// How long other clusters' backups stay in the folder, from this cluster's first backup there
    #[arg(long, value_name = "TIME", default_value = "30d", conflicts_with = "check")]
    keep_other: humantime::Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn describe(name: &str, manifest: &BackupManifest) -> (String, Value) {
    let bytes = manifest.files.iter().map(|file| file.bytes).sum();
    let index = manifest.log_index;
    let object = json!({ "name": name, "bytes": bytes, "log_index": index, "taken_at": manifest.taken_at });
    (format!("{name}  {} at log index {index} of cluster {:016x}", ByteSize(bytes), manifest.cluster_id), object)
}

impl Backup {
    pub async fn run(self, settings: &Path) -> anyhow::Result<()> {
        if self.check {
            return block_in_place(|| self.check(settings));
        }
        let config = Config::load(settings)?;
        let now = SystemTime::now();
        let operator = config.operator()?;
        let backups = block_in_place(|| self.dir.create(&config))?;
        let name = humantime::format_rfc3339_millis(now).to_string().replace(':', "");
        Reason::default().record(&operator, "backup", &format!("{name} in {}", self.dir)).await?;
        let BackupReport { manifest, bytes_copied } =
            operator.back_up(&backups, &name, config.read_key()?.address(), clock::millis(now)).await?;
        let keep = KeepPolicy { count: self.keep.get(), others_for: self.keep_other.into() };
        let others = block_in_place(|| backups.prune(keep, &name))?;
        if !others.removed.is_empty() {
            remark(format!("Removed the backups of an earlier cluster: {}.", others.removed.join(", ")));
        }
        if let Some(newest) = others.kept.iter().max() {
            remark(format!(
                "The folder has backups of another cluster, the newest being {newest}. They are removed {} after this \
                 cluster's first backup here.",
                self.keep_other
            ));
        }
        let (text, mut object) = describe(&name, &manifest);
        object["bytes_copied"] = bytes_copied.into();
        if self.json { say_json(&object) } else { say(format!("{text}, of which {} was new", ByteSize(bytes_copied))) }
    }

    fn check(&self, settings: &Path) -> anyhow::Result<()> {
        let backups = self.dir.open(|| Config::load(settings))?;
        let mut checked = HashSet::new();
        let mut objects = Vec::new();
        let mut faults = Vec::new();
        for name in backups.names()? {
            let (text, object) = match backups.check(&name, &mut checked) {
                Ok(manifest) => describe(&name, &manifest),
                Err(fault) => {
                    faults.push(fault.to_string());
                    (format!("{name}  unusable: {fault}"), json!({ "name": name, "error": fault.to_string() }))
                }
            };
            objects.push(object);
            if !self.json {
                tell(text)?;
            }
        }
        if self.json {
            tell_json(&json!({ "backups": objects }))?;
        }
        ensure!(
            faults.is_empty(),
            "{} of {} backups cannot be restored: {}; make a new one",
            faults.len(),
            objects.len(),
            faults[0]
        );
        Ok(())
    }
}
