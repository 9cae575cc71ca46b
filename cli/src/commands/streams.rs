//! `pombal streams`.

use std::cmp::Reverse;

use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use pombal_node::{
    agreed::rules_of_cluster,
    config::Config,
    observations::listening_since,
    usage::{StreamUsage, describe_obstacles},
};
use serde_json::json;

use crate::terminal::{say, say_json, say_table};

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

impl Streams {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let (blocked, status) = (&inventory.blocked, operator.status().await?);
        let mut streams = StreamUsage::list(
            &inventory,
            &rules_of_cluster(&config, &status),
            status.disk_pressure(),
            listening_since(&status),
        );
        match self.sort {
            Order::Bytes => streams.sort_by_key(|it| Reverse(it.bytes)),
            Order::Rows => streams.sort_by_key(|it| Reverse(it.rows)),
            Order::Retention => streams.sort_by(|one, other| other.kept_days.total_cmp(&one.kept_days)),
            Order::Role => streams.sort_by_key(|it| it.role),
            Order::Id => {}
        }
        if self.json {
            return say_json(&json!({ "streams": streams, "blocked": blocked }));
        }
        let refusals =
            streams.iter().filter_map(|it| Some(format!("Refused: {}, since {}", it.id, it.refusal.as_ref()?)));
        let blocks = blocked.iter().map(|subject| format!("Blocked: {subject}"));
        let notes: Vec<_> = refusals.chain(describe_obstacles(&streams)).chain(blocks).collect();
        let row = |stream: StreamUsage| {
            let history = stream.describe_history();
            let StreamUsage { id, role, state, rows, bytes, cold_bytes, quota_bytes, kept_days, .. } = stream;
            let used = format!("{:.1}%", 100.0 * bytes as f64 / quota_bytes.max(1) as f64);
            [
                role.to_string(),
                state.to_string(),
                rows.to_string(),
                ByteSize(bytes).to_string(),
                ByteSize(cold_bytes).to_string(),
                kept_days.to_string(),
                used,
                history,
                id,
            ]
        };
        say_table(
            ["ROLE", "STATE", "ROWS", "BYTES", "COLD", "DAYS", "QUOTA", "HISTORY", "STREAM"],
            &[2, 3, 4, 5, 6],
            streams.into_iter().map(row),
        )?;
        notes.into_iter().try_for_each(say)
    }
}
