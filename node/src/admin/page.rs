//! The status page. It has no script and loads nothing, and the markup macro escapes every value.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

use axum::{
    extract::State,
    http::header,
    response::{Html, IntoResponse},
};
use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    Admin, MemberReport, Report,
    activity::{INTERVAL, SAMPLES_KEPT},
    report,
};
use crate::{
    observations,
    policy::backfill::History,
    telemetry::Readings,
    usage::{StreamUsage, describe_obstacles},
};

const STREAMS_SHOWN: usize = 10;
const CHART_HEIGHT: f64 = 40.0;
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'";

pub async fn show(State(admin): State<Arc<Admin>>) -> impl IntoResponse {
    let report = report::gather(&admin).await;
    let readings = Readings::take(&admin.metrics);
    let activity = admin.activity.lock().clone();
    // It goes through all streams.
    let streams = tokio::task::spawn_blocking(move || largest_streams(&admin)).await.unwrap_or_default();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content=(INTERVAL.as_secs());
                link rel="icon" href="data:,";
                title { "Pombal" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { "Pombal " small { (env!("CARGO_PKG_VERSION")) } }
                    p { "Provider " code { (report.provider) } }
                }
                (problems(&report))
                div.cards { (health(&report, &readings)) }
                div.cards {
                    (chart("Messages received", &activity.received))
                    (chart("Requests answered", &activity.answered))
                }
                (members(&report))
                (streams)
                (workers(&report))
            }
        }
    };
    ([(header::CONTENT_SECURITY_POLICY, POLICY), (header::CACHE_CONTROL, "no-store")], Html(page.into_string()))
}

fn problems(report: &Report) -> Markup {
    html! {
        @if !report.problems.is_empty() {
            section.wide {
                h2 { "Needs attention" }
                @for problem in &report.problems {
                    p { span.ill { (problem.detail) } "; " (problem.cure) "." }
                }
            }
        }
    }
}

fn card(title: &str, is_well: bool, verdicts: [&str; 2], detail: String) -> Markup {
    html! {
        section {
            h2 { (title) }
            p.verdict.well[is_well].ill[!is_well] { (verdicts[usize::from(!is_well)]) }
            p.detail { (detail) }
        }
    }
}

fn health(
    Report { leader, members, problems, streams, overlay, chain, bucket, .. }: &Report,
    readings: &Readings,
) -> Markup {
    let answering = members.iter().filter(|member| member.applied.is_some()).count();
    let trouble = if leader.is_some() { "Degraded" } else { "No leader" };
    let is_whole = leader.is_some() && members.iter().all(MemberReport::is_healthy) && problems.is_empty();
    let is_findable = overlay.connections > 0 && overlay.announced == overlay.partitions;
    let [free, reserve, stored] = ["pombal_disk_free_bytes", "pombal_disk_reserve_bytes", "pombal_stored_bytes"]
        .map(|name| ByteSize(readings.sum(name) as u64));
    let announced =
        format!("{} of {} partitions, {} peers", overlay.announced, overlay.partitions, overlay.connections);
    let search = chain.search_gap.as_deref().unwrap_or("every block has been searched");
    let clocks = report::wrong_clocks(members);
    let clocks_detail = if clocks.is_empty() { "No member's clock is off".into() } else { clocks.join(", and ") };
    let unverified = format!("{} rows unverified, {} undecidable", chain.unverified_rows, chain.undecidable_rows);
    html! {
        (card("Cluster", is_whole, ["Healthy", trouble], format!("{answering} of {} members answer", members.len())))
        (card("Chain", readings.sum("pombal_chain_reachable") > 0.0, ["Reachable", "Unreachable"], unverified))
        (card("Assignments", chain.search_gap.is_none(), ["All known", "Searching"], format!("{streams} streams assigned; {search}")))
        (card("Clocks", clocks.is_empty(), ["Agree", "One is wrong"], clocks_detail))
        (card("Overlay", is_findable, ["Announced", "Not announced"], announced))
        (card("Disk", free >= reserve, ["Has room", "In its reserve"], format!("{stored} stored, {free} free")))
        @if let Some(bucket) = bucket {
            @let is_current = bucket.backup_age_seconds.is_some() && !problems.iter().any(|it| matches!(&*it.check, "bucket" | "backup"));
            (card("Bucket", is_current, ["Up to date", "Needs attention"], bucket.describe()))
        }
    }
}

