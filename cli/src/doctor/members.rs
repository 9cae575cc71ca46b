//! What the running members say of the search for assignments, of their clocks, their settings and their releases.

use pombal_cluster::{Inventory, Status};
use pombal_node::{
    admin::{holding_format_back, member_reports, problems, wrong_clocks},
    observations::{self, describe_gap},
    usage::held_in_inventory,
};

use super::finding::{Finding, fail, ok, warn};

pub fn examine(status: &Status, inventory: &Inventory) -> Vec<Finding> {
    let others = [search(status), clocks(status), format(status), unverified(inventory)].into_iter().flatten();
    failures(status, held_in_inventory(inventory)).chain(others).collect()
}

pub fn failures(status: &Status, held_streams: usize) -> impl Iterator<Item = Finding> {
    problems(status, held_streams).into_iter().map(|it| fail(&it.check, it.detail, it.cure))
}

fn search(status: &Status) -> Option<Finding> {
    let observations = observations::of_search(status)?;
    Some(match describe_gap(&observations) {
        None => ok("search", "every stream that is assigned to the provider is known"),
        Some(gap) if observations.search_obstacle.is_empty() => warn("search", gap, "wait, or set chain.graph_url"),
        Some(gap) => fail("search", gap, "set a working chain.graph_url, or add an RPC that keeps old logs"),
    })
}

fn clocks(status: &Status) -> Option<Finding> {
    let wrong = wrong_clocks(&member_reports(status));
    let cure = "keep it with NTP, though that member goes by the others' or the chain's time meanwhile";
    (!wrong.is_empty()).then(|| fail("clocks", wrong.join(", and "), cure))
}

fn format(status: &Status) -> Option<Finding> {
    let behind = holding_format_back(status);
    let detail = format!("the cluster stays at format {} for the sake of {}", status.format, behind.join(", "));
    (!behind.is_empty()).then(|| warn("format", detail, "upgrade and start them"))
}

fn unverified(inventory: &Inventory) -> Option<Finding> {
    let rows: u64 = inventory.streams.iter().map(|stream| stream.undecidable_rows).sum();
    let detail =
        format!("{rows} rows came during an outage, and the chain can no longer say whether they were allowed");
    (rows > 0).then(|| warn("unverified", detail, "keep them, or judge them by today's chain with `pombal recheck`"))
}
