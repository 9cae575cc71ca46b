//! Measures each RPC URL by itself, for an operator who wants to know what it is good for.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use backon::{ConstantBuilder, Retryable};
use ethers_core::types::{Bytes, H160, U64};
use futures::future::join_all;
use pombal_proto::archive::BlockRange;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    Contracts, Priority, Unreachable,
    logs::{Whole, Witness, newest_of},
    rpc::{CALL_TIMEOUT, Endpoint, Failure, MULTICALL},
};

/// The caps on ranges that RPCs are known to have.
const USUAL_CAPS: [u64; 11] = [1, 5, 10, 50, 100, 500, 1000, 2000, 5000, 10_000, 100_000];
const EMPTY_BLOCKS_MAX: usize = 8;
const RETRY_AFTER_RATE_LIMIT: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(500)).with_max_times(8);

pub struct RpcProbe {
    pub host: String,
    pub outcome: Result<Measurements, ProbeFailure>,
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeFailure {
    #[error("{0}")]
    WrongChain(String),
    #[error("{0}")]
    NoAnswer(String),
}

pub struct Measurements {
    /// The number of its newest block.
    pub head: u64,
    /// By how many seconds its newest block is dated ahead of this machine's clock.
    pub head_ahead: i64,
    /// The same for the server's own clock, if it tells that.
    pub clock_ahead: Option<i64>,
    pub limits: Result<Limits, Unreachable>,
}

pub struct Limits {
    /// The widest of the usual ranges that it searches for logs. Zero if it searches none.
    pub log_range: u64,
    /// It takes a range of that width, and silently leaves part of it out.
    pub cuts_ranges_short: bool,
    /// About how many blocks back it has logs. `None` if it has all that the registries have made.
    pub log_depth: Option<u64>,
    /// The same for state.
    pub state_depth: Option<u64>,
    pub has_multicall: bool,
}

pub async fn each_url(contracts: &Contracts) -> Vec<RpcProbe> {
    let probe = async |(url, endpoint): (usize, &Endpoint)| {
        let outcome = measure(contracts, url, endpoint).await.map_err(|failure| match failure {
            Failure::WrongChain { .. } => ProbeFailure::WrongChain(failure.to_string()),
            _ => ProbeFailure::NoAnswer(failure.to_string()),
        });
        RpcProbe { host: endpoint.host().to_owned(), outcome }
    };
    join_all(contracts.rpc.endpoints().all().iter().enumerate().map(probe)).await
}

async fn with_retries<T, F: Future<Output = Result<T, Failure>>>(attempt: impl FnMut() -> F) -> Result<T, Failure> {
    attempt.retry(RETRY_AFTER_RATE_LIMIT).when(|failure| matches!(failure, Failure::RateLimited(_))).await
}

async fn measure(contracts: &Contracts, url: usize, endpoint: &Endpoint) -> Result<Measurements, Failure> {
    with_retries(|| contracts.rpc.endpoints().check_chain(endpoint, Instant::now() + CALL_TIMEOUT)).await?;
    let head = with_retries(|| endpoint.fetch_head(CALL_TIMEOUT)).await?;
    let seconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed();
    let now = seconds(SystemTime::now());
    Ok(Measurements {
        head: head.number,
        head_ahead: head.timestamp.cast_signed().saturating_sub(now),
        clock_ahead: endpoint.seen_head().and_then(|seen| seen.date).map(|date| seconds(date) - now),
        limits: limits(contracts, url, endpoint, head.number).await.map_err(Unreachable::from),
    })
}

async fn limits(contracts: &Contracts, url: usize, endpoint: &Endpoint, head: u64) -> Result<Limits, Failure> {
    let Contracts { logs, rpc, settings, .. } = contracts;
    let all = BlockRange { first: 0, last: head };
    let mut log_range = 0;
    for cap in USUAL_CAPS {
        let range = newest_of(all, cap);
        if !with_retries(|| logs.accepts(url, range)).await? {
            break;
        }
        log_range = range.blocks();
        if range == all {
            break;
        }
    }
    let whole = with_retries(|| logs.answers_whole(url, head, log_range.max(1))).await?;

    let history = head.saturating_sub(settings.from_block);
    // An empty block shows nothing either way, so the next one with logs stands in for it.
    let has_logs = async |block: u64| {
        if !with_retries(|| logs.accepts(url, BlockRange { first: block, last: block })).await? {
            return Ok(false);
        }
        for block in (block..=head).take(EMPTY_BLOCKS_MAX) {
            match with_retries(|| logs.witness(url, block)).await? {
                Witness::EmptyBlock => {}
                witness => return Ok(!matches!(witness, Witness::Missing)),
            }
        }
        Ok(true)
    };
    let code = async |contract: H160, block| {
        let params = json!([contract, block]);
        let request =
            || rpc.request_from::<Bytes>(endpoint, Priority::Background, ("eth_getCode", &params), CALL_TIMEOUT);
        with_retries(request).await
    };
    let has_state = async |block| match code(H160(settings.node_registry.0), json!(U64::from(block))).await {
        Err(Failure::Refused(_)) => Ok(false),
        answer => answer.map(|_| true),
    };
    let keeps_all_logs = with_retries(|| logs.keeps_all(url)).await?;
    Ok(Limits {
        log_range,
        cuts_ranges_short: matches!(whole, Some(Whole::CutShort)),
        log_depth: if keeps_all_logs { None } else { depth(head, history, has_logs).await? },
        state_depth: depth(head, history, has_state).await?,
        has_multicall: !code(H160(MULTICALL.0), json!("latest")).await?.is_empty(),
    })
}

/// How many blocks back from the head `has` holds, to a twentieth. `None` if it holds for all of `history`.
async fn depth(
    head: u64,
    history: u64,
    has: impl AsyncFn(u64) -> Result<bool, Failure>,
) -> Result<Option<u64>, Failure> {
    // From near to far, since an old block that happens to be empty says nothing of the ones after it.
    let (mut kept, mut lost) = (0, 16.min(history));
    while has(head - lost).await? {
        if lost == history {
            return Ok(None);
        }
        (kept, lost) = (lost, lost.saturating_mul(8).min(history));
    }
    while lost - kept > 1 + kept / 20 {
        let middle = kept.midpoint(lost);
        if has(head - middle).await? { kept = middle } else { lost = middle }
    }
    Ok(Some(kept + 1))
}
