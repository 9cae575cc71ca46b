//! `pombal register`.

use anyhow::{Context, ensure};
use clap::Args;
use pombal_chain::{Change, Quote, WritableRegistry, register};
use pombal_client::BaseUrl;
use pombal_node::config::Config;
use serde_json::json;

use crate::terminal::{confirm, is_attended, remark, say};

#[derive(Args)]
pub struct Register {
    /// Where clients read: every member's URL, or the load balancer's [default: api.shared_url, or a single member's own]
    #[arg(value_name = "URL", value_delimiter = ',')]
    urls: Vec<BaseUrl>,
    /// Show the transactions and their cost, and send none
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first. It asks only on a terminal
    #[arg(long)]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Register {
    fn urls<'a>(&'a self, config: &'a Config, is_public: bool) -> anyhow::Result<Vec<&'a str>> {
        let is_alone = config.cluster.as_ref().is_none_or(|cluster| cluster.peers.len() == 1);
        let default = config.api.shared_url.as_ref().or(is_alone.then_some(&config.api.public_url));
        let mut urls = Vec::new();
        for url in self.urls.iter().chain(default.filter(|_| self.urls.is_empty())) {
            ensure!(
                if is_public { url.is_https_on_a_real_hostname() } else { url.suits_browsers() },
                "browsers cannot use {}; give an https URL on a public host name",
                url.as_str()
            );
            urls.extend(Some(url.as_str()).filter(|url| !urls.contains(url)));
        }
        ensure!(!urls.is_empty(), "no URL to register; name every member's URL, or set api.shared_url");
        Ok(urls)
    }

    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        const UNREAD: &str = "cannot read the chain; check chain.rpc_urls";
        let key = config.read_key()?;
        let chain = config.real_chain()?;
        let provider = key.address();
        let chain_id = chain.settings.chain_id;
        let urls = self.urls(&config, chain.is_public)?;
        let contracts = chain.contracts(provider)?;
        contracts.check_settings().await?;
        let steps = register::plan(&contracts, provider, &urls).await.context(UNREAD)?;
        let quote = contracts.quote(provider, &steps).await.context(UNREAD)?;
        let Quote { costs, total, balance, is_affordable, .. } = &quote;

        // A closed pipe must not stop the work halfway.
        let inform = |line: String| if self.json { remark(line) } else { drop(say(line)) };
        if !steps.is_empty() {
            inform(format!("Provider {provider} will send these transactions on chain {chain_id}:"));
            steps.iter().zip(costs).for_each(|(step, cost)| inform(format!("  {step} (at most {cost})")));
            inform(format!("They cost at most {total} of the chain's own coin, and the provider has {balance}."));
        }
        let hashes = parking_lot::Mutex::new(Vec::new());
        if !self.dry_run && !steps.is_empty() {
            let lack = if balance == "0" { "has no funds" } else { "has too little" };
            ensure!(
                is_affordable,
                "{provider} {lack}; send it {total} of the native coin of chain {chain_id}, and run this again"
            );
            confirm("yes", self.yes || !is_attended())?;
            let done = |step: &Change, hash: Option<&str>| {
                inform(format!("done: {step} ({})", hash.unwrap_or("by an earlier run")));
                hashes.lock().push(hash.map(str::to_owned));
            };
            contracts.make(&key, &steps, &quote, &done).await?;
        }
        let state = match (steps.is_empty(), self.dry_run) {
            (true, _) => "was already",
            (false, true) => "would be",
            (false, false) => "is now",
        };
        inform(format!("Provider {provider} {state} registered at {}", urls.join(", ")));
        if self.json {
            let hashes = hashes.into_inner();
            let describe = |at: usize| json!({ "description": steps[at].to_string(), "cost_max": costs[at], "hash": hashes.get(at) });
            let transactions: Vec<_> = (0..steps.len()).map(describe).collect();
            say(
                json!({ "provider": provider.to_string(), "urls": urls, "balance": balance, "transactions": transactions }),
            )?;
        }
        Ok(())
    }
}
