//! `restore`.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{anyhow, ensure};
use clap::Args;
use pombal_cluster::{BucketRestore, Erasures, RestoreTarget, Restored};
use pombal_node::config::Config;
use tokio::task::block_in_place;

use super::{audit::Reason, backup::describe, backup_place::BackupPlace, point::time};
use crate::terminal::{confirm, is_attended, remark, say};

#[derive(Args)]
pub struct Restore {
    /// A folder of backups, or the URL of one in a bucket
    #[arg(required_unless_present = "from_bucket")]
    dir: Option<BackupPlace>,
    /// Restore the continuous backup in bucket.url, and take that bucket from the cluster that wrote it
    #[arg(long, conflicts_with_all = ["dir", "backup"])]
    from_bucket: bool,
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

impl Restore {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        if let Ok(operator) = config.operator()
            && let Ok(status) = operator.status().await
        {
            ensure!(
                status.leader.is_none(),
                "the cluster is running; to replace one member, start it with an empty folder"
            );
        }
        let key = config.read_key()?;
        let source = self.dir.as_ref().map_or("from the bucket".to_owned(), |place| format!("from {place}"));
        let target = RestoreTarget {
            data_dir: config.data_dir.clone(),
            provider: key.address(),
            address: config.cluster.as_ref().map(|cluster| cluster.advertise.clone()).unwrap_or_default(),
            bucket: config.open_bucket(&key)?,
            record: Reason::default().to_record("restore", &source),
        };
        let Restored { cluster_id, erased_rows, blocked } = match &self.dir {
            Some(place) => self.restore_backup(place, &config, target).await?,
            None => {
                let restore = BucketRestore::prepare(&self.erasures, target).await?;
                let source = format!("the bucket's backup of {}", time(restore.written_at));
                self.ask(&config, &source, &restore.erasures)?;
                restore.run().await?
            }
        };
        say(format!("Erased {erased_rows} of the backup's rows, and applied {} later blocks.", blocked.len()))?;
        say(format!("This member is now cluster {cluster_id}. Start it, and then any others."))
    }

    async fn restore_backup(
        &self,
        place: &BackupPlace,
        config: &Config,
        target: RestoreTarget,
    ) -> anyhow::Result<Restored> {
        let (name, restore) = block_in_place(|| {
            let backups = place.open(|| Ok(config))?;
            let names = backups.names()?;
            let manifests: Vec<_> = names.iter().flat_map(|name| backups.manifest(name)).collect();
            let is_succeeded = |id: &u64| manifests.iter().any(|it| it.predecessors.contains(id));
            let clusters: HashSet<_> =
                manifests.iter().map(|it| it.cluster_id).filter(|id| !is_succeeded(id)).collect();
            ensure!(
                clusters.len() < 2 || self.backup.is_some(),
                "{place} has backups of several clusters; choose from `pombal backup --check`, and pass --backup NAME"
            );
            let chosen = names.into_iter().rfind(|name| self.backup.as_ref().is_none_or(|wanted| wanted == name));
            let name =
                chosen.ok_or_else(|| anyhow!("{place} has no such backup; `pombal backup --check` lists them"))?;
            let restore = pombal_cluster::Restore::prepare(backups, &name, &self.erasures, target)?;
            anyhow::Ok((name, restore))
        })?;
        self.ask(config, &describe(&name, &restore.manifest).0, &restore.erasures)?;
        Ok(restore.run().await?)
    }

    fn ask(&self, config: &Config, source: &str, erasures: &Erasures) -> anyhow::Result<()> {
        remark(format!("This makes a new cluster in {:?} from {source}.", config.data_dir));
        erasures.damaged.iter().for_each(|problem| remark(format!("warning: {problem}")));
        remark(format!(
            "Later writes are lost. Erasures and blocks are known until {}: messages that were erased after that \
             come back, unless you name a newer export or a surviving data folder with --erasures.",
            time(erasures.known_until)
        ));
        // It removes nothing, since it takes only an empty folder. So a script need not say --yes.
        confirm("restore", self.yes || !is_attended())
    }
}
