//! `pombal quota` and `pombal owners`: how much is stored for whom.

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, Subcommand};
use pombal_cluster::{Inventory, Operator};
use pombal_node::{
    agreed::rules_of_cluster,
    config::Config,
    usage::{CHUNK_BYTES, facts_of, used_bytes},
};
use pombal_proto::{
    StreamId,
    archive::{Blank, TenantChange, Tenants, tenant_change::Change},
};
use prost::Message;
use serde_json::json;

use super::{audit::Reason, output::Output, subject};
use crate::terminal::{confirm, remark, say, say_json, say_table};

#[derive(Args)]
pub struct Quota {
    /// A stream id, or an owner's address or ENS name [default: list the quotas that are set]
    #[arg(requires = "size", value_parser = subject::stream_or_owner)]
    subject: Option<String>,
    /// Like 500GiB, or "unlimited", or "default" to go by the settings again
    #[arg(value_parser = size)]
    size: Option<Change>,
    #[command(flatten)]
    reason: Reason,
    /// Do not ask first, if it is full already
    #[arg(long)]
    yes: bool,
    /// Print the list as JSON
    #[arg(long, conflicts_with = "subject")]
    json: bool,
}

#[derive(Subcommand)]
pub enum OwnersCommand {
    /// Show the list, and whether it is in force
    List(Output),
    /// Put an owner on the list
    Add {
        /// An address or an ENS name, as the owner's stream ids begin
        #[arg(value_parser = subject::owner)]
        owner: String,
    },
    /// Take an owner off the list
    Remove {
        #[arg(value_parser = subject::owner)]
        owner: String,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Store only for the owners on the list
    OnlyListed {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Store for anyone, as a new provider does
    Anyone,
}

fn size(text: &str) -> Result<Change, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "default" => Ok(Change::DefaultQuota(Blank {})),
        "unlimited" => Ok(Change::QuotaBytes(u64::MAX)),
        text => match text.parse() {
            Ok(ByteSize(0)) => Err(r#"to store nothing, use `pombal block`; for no limit, write "unlimited""#),
            Ok(ByteSize(bytes)) if text.ends_with(char::is_alphabetic) => Ok(Change::QuotaBytes(bytes)),
            _ => Err(r#"write a size with its unit, like 500GiB, or "unlimited" or "default""#),
        },
    }
}

fn in_words(bytes: u64) -> String {
    if bytes == u64::MAX { "unlimited".to_owned() } else { ByteSize(bytes).to_string() }
}

/// A change, and the tenants as it would leave them.
struct Plan {
    change: TenantChange,
    after: Tenants,
}

impl Plan {
    fn new(inventory: &Inventory, subject: &str, change: Change) -> anyhow::Result<Plan> {
        let change = TenantChange { subject: subject.to_owned(), change: Some(change) };
        let mut after = inventory.tenants.clone();
        after.change(change.clone());
        ensure!(
            after.encoded_len() <= Tenants::BYTES_MAX.max(inventory.tenants.encoded_len()),
            "nothing was changed, since the quotas and the list of owners would exceed {}; remove some",
            ByteSize(Tenants::BYTES_MAX as u64)
        );
        Ok(Plan { change, after })
    }

    async fn carry_out(self, operator: &Operator, reason: &Reason, command: &str, outcome: &str) -> anyhow::Result<()> {
        reason.record(operator, command, outcome).await?;
        operator.change_tenants(self.change).await?;
        say(outcome)
    }
}

impl Quota {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let used = |subject| subject::streams_of(&inventory, subject).map(used_bytes).sum::<u64>();
        let Some((subject, size)) = self.subject.as_deref().zip(self.size) else {
            let quotas = inventory.tenants.tenants.iter().filter_map(|it| Some((&it.subject, it.quota_bytes?)));
            if self.json {
                let quotas =
                    quotas.map(|(id, bytes)| json!({ "subject": id, "quota_bytes": bytes, "used_bytes": used(id) }));
                return say_json(&json!({ "quotas": quotas.collect::<Vec<_>>() }));
            }
            let rows = quotas.map(|(id, bytes)| [in_words(bytes), in_words(used(id)), id.clone()]);
            return say_table(["QUOTA", "USED", "SUBJECT"], &[0, 1], rows);
        };

        let plan = Plan::new(&inventory, subject, size)?;
        let quotas = rules_of_cluster(&config, &operator.status().await?).quotas;
        let quotas = quotas.for_stream(&subject.parse()?, &plan.after);
        let quota = if subject.contains('/') { quotas.stream_bytes } else { quotas.owner_bytes };
        if subject::streams_of(&inventory, subject).next().is_none() {
            remark(format!("{subject} matches no stream here yet; `pombal streams` shows how they are spelt."));
        }
        if quotas.owner_bytes < quota {
            remark(format!("Its owner's quota is lower, at {}, and still holds.", in_words(quotas.owner_bytes)));
        }
        if used(subject) + CHUNK_BYTES > quota {
            let used = in_words(used(subject));
            remark(format!("{subject} has {used} already. Its new messages will be dropped, and cannot be had again."));
            confirm("limit", self.yes)?;
        }
        let outcome = format!("The quota of {subject} is {}.", in_words(quota));
        plan.carry_out(&operator, &self.reason, "quota", &outcome).await
    }
}

impl OwnersCommand {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let tenants = &inventory.tenants;
        let (plan, yes, outcome) = match self {
            OwnersCommand::List(Output { json }) => return list(tenants, json),
            OwnersCommand::Add { owner } => {
                if !tenants.only_listed {
                    remark("The list has no effect until you run `pombal owners only-listed`.");
                }
                (Plan::new(&inventory, &owner, Change::IsListed(true))?, false, format!("{owner} is listed."))
            }
            OwnersCommand::Remove { owner, yes } => {
                ensure!(tenants.is_listed(&owner), "{owner} is not listed; see `pombal owners list`");
                (Plan::new(&inventory, &owner, Change::IsListed(false))?, yes, format!("{owner} is no longer listed."))
            }
            OwnersCommand::OnlyListed { yes } => {
                tenants.listed().next().ok_or_else(|| anyhow!("the list is empty; run `pombal owners add` first"))?;
                let outcome = "This provider stores only for listed owners.".to_owned();
                (Plan::new(&inventory, "", Change::OnlyListed(true))?, yes, outcome)
            }
            OwnersCommand::Anyone => {
                let outcome = "This provider stores for anyone.".to_owned();
                (Plan::new(&inventory, "", Change::OnlyListed(false))?, false, outcome)
            }
        };
        let assigned = inventory.streams.iter().filter(|it| facts_of(it).is_some_and(|facts| facts.assigned));
        let ids = assigned.filter_map(|it| it.stream_id.parse::<StreamId>().ok());
        let dropped: Vec<_> = ids.filter(|id| tenants.admit(id) && !plan.after.admit(id)).collect();
        if let Some(first) = dropped.first() {
            let count = dropped.len();
            remark(format!(
                "New messages of {count} streams, such as {first}, will be dropped, and cannot be had again."
            ));
            confirm("drop", yes)?;
        }
        plan.carry_out(&operator, &Reason::default(), "owners", &outcome).await
    }
}

fn list(tenants: &Tenants, json: bool) -> anyhow::Result<()> {
    if json {
        return say_json(
            &json!({ "only_listed": tenants.only_listed, "owners": tenants.listed().collect::<Vec<_>>() }),
        );
    }
    tenants.listed().try_for_each(say)?;
    remark(match tenants.only_listed {
        true => "This provider stores only for these owners.",
        false => "This provider stores for anyone. `pombal owners only-listed` puts the list in force.",
    });
    Ok(())
}
