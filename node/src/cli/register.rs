use std::io::{Write, stdout};

use anyhow::{Context, ensure};

use crate::{
    chain::{Contracts, register},
    config::{BaseUrl, Config},
};

pub async fn run(config: Config, mut urls: Vec<BaseUrl>) -> anyhow::Result<()> {
    if urls.is_empty() {
        urls.extend(config.api.shared_url.clone());
    }
    ensure!(!urls.is_empty(), "no URL to register; name every member's URL, or set api.shared_url");
    let urls: Vec<&str> = urls.iter().map(BaseUrl::as_str).collect();
    let key = config.read_key()?;
    let provider = key.address();
    let contracts = Contracts::new(config.real_chain()?, provider)?;
    contracts.check_settings().await?;

    let steps =
        register::plan(&contracts, provider, &urls).await.context("cannot read the chain; check chain.rpc_urls")?;
    // A closed pipe must not stop the work halfway.
    let say = |line: String| _ = writeln!(stdout(), "{line}");
    for step in &steps {
        let hash = register::carry_out(&contracts, &key, step)
            .await
            .with_context(|| format!("cannot {}", step.description))?;
        say(format!("done: {} ({hash})", step.description));
    }
    let state = if steps.is_empty() { "was already" } else { "is now" };
    say(format!("Provider {provider} {state} registered at {}", urls.join(", ")));
    Ok(())
}
