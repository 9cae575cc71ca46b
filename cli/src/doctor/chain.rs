//! The RPC URLs, the clock, and the provider's registration.

use futures::future::join_all;
use pombal_chain::{
    Change, Contracts, Registry, Settings, WritableRegistry, assignments_stream,
    probe::{self, Limits, Measurements, ProbeFailure, RpcProbe},
    register,
};
use pombal_client::BaseUrl;
use pombal_node::config::Config;
use pombal_proto::Address;

use super::{
    finding::{Finding, Level, fail, failure, ok, warn},
    history,
};

/// With a lower cap, following the head takes several times the calls.
const LOG_RANGE_MIN: u64 = 100;
/// The subgraph may be this many blocks behind, about half an hour of Polygon, before that is worth a warning.
const SUBGRAPH_LAG_BLOCKS_MAX: u64 = 1000;
/// `Date` headers have whole seconds, and take a while to arrive.
const SKEW_SECONDS_MAX: i64 = 10;
/// A block can be dated a little ahead, and on a development chain by a second for each block mined in a burst.
const HEAD_AHEAD_SECONDS_MAX: i64 = 60;

pub async fn examine(config: &Config) -> Vec<Finding> {
    let Some(chain) = &config.chain else { return vec![ok("rpc", "the built-in registry needs none")] };
    let provider = config.read_key().ok().map(|key| key.address());
    let contracts = match chain.contracts(provider.unwrap_or(Address([0; 20]))) {
        Ok(contracts) => contracts,
        Err(error) => return vec![failure("rpc", error)],
    };
    let probes = probe::each_url(&contracts).await;
    let measurements: Vec<&Measurements> = probes.iter().filter_map(|probe| probe.outcome.as_ref().ok()).collect();
    let mut findings = Vec::new();
    for probe in &probes {
        findings.push(rpc(probe, &chain.settings, !measurements.is_empty()));
        findings.extend(probe.outcome.as_ref().ok().map(|measured| limits(&probe.host, measured)));
    }
    if measurements.is_empty() {
        findings.push(warn("registration", "not checked, nor is the clock", "mend the RPC first"));
        return findings;
    }
    findings.push(clock(&measurements));
    if !probes.iter().any(|probe| matches!(probe.outcome, Err(ProbeFailure::WrongChain(_))))
        && let Err(error) = contracts.check_settings().await
    {
        findings.push(failure("registries", error));
    } else if let Some(provider) = provider {
        let unread = |error| vec![fail("registration", format!("cannot read it: {error:#}"), "check chain.rpc_urls")];
        findings.extend(registration(config, &contracts, provider).await.unwrap_or_else(unread));
        findings.extend(subgraph(&contracts).await);
    }
    findings
}

fn rpc(RpcProbe { host, outcome }: &RpcProbe, settings: &Settings, does_any_work: bool) -> Finding {
    let level = if does_any_work { Level::Warn } else { Level::Fail };
    match outcome {
        Ok(Measurements { head_ahead, .. })
            if settings.max_head_age.is_some_and(|age| -head_ahead > age.as_secs().cast_signed()) =>
        {
            let detail = format!("the newest block at {host} is {} s old by this machine's clock", -head_ahead);
            fail("rpc", detail, "replace it in chain.rpc_urls, unless the clock is wrong")
        }
        Ok(_) => ok("rpc", format!("{host} answers, with the right chain id")),
        Err(cause @ ProbeFailure::WrongChain(_)) => {
            fail("chain id", format!("wrong chain id: {cause}"), "correct chain.rpc_urls or chain.chain_id")
        }
        Err(cause) => {
            Finding { level, ..fail("rpc", format!("no answer from {cause}"), "replace it in chain.rpc_urls") }
        }
    }
}

