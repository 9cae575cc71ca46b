//! `pombal status`. It asks this member's admin port, so it needs no key.

use std::{
    io::{self, Write},
    net::SocketAddr,
    time::Duration,
};

use anyhow::anyhow;
use bytes::Bytes;
use bytesize::ByteSize;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};

use crate::{
    admin::{MemberReport, Report, wrong_clocks},
    config::Config,
};

const PATIENCE: Duration = Duration::from_secs(5);
const REPORT_BYTES_MAX: usize = 1 << 20;

pub async fn run(config: Config, json: bool) -> anyhow::Result<()> {
    let address = config.admin_address();
    let report = fetch(address).await.map_err(|error| {
        anyhow!("no member answers at {address} ({}); start `pombal serve`, or check admin.listen", error.root_cause())
    })?;
    let out = &mut io::stdout().lock();
    Ok(if json { writeln!(out, "{}", serde_json::to_string(&report)?) } else { print(out, &report) }?)
}

async fn fetch(address: SocketAddr) -> anyhow::Result<Report> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let exchange = async {
        let response = client.get(format!("http://{address}/status").parse()?).await?;
        let body =
            Limited::new(response.into_body(), REPORT_BYTES_MAX).collect().await.map_err(|error| anyhow!(error))?;
        Ok(serde_json::from_slice(&body.to_bytes())?)
    };
    tokio::time::timeout(PATIENCE, exchange).await?
}

fn print(out: &mut impl Write, report: &Report) -> io::Result<()> {
    let Report { provider, cluster_id, member_id, leader, members, streams, overlay, format, chain } = report;
    writeln!(out, "Provider  {provider}")?;
    let state = if leader.is_some() { "" } else { " (no leader; the member's log says what it waits for)" };
    writeln!(out, "Cluster   {}{state}", cluster_id.as_deref().unwrap_or("not formed"))?;
    writeln!(out, "Format    {format}")?;
    writeln!(out, "Streams   {streams} assigned")?;
    if let Some(gap) = &chain.search_gap {
        writeln!(out, "Search    {gap}")?;
    }
    if chain.unverified_rows + chain.undecidable_rows > 0 {
        writeln!(out, "Rows      {} unverified, {} undecidable", chain.unverified_rows, chain.undecidable_rows)?;
    }
    for clock in wrong_clocks(members) {
        writeln!(out, "Clock     {clock}")?;
    }
    writeln!(
        out,
        "Overlay   {} connections, {} of {} partitions announced",
        overlay.connections, overlay.announced, overlay.partitions
    )?;
    writeln!(out)?;
    print_members(out, members, Some(member_id))
}

/// `own` gets a star.
pub fn print_members(out: &mut impl Write, members: &[MemberReport], own: Option<&String>) -> io::Result<()> {
    writeln!(out, "  {:16}  {:11}  {:>9}  {:>6}  {:>10}  ADDRESS", "MEMBER", "ROLE", "APPLIED", "LAG", "SPOOL")?;
    for MemberReport { id, address, role, applied, lag, spool_bytes, .. } in members {
        let mark = if Some(id) == own { '*' } else { ' ' };
        let [applied, lag] = [applied, lag].map(|number| number.map_or("-".into(), |it| it.to_string()));
        let spool = spool_bytes.map_or("-".into(), |bytes| ByteSize(bytes).to_string());
        writeln!(out, "{mark} {id:16}  {role:11}  {applied:>9}  {lag:>6}  {spool:>10}  {address}")?;
    }
    Ok(())
}
