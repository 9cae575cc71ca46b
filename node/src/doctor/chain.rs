//! The RPC URLs, the clock, and the provider's registration.

use std::time::Duration;

use pombal_proto::Address;

use super::{Finding, Level, fail, failure, ok, warn};
use crate::{
    chain::{
        Contracts, RpcFailure, Sighting, assignments_stream,
        register::{self, StepKind},
    },
    config::{BaseUrl, Config},
};

/// `Date` headers have whole seconds, and take a while to arrive.
const SKEW_SECONDS_MAX: i64 = 10;
/// A block can be dated a little ahead, and on a development chain by a second for each block mined in a burst.
const HEAD_AHEAD_SECONDS_MAX: i64 = 60;

pub async fn examine(config: &Config) -> Vec<Finding> {
    let Some(settings) = &config.chain else { return vec![ok("rpc", "the built-in registry needs none")] };
    let provider = config.read_key().ok().map(|key| key.address());
    let contracts = match Contracts::new(settings.clone(), provider.unwrap_or(Address([0; 20]))) {
        Ok(contracts) => contracts,
        Err(error) => return vec![failure("rpc", error)],
    };
    let probes = contracts.probe().await;
    let sightings: Vec<&Sighting> = probes.iter().filter_map(|(_, probe)| probe.as_ref().ok()).collect();
    let mut findings: Vec<_> =
        probes.iter().map(|(host, probe)| rpc(host, probe, settings.max_head_age, !sightings.is_empty())).collect();
    if sightings.is_empty() {
        findings.push(warn("registration", "not checked, nor is the clock", "mend the RPC first"));
        return findings;
    }
    findings.push(clock(&sightings));
    if !probes.iter().any(|(_, probe)| matches!(probe, Err(RpcFailure::WrongChain { .. })))
        && let Err(error) = contracts.check_settings().await
    {
        findings.push(failure("registries", error));
    } else if let Some(provider) = provider {
        let unread = |error| vec![fail("registration", format!("cannot read it: {error:#}"), "check chain.rpc_urls")];
        findings.extend(registration(config, &contracts, provider).await.unwrap_or_else(unread));
    }
    findings
}

fn rpc(
    host: &str,
    probe: &Result<Sighting, RpcFailure>,
    max_head_age: Option<Duration>,
    does_any_work: bool,
) -> Finding {
    let level = if does_any_work { Level::Warn } else { Level::Fail };
    match probe {
        Ok(Sighting { head_ahead, .. })
            if max_head_age.is_some_and(|age| -head_ahead > age.as_secs().cast_signed()) =>
        {
            let detail = format!("the newest block at {host} is {} s old by this machine's clock", -head_ahead);
            fail("rpc", detail, "replace it in chain.rpc_urls, unless the clock is wrong")
        }
        Ok(_) => ok("rpc", format!("{host} answers, with the right chain id")),
        Err(cause @ RpcFailure::WrongChain { .. }) => {
            fail("chain id", format!("wrong chain id: {cause}"), "correct chain.rpc_urls or chain.chain_id")
        }
        Err(cause) => {
            Finding { level, ..fail("rpc", format!("no answer from {cause}"), "replace it in chain.rpc_urls") }
        }
    }
}

/// One RPC that agrees with us clears our clock.
fn clock(sightings: &[&Sighting]) -> Finding {
    let by_dates = sightings.iter().filter_map(|it| it.clock_ahead).min_by_key(|ahead| ahead.abs());
    let by_blocks = sightings.iter().map(|it| it.head_ahead).min().filter(|&ahead| ahead > HEAD_AHEAD_SECONDS_MAX);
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
    let registered = match register::registered_urls(contracts, provider).await? {
        None => fail("registration", format!("provider {provider} is not registered"), CURE),
        Some(urls) if urls.iter().any(is_own) => ok("registration", format!("at {}", urls.join(", "))),
        Some(urls) => {
            let detail = format!("at [{}], which has neither api.public_url nor api.shared_url", urls.join(", "));
            warn("registration", detail, "run `pombal register` with every URL that clients should use")
        }
    };
    let (steps, stream) = (register::plan(contracts, provider, &[]).await?, assignments_stream(provider));
    let assignments = match steps.first().map(|step| step.kind) {
        Some(StepKind::CreateStream) => fail("assignments", format!("the stream {stream} is missing"), CURE),
        Some(StepKind::OpenStream) => fail("assignments", format!("the public may not subscribe to {stream}"), CURE),
        _ => ok("assignments", format!("the stream {stream} exists and is public")),
    };
    Ok(vec![registered, assignments])
}