fn limits(host: &str, measured: &Measurements) -> Finding {
    const CHECK: &str = "rpc limits";
    let &Limits { log_range, cuts_ranges_short, log_depth, state_depth, has_multicall } = match &measured.limits {
        Ok(limits) => limits,
        Err(cause) => return warn(CHECK, format!("cannot measure them: {cause}"), "run this again"),
    };
    if log_range == 0 {
        return warn(CHECK, format!("{host} searches no logs"), "keep a URL in chain.rpc_urls that does");
    }
    let depth = |depth: Option<u64>| depth.map_or("all blocks".into(), |blocks| format!("about {blocks} blocks"));
    let detail = format!(
        "{host} searches logs {log_range} blocks at a time{}, keeps logs for {} and state for {}, and {} Multicall3",
        if cuts_ranges_short { " (but cuts such a range short without saying so)" } else { "" },
        depth(log_depth),
        depth(state_depth),
        if has_multicall { "has" } else { "lacks" },
    );
    // A chain that is younger than the usual cap shows no cap at all.
    match log_range < LOG_RANGE_MIN.min(measured.head) {
        true => warn(CHECK, detail, "put a URL that allows 100 blocks first in chain.rpc_urls, to save calls"),
        false => ok(CHECK, detail),
    }
}

/// `None` if there is none. Whether one is needed shows in the running cluster's search.
async fn subgraph(contracts: &Contracts) -> Option<Finding> {
    let listing = match contracts.listing().await? {
        Ok(listing) => listing,
        Err(cause) => return Some(fail("subgraph", cause, "correct chain.graph_url, and check its API key")),
    };
    let lag = contracts.head().await.map_or(0, |head| head.number.saturating_sub(listing.block));
    let detail = format!("lists {} streams, and is {lag} blocks behind", listing.streams.len());
    Some(match lag > SUBGRAPH_LAG_BLOCKS_MAX {
        true => warn("subgraph", detail, "wait for it, since newer blocks have to be searched through the RPC"),
        false => ok("subgraph", detail),
    })
}

/// One RPC that agrees with us clears our clock.
fn clock(measurements: &[&Measurements]) -> Finding {
    let by_dates = measurements.iter().filter_map(|it| it.clock_ahead).min_by_key(|ahead| ahead.abs());
    let by_blocks = measurements.iter().map(|it| it.head_ahead).min().filter(|&ahead| ahead > HEAD_AHEAD_SECONDS_MAX);
    let cure = "keep it with NTP, since clients judge messages by the times that it stamps";
    match (by_dates, by_blocks) {
        (Some(ahead), _) if ahead.abs() > SKEW_SECONDS_MAX => {
            let side = if ahead > 0 { "behind" } else { "ahead of" };
            fail("clock", format!("skewed: {} s {side} the RPC's", ahead.abs()), cure)
        }
        (_, Some(ahead)) => fail("clock", format!("skewed: {ahead} s behind the newest block"), cure),
        (Some(_), None) => ok("clock", "agrees with the RPC's"),
        (None, None) => ok("clock", "is not behind the newest block"),
    }
}

async fn registration(config: &Config, contracts: &Contracts, provider: Address) -> anyhow::Result<Vec<Finding>> {
    const CURE: &str = "run `pombal register`";
    let own = [Some(&config.api.public_url), config.api.shared_url.as_ref()];
    let is_own =
        |url: &String| own.iter().flatten().map(|own| BaseUrl::as_str(own)).any(|own| own == url.trim_end_matches('/'));
    let urls = contracts.registered_urls(provider).await?;
    let registered = match &urls {
        None => fail("registration", format!("provider {provider} is not registered"), CURE),
        Some(urls) if urls.iter().any(is_own) => ok("registration", format!("at {}", urls.join(", "))),
        Some(urls) => {
            let detail = format!("at [{}], which has neither api.public_url nor api.shared_url", urls.join(", "));
            warn("registration", detail, "run `pombal register` with every URL that clients should use")
        }
    };
    let steps = register::plan(contracts, provider, &[]).await?;
    let stream = assignments_stream(provider);
    let assignments = match steps.first() {
        Some(Change::Create { .. }) => fail("assignments", format!("the stream {stream} is missing"), CURE),
        Some(Change::LetAnyoneSubscribe(_)) => {
            fail("assignments", format!("the public may not subscribe to {stream}"), CURE)
        }
        _ => ok("assignments", format!("the stream {stream} exists and is public")),
    };
    let cure = "mend the member or proxy behind it, or run `pombal register` without it";
    let reads = urls.iter().flatten().map(|url| history::read_through("history", url, provider, config, cure));
    Ok([registered, assignments].into_iter().chain(join_all(reads).await).collect())
}
