//! `pombal audit`, and the records that other commands leave for it.

use std::{env, fs};

use anyhow::Context;
use clap::Args;
use pombal_cluster::Operator;
use pombal_node::{clock, config::Config};
use pombal_proto::archive::{AuditRecord, DumpRequest, FIRST_FORMAT};
use serde_json::json;

use super::point::{Point, point, time};
use crate::terminal::{remark, say};

const REASON_CHARACTERS_MAX: usize = 500;
/// Only a list of many streams is longer, and it is cut.
const DETAIL_CHARACTERS_MAX: usize = 8000;

#[derive(Args)]
pub struct Audit {
    /// Only the records from this time on, like 2026-09-10T00:00:00Z
    #[arg(long, value_name = "TIME", value_parser = point)]
    since: Option<Point>,
    /// Print one JSON object for each record
    #[arg(long)]
    json: bool,
}

#[derive(Args, Default)]
pub struct Reason {
    /// For `pombal audit`: why this is done, such as the number of a notice
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
}

fn reason(text: &str) -> Result<String, String> {
    match text.chars().count() {
        ..=REASON_CHARACTERS_MAX => Ok(text.trim().to_owned()),
        _ => Err(format!("it has more than {REASON_CHARACTERS_MAX} characters")),
    }
}

fn user_at_host() -> String {
    let user = env::var("SUDO_USER").or_else(|_| env::var("USER"));
    let user = user.unwrap_or_else(|_| rustix::process::getuid().as_raw().to_string());
    format!("{user:.64}@{}", fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim())
}

impl Reason {
    pub fn to_record(&self, command: &str, detail: &str) -> AuditRecord {
        AuditRecord {
            at: clock::now_millis(),
            id: rand::random(),
            command: command.to_owned(),
            detail: detail.chars().take(DETAIL_CHARACTERS_MAX).collect(),
            operator: user_at_host(),
            reason: self.reason.clone().unwrap_or_default(),
        }
    }

    /// A command calls this before it acts, so that one which is interrupted is on record too.
    pub async fn record(&self, operator: &Operator, command: &str, detail: &str) -> anyhow::Result<()> {
        if operator.confirmed_status().await?.format == FIRST_FORMAT {
            remark("This leaves no audit record, since not every member has been upgraded yet.");
            return Ok(());
        }
        let added = operator.add_to_audit(self.to_record(command, detail)).await;
        added.context("nothing was done, since the audit record could not be written")
    }
}

impl Audit {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let (_, mut pages) = config.operator()?.dump(DumpRequest { audit: true, ..DumpRequest::default() }).await?;
        let since = self.since.map_or(0, |since| since.target().timestamp);
        let mut count = 0;
        while let Some(page) = pages.next().await? {
            for record in page.audit.into_iter().filter(|record| record.at >= since) {
                let AuditRecord { at, command, detail, operator, reason, .. } = record;
                count += 1;
                if self.json {
                    let reason = Some(reason).filter(|reason| !reason.is_empty());
                    say(
                        json!({ "at": at, "operator": operator, "command": command, "detail": detail, "reason": reason }),
                    )?;
                } else {
                    let reason = if reason.is_empty() { reason } else { format!("  reason: {reason:?}") };
                    say(format!("{}  {operator}  {command}  {detail}{reason}", time(at)))?;
                }
            }
        }
        if count == 0 {
            remark("There is no record.");
        }
        Ok(())
    }
}
