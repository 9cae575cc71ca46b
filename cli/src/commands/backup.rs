//! `backup` and `restore`.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use clap::Args;
use pombal_cluster::{BackupDir, BackupReport, KeepPolicy, Restored};
use pombal_node::{clock, config::Config};
use pombal_proto::archive::BackupManifest;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::terminal::{confirm, is_attended, remark, say};

#[derive(Args)]
pub struct Backup {
    /// A new or empty folder, or one that holds earlier backups
    dir: PathBuf,
    /// Make no backup, but read those in the folder through. This needs no settings and no cluster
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

#[derive(Args)]
pub struct Restore {
    /// A folder of backups
    dir: PathBuf,
    /// Which one, as `pombal backup --check` lists them [default: the newest]
    #[arg(long, value_name = "NAME")]
    backup: Option<String>,
    /// Also apply the erasures and blocks in this export, or in this stopped member's data folder; may be repeated
    #[arg(long, value_name = "PATH")]
    erasures: Vec<PathBuf>,
    /// Do not ask first. It asks only on a terminal
    #[arg(long)]
    yes: bool,
}

fn describe(name: &str, manifest: &BackupManifest) -> (String, Value) {
    let bytes = manifest.files.iter().map(|file| file.bytes).sum();
    let index = manifest.log_index;
    let object = json!({ "name": name, "bytes": bytes, "log_index": index, "taken_at": manifest.taken_at });
    (format!("{name}  {} at log index {index} of cluster {:016x}", ByteSize(bytes), manifest.cluster_id), object)
}

impl Backup {
    pub async fn run(self, settings: &Path) -> anyhow::Result<()> {
        if self.check {
            return block_in_place(|| self.check());
        }
        let config = Config::load(settings)?;
        let now = SystemTime::now();
        let operator = config.operator()?;
        let backups = BackupDir::create(&self.dir)?;
        let name = humantime::format_rfc3339_millis(now).to_string().replace(':', "");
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
        if self.json { say(object) } else { say(format!("{text}, of which {} was new", ByteSize(bytes_copied))) }
    }

    fn check(&self) -> anyhow::Result<()> {
        let backups = BackupDir::open(&self.dir)?;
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
                say(text)?;
            }
        }
        if self.json {
            say(json!({ "backups": objects }))?;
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

impl Restore {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let backups = BackupDir::open(&self.dir)?;
        let manifests: Vec<_> = backups.names()?.iter().flat_map(|name| backups.manifest(name)).collect();
        let is_succeeded = |id: &u64| manifests.iter().any(|it| it.predecessors.contains(id));
        let clusters: HashSet<_> = manifests.iter().map(|it| it.cluster_id).filter(|id| !is_succeeded(id)).collect();
        ensure!(
            clusters.len() < 2 || self.backup.is_some(),
            "{:?} has backups of several clusters; choose from `pombal backup --check`, and pass --backup NAME",
            self.dir
        );
        let chosen =
            backups.names()?.into_iter().rfind(|name| self.backup.as_ref().is_none_or(|wanted| wanted == name));
        let name =
            chosen.ok_or_else(|| anyhow!("{:?} has no such backup; `pombal backup --check` lists them", self.dir))?;
        if let Ok(operator) = config.operator()
            && let Ok(status) = operator.status().await
        {
            ensure!(
                status.leader.is_none(),
                "the cluster is running; to replace one member, start it with an empty folder"
            );
        }
        let provider = config.read_key()?.address();
        let restore = block_in_place(|| {
            pombal_cluster::Restore::prepare(backups, &name, &self.erasures, &config.data_dir, provider)
        })?;
        remark(format!(
            "This makes a new cluster in {:?} from {}.",
            config.data_dir,
            describe(&name, &restore.manifest).0
        ));
        restore.damaged.iter().for_each(|problem| remark(format!("warning: {problem}")));
        let known_until =
            humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(restore.known_until));
        remark(format!(
            "Later writes are lost. Erasures and blocks are known until {known_until}: messages that were erased after that \
             come back, unless you name a newer export or a surviving data folder with --erasures."
        ));
        // It removes nothing, since it takes only an empty folder. So a script need not say --yes.
        confirm("restore", self.yes || !is_attended())?;
        let address = config.cluster.as_ref().map(|cluster| cluster.advertise.clone()).unwrap_or_default();
        let Restored { cluster_id, erased_rows, blocked } = restore.run(address).await?;
        say(format!("Erased {erased_rows} of the backup's rows, and applied {} later blocks.", blocked.len()))?;
        say(format!("This member is now cluster {cluster_id}. Start it, and then any others."))
    }
}
