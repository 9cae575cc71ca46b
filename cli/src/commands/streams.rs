//! `streams`, `block` and `unblock`.

use std::cmp::Reverse;

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use pombal_node::{agreed::rules_of_cluster, config::Config, usage::StreamUsage};
use pombal_proto::StreamId;
use serde_json::json;

use crate::terminal::{confirm, remark, say, say_table};

#[derive(Args)]
pub struct Streams {
    #[arg(long, value_enum, default_value_t = Order::Bytes)]
    sort: Order,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Numbers come largest first.
#[derive(Clone, Copy, ValueEnum)]
enum Order {
    Bytes,
    Rows,
    Retention,
    Role,
    Id,
}

#[derive(Args)]
pub struct Block {
    /// A stream id, or an owner's address or ENS name
    subject: String,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

impl Streams {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let blocked = inventory.blocked.clone();
        let mut streams = StreamUsage::list(inventory, &rules_of_cluster(&config, &operator.status().await?));
        match self.sort {
            Order::Bytes => streams.sort_by_key(|it| Reverse(it.bytes)),
            Order::Rows => streams.sort_by_key(|it| Reverse(it.rows)),
            Order::Retention => streams.sort_by(|one, other| other.kept_days.total_cmp(&one.kept_days)),
            Order::Role => streams.sort_by_key(|it| it.role),
            Order::Id => {}
        }
        if self.json {
            return say(json!({ "streams": streams, "blocked": blocked }));
        }
        let row = |StreamUsage { id, role, state, rows, bytes, cold_bytes, quota_bytes, kept_days, .. }| {
            let used = format!("{:.1}%", 100.0 * bytes as f64 / quota_bytes.max(1) as f64);
            [
                role.to_string(),
                state.to_string(),
                rows.to_string(),
                ByteSize(bytes).to_string(),
                ByteSize(cold_bytes).to_string(),
                kept_days.to_string(),
                used,
                id,
            ]
        };
        say_table(
            ["ROLE", "STATE", "ROWS", "BYTES", "COLD", "DAYS", "QUOTA", "STREAM"],
            &[2, 3, 4, 5, 6],
            streams.into_iter().map(row),
        )?;
        blocked.iter().try_for_each(|subject| say(format!("Blocked: {subject}")))
    }
}

impl Block {
    /// In the spelling that the chain uses.
    fn subject(&self) -> anyhow::Result<String> {
        let text = self.subject.trim();
        let is_owner = !text.contains('/');
        let id = format!("{text}{}", if is_owner { "/x" } else { "" }).parse::<StreamId>().map(|id| id.canonical());
        let is_sound = |id: &StreamId| id.owner().contains('.') || id.owner().parse::<pombal_proto::Address>().is_ok();
        let id = id.ok().filter(is_sound).ok_or_else(|| anyhow!("{text:?} is no stream id, address or ENS name"))?;
        Ok(if is_owner { id.owner().to_owned() } else { id.to_string() })
    }

    pub async fn block(self, config: Config) -> anyhow::Result<()> {
        let subject = self.subject()?;
        let operator = config.operator()?;
        let streams = operator.inventory().await?.streams;
        let is_hit = |id: &str| id == subject || id.split('/').next() == Some(&subject);
        let count = streams.iter().filter(|it| is_hit(&it.stream_id)).count();
        remark(format!(
            "New messages of {subject} will be dropped, and cannot be had again. That is {count} streams now."
        ));
        confirm("block", self.yes)?;
        operator.set_blocked(subject.clone(), true).await?;
        say(format!("Blocked {subject}. What is stored is still served; `pombal erase` removes it."))
    }

    pub async fn unblock(self, config: Config) -> anyhow::Result<()> {
        let subject = self.subject()?;
        let operator = config.operator()?;
        ensure!(
            operator.inventory().await?.blocked.contains(&subject),
            "{subject} is not blocked; `pombal streams` lists what is"
        );
        operator.set_blocked(subject.clone(), false).await?;
        say(format!("Unblocked {subject}."))
    }
}
