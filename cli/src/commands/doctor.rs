//! `pombal doctor`.

use anyhow::ensure;
use pombal_node::config::Config;
use serde_json::json;

use crate::{
    doctor::{self, Finding, Level},
    terminal::{tell, tell_json},
};

pub async fn run(config: Config, json: bool) -> anyhow::Result<()> {
    let findings = doctor::examine(&config).await;
    let failed = findings.iter().filter(|finding| finding.level == Level::Fail).count();
    if json {
        tell_json(&json!({ "ok": failed == 0, "checks": findings }))?;
    }
    for Finding { check, level, detail, cure } in findings.iter().filter(|_| !json) {
        let mark = match level {
            Level::Ok => "ok",
            Level::Warn => "WARN",
            Level::Fail => "FAIL",
        };
        tell(format!(
            "{mark:4}  {check:12}  {detail}{}",
            cure.as_ref().map(|cure| format!("; {cure}")).unwrap_or_default()
        ))?;
    }
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}
