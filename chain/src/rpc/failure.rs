//! What an RPC's error means.
//!
//! JSON-RPC has no agreed codes for a revert or a rate limit, so each vendor's words have to be recognised. Whatever is
//! not recognised is a refusal, which is never taken for a no.

use ethers_providers::{JsonRpcError, ProviderError, RpcError};
use http::StatusCode;

use crate::Unreachable;

/// What geth, Bor, Erigon and anvil say when the EVM ran the call and the call failed.
const EXECUTION_FAILURES: [&str; 11] = [
    "revert",
    "out of gas",
    "outofgas",
    "evm error",
    "invalid opcode",
    "invalid jump",
    "stack underflow",
    "stack limit reached",
    "write protection",
    "return data out of bounds",
    "gas uint64 overflow",
];
const RATE_LIMITS: [&str; 9] = [
    "rate limit",
    "rate-limit",
    "ratelimit",
    "request rate",
    "request limit",
    "too many requests",
    "per second",
    "throughput",
    "capacity",
];
/// "Limit exceeded" in EIP-1474. Some RPCs also use it for a search that is too wide.
const LIMIT_EXCEEDED: i64 = -32005;
const TOO_WIDE: [&str; 4] = ["range", "results", "block", "size"];
const UNKNOWN_BLOCK: [&str; 4] = ["beyond", "unknown block", "not found", "future"];

/// Each text starts with the RPC's host.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The EVM ran the call, and the call failed. Of all failures, only this is an answer.
    #[error("{0}")]
    Reverted(String),
    /// Asking more slowly will help.
    #[error("{0}")]
    RateLimited(String),
    /// The RPC is there, and will not answer this request: it is too large, say, or about a block that the RPC lacks.
    #[error("{0}")]
    Refused(String),
    #[error("{host} serves chain {theirs}, but chain.chain_id is {ours}")]
    WrongChain { host: String, theirs: u64, ours: u64 },
    #[error("{0}")]
    NoAnswer(String),
}

impl Failure {
    /// The kind of failure that an HTTP status, and the JSON-RPC error that came with it if any, stand for.
    pub fn kind_of(status: StatusCode, error: Option<&JsonRpcError>) -> fn(String) -> Failure {
        let (code, message) = error.map_or((0, String::new()), |error| (error.code, error.message.to_lowercase()));
        let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
        // A revert comes first, because a stranger's contract chooses its text.
        if code == 3 || says(&EXECUTION_FAILURES) {
            Failure::Reverted
        } else if status == StatusCode::TOO_MANY_REQUESTS
            || code == 429
            || says(&RATE_LIMITS)
            || (code == LIMIT_EXCEEDED && !says(&TOO_WIDE))
        {
            Failure::RateLimited
        } else if error.is_some() || status.is_client_error() {
            Failure::Refused
        } else {
            Failure::NoAnswer
        }
    }

    /// Whether it seems to come from a node that has yet to see a block that the request names.
    pub fn is_lag(&self) -> bool {
        matches!(self, Failure::Refused(text) if UNKNOWN_BLOCK.iter().any(|word| text.to_lowercase().contains(word)))
    }
}

impl From<Failure> for Unreachable {
    fn from(failure: Failure) -> Unreachable {
        Unreachable(failure.to_string())
    }
}

impl RpcError for Failure {
    fn as_error_response(&self) -> Option<&JsonRpcError> {
        None
    }

    fn as_serde_error(&self) -> Option<&serde_json::Error> {
        None
    }
}

impl From<Failure> for ProviderError {
    fn from(failure: Failure) -> ProviderError {
        ProviderError::JsonRpcClientError(Box::new(failure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_are_told_apart() {
        for (status, error, expected) in [
            (200, Some((3, "execution reverted: rate limit")), "Reverted"),
            (200, Some((-32000, "out of gas")), "Reverted"),
            (200, Some((-32603, "EVM error OutOfGas")), "Reverted"),
            (429, None, "RateLimited"),
            (200, Some((-32005, "limit exceeded")), "RateLimited"),
            (200, Some((-32007, "15/second request limit reached")), "RateLimited"),
            (200, Some((-32005, "query returned more than 10000 results")), "Refused"),
            (400, Some((35, "ranges over 100 blocks are not supported")), "Refused"),
            (200, Some((-32000, "missing trie node")), "Refused"),
            (413, None, "Refused"),
            (502, None, "NoAnswer"),
        ] {
            let error = error.map(|(code, message)| JsonRpcError { code, message: message.into(), data: None });
            let failure = Failure::kind_of(StatusCode::from_u16(status).unwrap(), error.as_ref())(String::new());
            assert!(format!("{failure:?}").starts_with(expected), "{status} {error:?} is {failure:?}");
        }
    }
}
