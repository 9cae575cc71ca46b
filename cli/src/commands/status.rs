//! `pombal status`. It asks this member's admin port, so it needs no key.

use std::{net::SocketAddr, time::Duration};

use anyhow::{anyhow, bail};
use bytes::Bytes;
use bytesize::ByteSize;
use http_body_util::{BodyExt, Limited};
use pombal_client::{http_client, tls};
use pombal_node::{
    admin::{MemberReport, Report, WorkerReport, wrong_clocks},
    config::Config,
};
use rustls::RootCertStore;

use crate::terminal::{say, say_json, say_table};

const TIMEOUT: Duration = Duration::from_secs(5);
const REPORT_BYTES_MAX: usize = 1 << 20;

pub async fn run(config: Config, json: bool) -> anyhow::Result<()> {
    let address = config.admin_address();
    let body = fetch(address).await.map_err(|error| {
        anyhow!("no member answers at {address} ({}); start `pombal serve`, or check admin.listen", error.root_cause())
    })?;
    let Ok(report) = serde_json::from_slice::<Report>(&body) else {
        bail!(
            "what answers at {address} is no member of this release; restart the member with it, or check admin.listen"
        )
    };
    if json { say_json(&report) } else { print(&report) }
}

async fn fetch(address: SocketAddr) -> anyhow::Result<Bytes> {
    // The admin port speaks plain HTTP.
    let client = http_client(tls::config(RootCertStore::empty())?)?;
    let response = client.get(format!("http://{address}/status")).timeout(TIMEOUT).send().await?;
    let body = Limited::new(reqwest::Body::from(response), REPORT_BYTES_MAX).collect().await;
    Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

fn print(report: &Report) -> anyhow::Result<()> {
    let Report { provider, cluster_id, leader, members, streams, overlay, format, chain, .. } = report;
    say(format!("Provider  {provider}"))?;
    let state = if leader.is_some() { "" } else { " (no leader; the member's log says what it waits for)" };
    say(format!("Cluster   {}{state}", cluster_id.as_deref().unwrap_or("not formed")))?;
    match report.format_held_back_by.as_slice() {
        [] => say(format!("Format    {format}"))?,
        addresses => say(format!("Format    {format}, held back by {}", addresses.join(", ")))?,
    }
    say(format!("Streams   {streams} assigned"))?;
    if let Some(bucket) = &report.bucket {
        say(format!("Bucket    {}: {}", bucket.url, bucket.describe()))?;
    }
    if let Some(gap) = &chain.search_gap {
        say(format!("Search    {gap}"))?;
    }
    if chain.unverified_rows + chain.undecidable_rows > 0 {
        say(format!("Rows      {} unverified, {} undecidable", chain.unverified_rows, chain.undecidable_rows))?;
    }
    for clock in wrong_clocks(members) {
        say(format!("Clock     {clock}"))?;
    }
    for problem in &report.problems {
        say(format!("Problem   {}; {}", problem.detail, problem.cure))?;
    }
    say(format!(
        "Overlay   {} connections, {} of {} partitions announced",
        overlay.connections, overlay.announced, overlay.partitions
    ))?;
    say("")?;
    print_members(members, Some(&report.member_id))?;
    say("")?;
    print_workers(&report.workers)
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// `own` gets a star.
pub fn print_members(members: &[MemberReport], own: Option<&String>) -> anyhow::Result<()> {
    let row = |MemberReport { id, address, role, applied, lag, spool_bytes, .. }: &MemberReport| {
        let mark = if Some(id) == own { '*' } else { ' ' };
        [
            format!("{mark} {id}"),
            role.clone(),
            or_dash(*applied),
            or_dash(*lag),
            or_dash(spool_bytes.map(ByteSize)),
            address.clone(),
        ]
    };
    say_table(["  MEMBER", "ROLE", "APPLIED", "LAG", "SPOOL", "ADDRESS"], &[2, 3, 4], members.iter().map(row))
}

fn print_workers(workers: &[WorkerReport]) -> anyhow::Result<()> {
    let row = |worker: &WorkerReport| {
        let [success, error] = worker.describe().map(or_dash);
        [format!("  {}", worker.name), worker.state.clone(), success, error]
    };
    say_table(["  WORKER", "STATE", "LAST SUCCESS", "LAST ERROR"], &[], workers.iter().map(row))
}
