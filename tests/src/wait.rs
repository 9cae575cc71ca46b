//! Waiting for conditions instead of for time.

use std::time::Duration;

/// How long any one step may take. Generous, because only a failing test waits it out.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// `anyhow::ensure!` as a value, for the body of a check.
#[macro_export]
macro_rules! holds {
    ($($condition:tt)+) => {{
        anyhow::ensure!($($condition)+);
        anyhow::Ok(())
    }};
}

/// Polls until `check` succeeds. After [`TIMEOUT`], panics with its last error.
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    eventually_within(TIMEOUT, what, check).await
}

/// The same, for work that takes a good part of [`TIMEOUT`] even on an idle machine.
pub async fn eventually_within<T>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> anyhow::Result<T>) -> T {
    let mut last_error = None;
    let polling = async {
        loop {
            match check().await {
                Ok(value) => return value,
                Err(error) => last_error = Some(error),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    match (tokio::time::timeout(limit, polling).await, last_error) {
        (Ok(value), _) => value,
        (Err(_), Some(error)) => panic!("gave up waiting until {what}: {error:#}"),
        (Err(_), None) => panic!("gave up waiting until {what}: the first check never returned"),
    }
}
