//! The running cluster, and the streams that it stores.

use pombal_node::{agreed::rules_of_cluster, config::Config, usage::StreamUsage};
use pombal_proto::archive::Trouble;

use super::{
    finding::{Finding, fail, failure, ok, warn},
    members,
};

/// What Pombo's earlier storage node gives a stream without `storageDays`.
const EARLIER_DEFAULT_DAYS: f64 = 365.0;

pub async fn examine(config: &Config) -> Vec<Finding> {
    let asking = async {
        let operator = config.operator()?;
        anyhow::Ok((operator.status().await?, operator))
    };
    let (status, operator) = match asking.await {
        Ok(answer) => answer,
        Err(error) => return vec![failure("cluster", error)],
    };
    let silent: Vec<_> =
        status.members.iter().filter(|it| it.applied.is_none()).map(|it| it.address.as_str()).collect();
    let members = match (status.leader, &silent[..]) {
        (None, _) => {
            let cure =
                "start a majority of the voters, give each the others' addresses in cluster.peers, and see their logs";
            return [fail("cluster", "there is no leader", cure)]
                .into_iter()
                .chain(members::failures(&status, 0))
                .collect();
        }
        // Each of those gets a failure of its own.
        (_, []) if status.members.iter().any(|it| it.trouble != Trouble::None) => None,
        (_, []) => Some(ok("cluster", format!("{0} of {0} members answer", status.members.len()))),
        _ => Some(warn(
            "cluster",
            format!("no answer from {}", silent.join(", ")),
            "start them, or `pombal member remove` them",
        )),
    };
    match operator.inventory().await {
        Ok(inventory) => {
            let reported = members::examine(&status, &inventory);
            let usage = StreamUsage::list(
                &inventory,
                &rules_of_cluster(config, &status),
                status.disk_pressure(),
                pombal_node::observations::listening_since(&status),
            );
            members.into_iter().chain(reported).chain(streams(&usage)).collect()
        }
        Err(error) => [failure("cluster", error)].into_iter().chain(members::failures(&status, 0)).collect(),
    }
}

fn streams(streams: &[StreamUsage]) -> Vec<Finding> {
    let named = |is_meant: &dyn Fn(&StreamUsage) -> bool| {
        let mut meant =
            streams.iter().filter(|it| matches!(it.state, "assigned" | "over quota" | "short of disk") && is_meant(it));
        let first = meant.next()?;
        Some((
            first,
            match meant.count() {
                0 => first.id.clone(),
                others => format!("{} (and {others} more)", first.id),
            },
        ))
    };
    let retention = match named(&|it| it.asked_days.is_some_and(|asked| asked > it.kept_days)) {
        Some((StreamUsage { asked_days, kept_days, .. }, names)) => {
            let detail = format!("{names} asks for {} days and gets {kept_days}", asked_days.unwrap_or_default());
            warn("retention", detail, "raise retention.max_days, or tell its owner")
        }
        None => match named(&|it| it.asked_days.is_none() && it.kept_days < EARLIER_DEFAULT_DAYS) {
            Some((first, names)) => {
                let days = first.kept_days;
                ok(
                    "retention",
                    format!("{names} names no period and gets {days} days, where Pombo's earlier node gave 365"),
                )
            }
            None => ok("retention", "every stream gets the period that it asks for"),
        },
    };
    let full = named(&|it| it.state == "over quota");
    let full = full.map(|(first, names)| {
        let detail = format!("{names} is full: {}", first.refusal.as_deref().unwrap_or_default());
        warn("quota", detail, "raise the quota with `pombal quota` or in [quota], or erase some of it")
    });
    [retention].into_iter().chain(full).collect()
}
