//! `member`, `compact` and `verify`: the commands that act on the cluster as a whole.

use std::io::{self, Write};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Subcommand;
use pombal_cluster::{ByMember, MemberStatus, Operator, Role, Status};
use pombal_node::{admin::member_reports, config::Config};
use serde_json::{Value, json};

use super::{output::Output, status::print_members};
use crate::terminal::{confirm, say, say_json, tell, tell_json};

#[derive(Subcommand)]
pub enum MemberCommand {
    /// List the members, as the leader sees them
    List(Output),
    /// Remove a member for good; if it is running, it hands over its work and stops
    Remove {
        /// Its id, or its cluster.advertise
        member: String,
    },
    /// Let a learner vote
    Promote {
        /// Its id, or its cluster.advertise
        member: String,
    },
    /// Make another voter the leader
    TransferLeader {
        /// Its id, or its cluster.advertise [default: the voter that is furthest on]
        member: Option<String>,
    },
    /// Make a new cluster of this stopped member alone, after the disks of a majority have been lost
    Recover {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

fn find(status: Status, name: &str) -> anyhow::Result<MemberStatus> {
    let name = name.trim().to_lowercase();
    match status.members.iter().filter(|it| it.id.to_string() == name || it.address == name).collect::<Vec<_>>()[..] {
        [member] => Ok(member.clone()),
        [] => Err(anyhow!("no member has the id or address {name:?}; see `pombal member list`")),
        _ => Err(anyhow!("several members have the address {name:?}; name one by its id, from `pombal member list`")),
    }
}

impl MemberCommand {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let named = async |name: &str| find(operator.status().await?, name);
        match self {
            MemberCommand::List(Output { json: true }) => {
                let status = operator.status().await?;
                let [cluster_id, leader] = [status.cluster_id, status.leader].map(|id| id.map(|id| id.to_string()));
                say_json(&json!({ "cluster_id": cluster_id, "leader": leader, "members": member_reports(&status) }))
            }
            MemberCommand::List(_) => print_members(&member_reports(&operator.status().await?), None),
            MemberCommand::Remove { member } => {
                let MemberStatus { id, address, .. } = named(&member).await?;
                operator.remove(id).await?;
                say(format!(
                    "Removed {id}. Unless a new member is to take its place, drop {address} from cluster.peers."
                ))
            }
            MemberCommand::Promote { member } => {
                let MemberStatus { id, address, .. } = named(&member).await?;
                operator.promote(id).await?;
                say(format!("{id} votes. Add {address} to every member's cluster.peers."))
            }
            MemberCommand::TransferLeader { member } => {
                let successor = if let Some(name) = member { Some(named(&name).await?.id) } else { None };
                operator.transfer_leader(successor).await?;
                let leader = operator.status().await?.leader.ok_or(anyhow!("the new leader has gone; try again"))?;
                say(format!("{leader} leads."))
            }
            MemberCommand::Recover { yes } => recover(&config, &operator, yes).await,
        }
    }
}

async fn recover(config: &Config, operator: &Operator, is_confirmed: bool) -> anyhow::Result<()> {
    let Some(cluster) = &config.cluster else { bail!("a single member has no majority to lose; just start it") };
    if let Ok(Status { leader: Some(leader), members, .. }) = operator.status().await {
        let voters: Vec<_> = members.iter().filter(|it| it.role != Role::Learner).collect();
        ensure!(
            voters.iter().filter(|it| it.applied.is_some()).count() * 2 <= voters.len(),
            "the cluster still has a majority, led by {leader}; to replace a member, start it with an empty folder"
        );
    }
    let warning = "Writes and purges that this member had not received are missing, and erased messages may come back, \
                   until a member that has them is started with its old folder.";
    writeln!(io::stderr(), "This makes a new cluster of {:?} alone. {warning}", config.data_dir)?;
    confirm("recover", is_confirmed)?;
    let provider = config.read_key()?.address();
    let id = pombal_cluster::recover(&config.data_dir, provider, cluster.advertise.clone()).await?;
    say(format!(
        "This member is now cluster {id}. Start it, and then the others. Keep any folder that is left: it is merged in."
    ))
}

/// Prints one line or JSON object for each member, and returns how many failed.
fn report<T>(
    answers: &ByMember<T>,
    mut summary: Value,
    json: bool,
    describe: impl Fn(&T) -> (String, Value),
) -> anyhow::Result<usize> {
    let mut objects = Vec::new();
    for (MemberStatus { id, address, .. }, answer) in answers {
        let (text, mut object) = match answer {
            Ok(answer) => describe(answer),
            Err(cause) => (format!("failed: {cause}"), json!({ "error": cause.to_string() })),
        };
        (object["id"], object["address"]) = (id.to_string().into(), address.as_str().into());
        objects.push(object);
        if !json {
            tell(format!("{id}  {address}  {text}"))?;
        }
    }
    if json {
        summary["members"] = objects.into();
        tell_json(&summary)?;
    }
    Ok(answers.iter().filter(|(_, answer)| answer.is_err()).count())
}

pub async fn compact(config: Config, json: bool) -> anyhow::Result<()> {
    let operator = config.operator()?;
    let answers = operator.compact().await?;
    let bucket = operator.compact_bucket().await;
    let summary = match &bucket {
        Ok(false) => json!({}),
        outcome => json!({ "bucket": { "error": outcome.as_ref().err().map(ToString::to_string) } }),
    };
    let failed = report(&answers, summary, json, |()| ("holds no erased message".into(), json!({ "error": null })))?;
    if bucket.context("the bucket may still hold erased messages")? && !json {
        tell("The bucket holds no erased message.")?;
    }
    ensure!(
        failed == 0,
        "{failed} of {} members may still hold erased messages; run this again when they are up",
        answers.len()
    );
    Ok(())
}

pub async fn verify(config: Config, json: bool) -> anyhow::Result<()> {
    let operator = config.operator()?;
    let (index, answers) = operator.digests().await?;
    let bucket = operator.survey_bucket().await;
    let digests: Vec<_> = answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()).collect();
    let are_equal = digests.windows(2).all(|pair| pair[0] == pair[1]);
    let mut summary = json!({ "index": index, "equal": are_equal });
    match &bucket {
        Ok(None) => {}
        Ok(Some(it)) => {
            summary["bucket"] = json!({ "error": null, "objects": it.objects, "missing": it.missing_objects })
        }
        Err(error) => summary["bucket"] = json!({ "error": error.to_string() }),
    }
    let failed = report(&answers, summary, json, |digest| {
        let rows = digest.rows;
        let sha256 = hex::encode(&digest.sha256);
        (format!("{rows} rows  {sha256}"), json!({ "error": null, "rows": rows, "sha256": sha256 }))
    })?;
    ensure!(
        are_equal,
        "the replicas differ at log index {index}; keep every data folder, since one may be the only holder of some rows, \
         and follow \"The replicas differ\" in the runbooks"
    );
    ensure!(
        failed == 0,
        "{failed} of {} members could not be compared; run this again when they are up",
        answers.len()
    );
    if let Some(totals) = bucket.context("cannot compare the bucket")? {
        let (missing, count) = (totals.missing_objects, totals.objects);
        ensure!(
            missing == 0,
            "the bucket lacks {missing} of {count} objects; put them back, or import or erase their messages"
        );
        if !json {
            tell("The bucket lists every object that the rows name.")?;
        }
    }
    if json { Ok(()) } else { tell(format!("The replicas are equal at log index {index}.")) }
}
