//! Takes erased rows off this member's disk.
//!
//! A purge only hides a row. Its bytes stay in the log, in table files, and in any checkpoint or view made before. A
//! *scrub* removes them from all of these. The spool needs none: its files go as soon as they are committed, and a row
//! that reaches the log after its erasure calls for another scrub.

use std::{io, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{error::blocking, log::trim, member::Member, rows::Database};

const POLL: Duration = Duration::from_millis(100);
const LOOK_INTERVAL_MAX: Duration = Duration::from_secs(60);
/// The longest wait for reads that began before an erasure.
const READ_GRACE_MAX: Duration = Duration::from_secs(3600);

/// Scrubs half of `within` after an erasure, so that one scrub serves many and has time to finish.
pub async fn run(member: Arc<Member>, within: Duration) {
    let look_interval = (within / 16).clamp(POLL, LOOK_INTERVAL_MAX);
    // What is found at the start may be of any age.
    let mut delay = Duration::ZERO;
    loop {
        sleep(look_interval).await;
        let outcome = async {
            if is_due(&member).await? {
                sleep(delay).await;
                scrub(&member, (within / 8).min(READ_GRACE_MAX)).await?;
            }
            io::Result::Ok(())
        };
        delay = match outcome.await {
            Ok(()) => within / 2,
            Err(cause) => {
                tracing::warn!("cannot take erased messages off the disk, and will try again: {cause}");
                Duration::ZERO
            }
        };
    }
}

async fn is_due(member: &Member) -> io::Result<bool> {
    let erased_at = member.rows.applied().borrow().erased_at;
    // A snapshot can bring back what this member had scrubbed and its sender had not.
    Ok(member.log.scrubbed().await? < erased_at || member.rows.with_database(Database::has_unscrubbed).await?)
}

/// Covers every erasure that this member has applied. Older reads get `grace` to finish, and are then broken.
pub async fn scrub(member: &Member, grace: Duration) -> io::Result<()> {
    let _one_at_a_time = member.scrubbing.lock().await;
    if !is_due(member).await? {
        return Ok(());
    }
    let (erased_at, started) = (member.rows.applied().borrow().erased_at, Instant::now());
    member.rows.to_verify.lock().take_if(|lease| lease.index < erased_at);
    while started.elapsed() < grace && member.rows.with_database(move |it| Ok(it.has_views_before(erased_at))).await? {
        sleep(POLL).await;
    }
    member.rows.with_database(move |database| database.scrub(erased_at)).await?;
    trim::purge(member, erased_at).await?;
    member.alarm.check(member.log.compact().await)?;
    loop {
        let rows = member.rows.clone();
        if !blocking(move || rows.has_checkpoints()).await? {
            break;
        }
        sleep(POLL).await;
    }
    member.log.set_scrubbed(erased_at).await?;
    metrics::counter!("pombal_erasure_scrubs_total").increment(1);
    tracing::info!(seconds = started.elapsed().as_secs(), "took erased messages off the disk");
    Ok(())
}
