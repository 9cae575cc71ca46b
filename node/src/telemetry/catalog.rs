//! Every metric, with its help text. Series start at zero, so that an alert on a rate sees the first event too.

use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};

use self::Kind::*;

enum Kind {
    Counter,
    /// With a label, and those of its values that exist from the start.
    CounterBy(&'static str, &'static str),
    Gauge,
    GaugeBy(&'static str, &'static str),
    /// Absent until it is set, since a zero would mislead.
    LateGauge,
    Histogram,
}

/// Each name follows `pombal_`.
#[rustfmt::skip]
const METRICS: &[(&str, Kind, &str)] = &[
    ("api_bucket_errors_total", Counter, "Reads that failed because cold messages could not be fetched"),
    ("api_responses_total", CounterBy("status", "200 400 401 403 404 500 503"), "Responses of the read API"),
    ("api_response_seconds", Histogram, "Time until the headers of a response"),
    ("api_storage_errors_total", Counter, "Reads that failed on the disk, or were cut off for a scrub or for space"),
    ("backfill_crowded_places_total", Counter, "Places at which another provider has more rows than one answer holds, and which were passed over"),
    ("backfill_messages_total", CounterBy("outcome", "stored duplicate erased invalid_signature missing_permission"), "Messages fetched from other providers"),
    ("backfill_reserved_bytes", Gauge, "Memory that is set aside for answers from other providers"),
    ("backfill_streams", GaugeBy("state", "complete fetching incomplete private"), "On the leader, assigned streams by how much of their history is here"),
    ("bucket_backup_age_seconds", Gauge, "On the leader, the age of the oldest change that a restore from the bucket would miss"),
    ("bucket_cold_bytes", Gauge, "Stored messages that only the bucket holds"),
    ("bucket_failing", Gauge, "1 while this member's work with the bucket fails"),
    ("bucket_failures_total", Counter, "Requests to the bucket that failed after their retries, or gave damaged bytes"),
    ("bucket_missing_objects", Gauge, "Objects with cold messages that the bucket does not list"),
    ("bucket_object_bytes", Gauge, "The size of the bucket's objects of large messages"),
    ("bucket_requests_total", CounterBy("kind", "put get list delete"), "Requests to the bucket, without their retries"),
    ("bucket_unscrubbed_seconds", Gauge, "On the leader, the age of the oldest erasure whose bytes may still be in the bucket"),
    ("build_info", LateGauge, "1, with the version as a label"),
    ("chain_calls_total", CounterBy("kind", "call logs other"), "Requests sent to RPCs"),
    ("chain_rate_limited_calls_total", Counter, "Requests that an RPC refused as too many"),
    ("chain_reachable", Gauge, "1 if the last poll of the chain succeeded"),
    ("chain_search_complete", Gauge, "1 if every stream that is assigned to the provider is known"),
    ("chain_unanswered_calls_total", Counter, "Calls that no RPC URL answered"),
    ("chain_unsearched_blocks", Gauge, "Blocks that have yet to be searched for assignments"),
    ("clock_offset_seconds", Gauge, "By how much this machine's clock is fast; 0 while it is the one in use"),
    ("cluster_has_leader", Gauge, "1 if this member knows of a leader"),
    ("cluster_is_leader", Gauge, "1 on the leader"),
    ("cluster_is_merging", Gauge, "1 while this member merges a history that is not the cluster's into it"),
    ("cluster_is_stalled", Gauge, "1 while this member does not keep up with the log, or has no leader"),
    ("cluster_lag_entries", Gauge, "Log entries by which this member is behind the furthest"),
    ("cluster_snapshots_received_total", Counter, "Snapshots installed"),
    ("cluster_voters", Gauge, "Members that vote"),
    ("cluster_voters_reachable", Gauge, "Voters that answer this member, itself included"),
    ("connections_evicted_total", CounterBy("kind", "api admin cluster overlay"), "Connections that were closed to make way for others"),
    ("disk_free_bytes", Gauge, "Free space on the data folder's disk"),
    ("disk_reserve_bytes", Gauge, "The free space below which new rows are refused"),
    ("disk_size_bytes", Gauge, "The size of the data folder's disk"),
    ("erasure_scrubs_total", Counter, "Times that erased messages were taken off the disk"),
    ("erasure_unscrubbed_seconds", Gauge, "The age of the oldest erasure whose bytes may still be on this member's disk"),
    ("erasure_within_seconds", LateGauge, "The shortest erasure.within among the members"),
    ("ingest_messages_total", CounterBy("outcome", "stored stored_unverified duplicate spooled spool_full waiting_full over_quota disk_reserve"), "Messages that this member received"),
    ("ingest_seconds", Histogram, "Time from the arrival of a message until it is committed or spooled"),
    ("ingest_waiting_bytes", GaugeBy("place", "memory disk"), "Messages that wait for the chain's answer about their publisher"),
    ("overlay_announcements_total", CounterBy("outcome", "stored not_stored"), "Attempts to store this member's entry for a partition"),
    ("overlay_announcements_waiting", Gauge, "Partitions whose announcement is due and has not begun"),
    ("overlay_connections", Gauge, "Connected Streamr nodes"),
    ("overlay_connections_refused_total", Counter, "Callers dropped for lack of room"),
    ("overlay_dials_failed_total", Counter, "Dials that failed or were forbidden"),
    ("overlay_entries_found_ratio", LateGauge, "The share of the last 50 samples that found this member's entry"),
    ("overlay_entries_refused_total", CounterBy("reason", "malformed full"), "Other nodes' entries that were not held"),
    ("overlay_frames_ignored_total", CounterBy("reason", "malformed unexpected unknown_service"), "Frames received and skipped"),
    ("overlay_frames_unsent_total", CounterBy("reason", "slow_peer too_large"), "Frames not sent to one peer"),
    ("overlay_held_entry_bytes", Gauge, "Entries held for the network's hash table"),
    ("overlay_inbox_waits_total", Counter, "Times that a socket waited for ingest"),
    ("overlay_messages_published_total", Counter, "Messages that this member published"),
    ("overlay_messages_total", CounterBy("outcome", "new duplicate misplaced"), "Stream messages that reached a socket"),
    ("overlay_partitions", Gauge, "Joined partitions"),
    ("overlay_partitions_announced", Gauge, "Partitions in which publishers can find this member"),
    ("overlay_partitions_joining", Gauge, "New partitions that are still searched for nodes that came first"),
    ("overlay_routed_for_others_total", Counter, "Messages and lookups relayed for the network"),
    ("overlay_samples_total", CounterBy("outcome", "listed not_listed no_answer"), "Lookups of this member's entries that an entry point made for it"),
    ("overlay_surveys_total", CounterBy("outcome", "listed not_listed no_answer"), "Lookups of this member's own entries"),
    ("quota_partitions_refused", Gauge, "Assigned partitions that are left out, by a quota, a block or the list of owners"),
    ("recheck_rows_total", CounterBy("outcome", "confirmed removed undecided"), "Unverified rows that this member judged as the leader"),
    ("resident_bytes", Gauge, "Resident memory"),
    ("retention_last_run_timestamp_seconds", Gauge, "When this member, as the leader, last completed a retention run; 0 if never"),
    ("retention_runs_total", CounterBy("outcome", "complete incomplete"), "Retention runs that this member made as the leader"),
    ("retention_streams_held", Gauge, "Streams that seem deleted, and are kept because so many do"),
    ("settings_differing", Gauge, "Settings that delete, drop or open something, and in which members differ"),
    ("spool_bytes", Gauge, "Messages that wait on this member's disk for a quorum"),
    ("spool_drained_total", CounterBy("outcome", "stored duplicate erased expired blocked damaged"), "Rows that have left the spool; damaged ones are lost"),
    ("start_timestamp_seconds", LateGauge, "When this process started"),
    ("stored_bytes", Gauge, "The size of all stored messages"),
    ("stored_rows", Gauge, "Stored messages"),
    ("streams_assigned", Gauge, "Streams that are assigned to the provider"),
    ("tls_certificate_expiry_timestamp_seconds", LateGauge, "When the API's certificate expires; absent without one"),
    ("tls_certificate_missing", Gauge, "1 while the member waits for its first certificate from ACME"),
    ("unverified_rows", GaugeBy("state", "waiting undecidable"), "Rows that were stored while the chain was unreachable"),
];

pub fn declare() {
    for (name, kind, help) in METRICS {
        let name = format!("pombal_{name}");
        match kind {
            Counter | CounterBy(..) => describe_counter!(name.clone(), *help),
            Gauge | GaugeBy(..) | LateGauge => describe_gauge!(name.clone(), *help),
            Histogram => describe_histogram!(name.clone(), *help),
        }
        match kind {
            Counter => counter!(name).increment(0),
            CounterBy(label, values) => {
                values.split(' ').for_each(|value| counter!(name.clone(), *label => value).increment(0))
            }
            Gauge => gauge!(name).set(0),
            GaugeBy(label, values) => values.split(' ').for_each(|value| gauge!(name.clone(), *label => value).set(0)),
            LateGauge | Histogram => {}
        }
    }
    gauge!("pombal_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    gauge!("pombal_start_timestamp_seconds").set(crate::clock::now_seconds() as f64);
}

#[test]
fn the_manual_lists_every_metric() {
    let manual = include_str!("../../../docs/monitoring.md");
    for (name, ..) in METRICS {
        assert!(manual.contains(&format!("| `{name}`")) || manual.contains(&format!("| `{name}{{")), "{name}");
    }
}
