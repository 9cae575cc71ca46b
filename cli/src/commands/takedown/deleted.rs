//! `pombal drop-deleted`: the operator's word that streams which seem deleted really are.

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use pombal_chain::{Priority, Registry};
use pombal_node::{
    agreed::ensure_cluster_chain,
    clock,
    config::Config,
    policy::retention::{cautious_now, seems_deleted},
};
use pombal_proto::archive::StreamListing;

use crate::{
    commands::audit::Reason,
    terminal::{confirm, remark, say, say_table},
};

const READINGS_AT_ONCE: usize = 100;
const CHAIN_CURE: &str = "nothing was changed, since the chain gave no answer; check chain.rpc_urls";

#[derive(Args)]
pub struct DropDeleted {
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

impl DropDeleted {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        ensure_cluster_chain(&config, &operator.status().await?)?;
        let mut streams = operator.inventory().await?.streams;
        streams.retain(|it| it.totals.unwrap_or_default().rows > 0 && it.entry.as_ref().is_some_and(seems_deleted));
        if streams.is_empty() {
            return say("No stream that has rows seems deleted.");
        }

        let contracts = config.real_chain()?.contracts(config.read_key()?.address())?;
        contracts.check_settings().await?;
        let head = contracts.head().await.context(CHAIN_CURE)?;
        let confirm_absence = async |listing: &StreamListing| {
            let id = &listing.stream_id;
            let reading = contracts.stream(&id.parse()?, Priority::Background).await.context(CHAIN_CURE)?;
            let known_at = listing.entry.as_ref().and_then(|entry| entry.facts.as_ref()).map_or(0, |facts| facts.block);
            ensure!(
                reading.block >= known_at,
                "nothing was changed, since the RPC is behind block {known_at}; try again"
            );
            ensure!(
                reading.state.is_none(),
                "nothing was changed, since this RPC says that {id} exists; check the members' chain.rpc_urls"
            );
            Ok(())
        };
        stream::iter(&streams).map(confirm_absence).buffered(READINGS_AT_ONCE).try_collect::<()>().await?;

        let row = |listing: &StreamListing| {
            let totals = listing.totals.unwrap_or_default();
            [totals.rows.to_string(), ByteSize(totals.bytes).to_string(), listing.stream_id.clone()]
        };
        say_table(["ROWS", "SIZE", "STREAM"], &[0, 1], streams.iter().map(row))?;
        remark(format!(
            "The chain says that these {} streams are deleted. This drops their rows now, for good.",
            streams.len()
        ));
        confirm("drop", self.yes)?;
        let names: Vec<_> = streams.iter().map(|listing| listing.stream_id.as_str()).collect();
        let detail = format!("{} streams: {}", names.len(), names.join(", "));
        Reason::default().record(&operator, "drop-deleted", &detail).await?;
        let mut rows = 0;
        for listing in &streams {
            rows += operator.drop_stream(&listing.stream_id, cautious_now(clock::now_millis(), head.timestamp)).await?;
        }
        say(format!("Dropped {rows} rows of {} streams.", streams.len()))
    }
}
