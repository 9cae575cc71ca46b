//! The rules that this member goes by, from its own settings and those that the other voters have declared.
//! [`crate::policy::settings`] says how they are combined.

use std::{sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use pombal_cluster::{Catalog, Cluster, Role, Status};
use pombal_proto::archive::MemberSettings;

use crate::{
    config::Config,
    policy::{
        quota::agreed_reserve,
        settings::{Rules, differences, is_same_chain},
    },
};

const CHAIN_CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct AgreedSettings {
    cluster: Cluster,
    own: Arc<MemberSettings>,
}

/// For a command, which runs outside the members.
pub fn rules_of_cluster(config: &Config, status: &Status) -> Rules {
    let voters = status.members.iter().filter(|member| member.role != Role::Learner);
    let mut declared = voters.filter_map(|member| member.settings.as_ref());
    Rules::most_careful(&declared.next().cloned().unwrap_or_else(|| config.declared()), declared)
}

/// For a command that removes rows on the word of the chain that its own settings name.
pub fn ensure_cluster_chain(config: &Config, status: &Status) -> anyhow::Result<()> {
    let own = config.declared();
    match status.members.iter().find(|it| it.settings.as_ref().is_some_and(|theirs| !is_same_chain(&own, theirs))) {
        Some(member) => {
            bail!("nothing was changed, since {} is set to another chain or registry; correct [chain]", member.address)
        }
        None => Ok(()),
    }
}

impl AgreedSettings {
    pub fn new(cluster: Cluster, config: &Config) -> AgreedSettings {
        AgreedSettings { cluster, own: Arc::new(config.declared()) }
    }

    /// As of this replica, so a read that has passed its barrier is judged by the current ones.
    pub fn rules(&self) -> Rules {
        self.cluster.with_catalog(|catalog| self.rules_in(catalog))
    }

    /// The free space that this member keeps on a disk of this size.
    pub fn disk_reserve(&self, disk_bytes: u64) -> u64 {
        let others =
            |catalog: &Catalog| self.cluster.others_settings(catalog).map(|it| it.disk_reserve).collect::<Vec<_>>();
        agreed_reserve(self.own.disk_reserve, &self.cluster.with_catalog(others), disk_bytes)
    }

    pub fn rules_in(&self, catalog: &Catalog) -> Rules {
        let own_id = self.cluster.member_id().0;
        let rules = Rules::most_careful(&self.own, self.cluster.others_settings(catalog));
        // An operator who turns this on during an outage cannot have it recorded, nor set on the members that are gone.
        let is_recorded = || {
            let own = catalog.declarations().iter().find(|it| it.member_id == own_id);
            own.and_then(|it| it.settings.as_ref()).is_none_or(|recorded| recorded.serve_stale)
        };
        Rules { serve_stale: rules.serve_stale || (self.own.serve_stale && !is_recorded()), ..rules }
    }

    /// Fails unless every voter is known to agree that what these rules remove may go.
    pub fn rules_for_removal(&self) -> anyhow::Result<Rules> {
        self.cluster.with_catalog(|catalog| {
            for (id, settings) in catalog.voters_settings().filter(|(id, _)| *id != self.cluster.member_id().0) {
                let Some(settings) = settings else { bail!("member {id:016x} has yet to declare its settings") };
                ensure!(is_same_chain(&self.own, settings), "member {id:016x} is set to another chain or registry");
            }
            Ok(self.rules_in(catalog))
        })
    }

    /// Fails if most voters are set to another chain, and one of those is running. To this member, every stream would seem
    /// deleted.
    pub async fn check_chain(&self) -> anyhow::Result<()> {
        let _ = self.cluster.live_peers().wait_for(Option::is_some).await;
        let reports = self.cluster.peer_reports();
        let running =
            |id: u64| reports.iter().find(|report| report.id.0 == id).and_then(|report| report.settings.as_ref());
        let (voters, elsewhere) = self.cluster.with_catalog(|catalog| {
            let others = catalog.voters_settings().filter(|(id, _)| *id != self.cluster.member_id().0);
            let newest = others.filter_map(|(id, recorded)| Some((id, running(id).or(recorded)?.clone())));
            let elsewhere: Vec<_> = newest.filter(|(_, settings)| !is_same_chain(&self.own, settings)).collect();
            (catalog.voters_settings().count(), elsewhere)
        });
        if let Some((_, theirs)) =
            elsewhere.iter().find(|(id, _)| running(*id).is_some() && elsewhere.len() * 2 > voters)
        {
            let MemberSettings { chain_id, stream_registry, storage_registry, .. } = theirs.clone();
            let theirs = MemberSettings { chain_id, stream_registry, storage_registry, ..(*self.own).clone() };
            let found = differences(&[("this member", &self.own), ("most voters", &theirs)]).join(", and ");
            bail!("{found}; correct this member's [chain], or stop all members to change it on all");
        }
        Ok(())
    }

    /// Resolves when [`AgreedSettings::check_chain`] fails.
    pub async fn chain_conflict(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(CHAIN_CHECK_INTERVAL).await;
            if let Err(conflict) = self.check_chain().await {
                return conflict;
            }
        }
    }
}