fn chart(title: &str, rates: &VecDeque<f64>) -> Markup {
    let peak = rates.iter().copied().fold(0.0, f64::max);
    let minutes = INTERVAL.as_secs() * SAMPLES_KEPT as u64 / 60;
    html! {
        section {
            h2 { (title) }
            p.verdict { (format!("{:.1}", rates.back().unwrap_or(&0.0))) small { " a second" } }
            svg viewBox=(format!("0 0 {SAMPLES_KEPT} {CHART_HEIGHT}")) preserveAspectRatio="none" role="img" aria-label=(title) {
                @for (slot, rate) in (SAMPLES_KEPT - rates.len()..).zip(rates) {
                    @let height = CHART_HEIGHT * rate / peak.max(1.0);
                    rect x=(slot) y=(format!("{:.1}", CHART_HEIGHT - height)) width="0.8" height=(format!("{height:.1}")) {}
                }
            }
            p.detail { (format!("The last {minutes} minutes, with a peak of {peak:.1}")) }
        }
    }
}

fn members(report: &Report) -> Markup {
    let or_dash = |text: Option<String>| text.unwrap_or("–".into());
    html! {
        section.wide {
            h2 { "Members" }
            table {
                tr { th { "Member" } th { "Address" } th { "Role" } th.number { "Applied" } th.number { "Lag" } th.number { "Spool" } }
                @for member @ MemberReport { id, address, role, applied, lag, spool_bytes, .. } in &report.members {
                    tr {
                        td { code { (id) } @if *id == report.member_id { small { " this one" } } }
                        td { (address) }
                        td.ill[!member.is_healthy()] { (role) }
                        @for number in [applied, lag] { td.number { (or_dash(number.map(|it| it.to_string()))) } }
                        td.number { (or_dash(spool_bytes.map(|bytes| ByteSize(bytes).to_string()))) }
                    }
                }
            }
        }
    }
}

fn workers(report: &Report) -> Markup {
    html! {
        section.wide {
            h2 { "Workers" }
            table {
                tr { th { "Worker" } th { "State" } th { "Last success" } th { "Last error" } }
                @for worker in &report.workers {
                    @let [success, error] = worker.describe().map(|text| text.unwrap_or("–".into()));
                    tr { td { (worker.name) } td.ill[worker.state == "failing"] { (worker.state) } td { (success) } td.id { (error) } }
                }
            }
        }
    }
}

fn largest_streams(admin: &Admin) -> Markup {
    let inventory = admin.cluster.with_catalog(pombal_cluster::Inventory::of);
    let leaders = observations::of_leader(&admin.cluster).unwrap_or_else(|| admin.observations.get());
    let pressure = admin.cluster.disk_pressure();
    let mut streams = StreamUsage::list(&inventory, &admin.settings.rules(), pressure, leaders.listening_since);
    let counts = History::LABELS
        .map(|label| format!("{} {label}", streams.iter().filter(|stream| stream.history == Some(label)).count()));
    let obstacles = describe_obstacles(&streams);
    streams.sort_by_key(|stream| Reverse(stream.bytes));
    streams.truncate(STREAMS_SHOWN);
    html! {
        section.wide {
            h2 { "Largest streams" }
            table {
                tr { th { "Stream" } th { "Role" } th { "State" } th { "History" } th.number { "Rows" } th.number { "Size" } th.number { "Days kept" } }
                @for stream in &streams {
                    tr {
                        td.id { code { (stream.id) } }
                        td { (stream.role) }
                        td title=[&stream.refusal] { (stream.state) }
                        td title=[&stream.history_obstacle] { (stream.describe_history()) }
                        td.number { (stream.rows) }
                        td.number { (ByteSize(stream.bytes).to_string()) }
                        td.number { (stream.kept_days) }
                    }
                }
            }
            @if streams.is_empty() {
                p.detail { "No stream has been assigned to this provider yet." }
            } @else {
                p.detail { "History of all assigned streams: " (counts.join(", ")) "." }
            }
            @for obstacle in obstacles.iter().take(STREAMS_SHOWN) { p.detail { (obstacle) } }
        }
    }
}
