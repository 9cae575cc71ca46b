//! `backup` and `restore`.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use clap::Args;
use pombal_cluster::{BackupDir, BackupReport};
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
        block_in_place(|| backups.prune(self.keep.get(), &name))?;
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
        let clusters: HashSet<_> =
            backups.names()?.iter().flat_map(|name| backups.manifest(name)).map(|it| it.cluster_id).collect();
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
        remark(format!(
            "This makes a new cluster in {:?} from {}.",
            config.data_dir,
            describe(&name, &backups.manifest(&name)?).0
        ));
        remark("Later writes are lost, and messages that were erased later come back.");
        // It removes nothing, since it takes only an empty folder. So a script need not say --yes.
        confirm("restore", self.yes || !is_attended())?;
        let address = config.cluster.as_ref().map(|cluster| cluster.advertise.clone()).unwrap_or_default();
        let id =
            pombal_cluster::restore(backups, name, &config.data_dir, config.read_key()?.address(), address).await?;
        say(format!("This member is now cluster {id}. Start it, and start any others with empty folders."))
    }
}
