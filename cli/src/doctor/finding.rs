//! `pombal doctor`: looks at a member's settings, its machine and the chain, and changes nothing.

mod chain;
mod machine;
mod members;
mod network;

use serde::Serialize;

use crate::config::Config;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub detail: String,
    /// Absent if all is well.
    pub cure: Option<String>,
}

fn ok(check: &'static str, detail: impl ToString) -> Finding {
    Finding { check, level: Level::Ok, detail: detail.to_string(), cure: None }
}

fn warn(check: &'static str, detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { level: Level::Warn, cure: Some(cure.to_string()), ..ok(check, detail) }
}

fn fail(check: &'static str, detail: impl ToString, cure: impl ToString) -> Finding {
    Finding { level: Level::Fail, ..warn(check, detail, cure) }
}

/// For an error of ours, whose text is a cause, a semicolon and a cure.
fn failure(check: &'static str, error: impl std::fmt::Display) -> Finding {
    let text = format!("{error:#}");
    let (detail, cure) = text.rsplit_once("; ").unwrap_or((&text, "mend that, and run this again"));
    fail(check, detail, cure)
}

pub async fn examine(config: &Config) -> Vec<Finding> {
    let (chain, network, cluster) =
        tokio::join!(chain::examine(config), network::examine(config), machine::cluster(config));
    [machine::key(config), machine::disk(config)].into_iter().chain(chain).chain(network).chain(cluster).collect()
}
