//! Reads events, from RPCs that cap ranges, prune old logs and cut answers short.
//!
//! An empty list proves nothing: some RPCs give one for blocks that they have pruned, or for the part of a wide range
//! that they skipped. So before a search believes a URL, it looks for a *witness*: any log, of any contract, that must be
//! in the answer if the answer is whole. A block's header says whether it has logs, and RPCs keep all headers.

use std::time::{Duration, Instant};

use ethers_core::types::{BlockNumber, Bloom, Filter, Log, U64};
use parking_lot::Mutex;
use pombal_proto::{Address, archive::BlockRange};
use serde::Deserialize;
use serde_json::json;

use crate::{
    EventPage, LogQuery, Priority, Settings,
    events::Events,
    rpc::{CALL_TIMEOUT, Endpoint, Failure, Rpc, Service},
};

const NEWEST_TIMEOUT: Duration = Duration::from_secs(8);
/// A thousand busy blocks can take seven seconds.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(30);
/// Ranges of this many blocks are believed without a witness that they are not cut short.
const NARROW_BLOCKS: u64 = 100;
/// The caps that RPCs have below that, and above it.
const NARROWER: [u64; 4] = [50, 10, 5, 1];
const WIDER: [u64; 3] = [10_000, 2000, 500];
/// An RPC's limits can change, so what we have learned of them is forgotten after this long.
const MEMORY: Duration = Duration::from_secs(600);
/// Witnesses are looked for this far behind the head, where a lagging node has them too.
const SETTLED_BLOCKS: u64 = 16;
/// How many narrow ranges are searched for a registry's log, where no other log can be had as a witness.
const WITNESS_RANGES_MAX: u64 = 20;

pub struct Logs {
    rpc: Rpc,
    events: Events,
    from_block: u64,
    /// One for each RPC URL.
    limits: Vec<Mutex<Limits>>,
}

/// What one URL allows. Each finding has its time.
#[derive(Default)]
struct Limits {
    /// Its cap on ranges, if that is under [`NARROW_BLOCKS`].
    narrow_cap: Option<(u64, Instant)>,
    /// The widest range that it has been seen to answer whole.
    proven_width: Option<(u64, Instant)>,
    oldest_logs: Option<(OldestLogs, Instant)>,
    /// How many blocks the next step of a search tries. It shrinks after a failure and grows after a success.
    step: Option<u64>,
}

/// What a URL says when it is asked for the logs of the registries' first blocks.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OldestLogs {
    /// It has them, and so all later ones.
    Shown,
    /// It says so when it lacks logs, so what it does answer is whole.
    Refused,
    /// It may be one that answers for pruned blocks with an empty list.
    Empty,
}

fn remembered<T: Copy>(finding: Option<(T, Instant)>) -> Option<T> {
    finding.filter(|(_, at)| at.elapsed() < MEMORY).map(|(value, _)| value)
}

pub(crate) enum Witness {
    Found(Box<Log>),
    /// The block has no logs.
    EmptyBlock,
    /// The block has logs, and the RPC shows none.
    Missing,
    /// The RPC will not list all of a block's logs.
    Refused,
}

/// Whether a wide range is answered whole.
pub(crate) enum Whole {
    /// The witnesses span this many blocks.
    Yes {
        blocks: u64,
    },
    CutShort,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    logs_bloom: Bloom,
}

/// The newest `blocks` blocks of the range.
pub(crate) fn newest_of(range: BlockRange, blocks: u64) -> BlockRange {
    BlockRange { first: range.first.max(range.last.saturating_sub(blocks - 1)), ..range }
}

fn within(filter: &Filter, range: BlockRange) -> Filter {
    filter.clone().from_block(range.first).to_block(range.last)
}

impl Logs {
    pub fn new(rpc: Rpc, settings: &Settings, provider: Address) -> Logs {
        Logs {
            rpc,
            events: Events::new(settings, provider),
            from_block: settings.from_block,
            limits: settings.rpc_urls.iter().map(|_| Mutex::default()).collect(),
        }
    }

    /// Tries each URL until one answers.
    pub async fn read(&self, query: LogQuery) -> Result<EventPage, Failure> {
        let start = if let LogQuery::Again { round, .. } = query { round } else { 0 };
        let mut causes = Vec::new();
        for url in self.rpc.endpoints().ranked(Service::Logs, start) {
            let endpoint = self.endpoint(url);
            let outcome = self.read_from(url, query).await;
            match (&outcome, query) {
                (Ok(_), _) => endpoint.note_success(Service::Logs),
                (Err(Failure::RateLimited(_)), _) => {}
                // The caller falls back on asking for the head, and for a range that the URL is known to allow.
                (Err(failure @ Failure::Refused(_)), LogQuery::Since(_)) => return Err(failure.clone()),
                (Err(_), LogQuery::Newest(_)) | (Err(Failure::NoAnswer(_)), _) => endpoint.note_failure(Service::Logs),
                // A URL that lacks old logs may still be the best for new ones.
                (Err(_), _) => {}
            }
            match outcome {
                Ok((first, logs)) => {
                    return Ok(EventPage {
                        first,
                        events: logs.iter().filter_map(|log| self.events.decode(log)).collect(),
                    });
                }
                Err(failure) => causes.push(failure.to_string()),
            }
        }
        Err(Failure::NoAnswer(causes.join("; ")))
    }

    /// Returns the oldest block that was read, and the logs.
    async fn read_from(&self, url: usize, query: LogQuery) -> Result<(u64, Vec<Log>), Failure> {
        let everything = self.events.everything();
        let cap = self.narrow_cap(url);
        match query {
            LogQuery::Newest(range) => self.read_newest(url, &everything, newest_of(range, cap)).await,
            LogQuery::Since(_) if cap < NARROW_BLOCKS => Err(Failure::Refused("it caps ranges too narrowly".into())),
            LogQuery::Since(first) => {
                let filter = everything.from_block(first).to_block(BlockNumber::Latest);
                Ok((first, self.get(url, &filter, Priority::Head).await?))
            }
            LogQuery::Again { range, .. } => {
                let range = newest_of(range, cap);
                Ok((range.first, self.get(url, &within(&everything, range), Priority::Background).await?))
            }
            LogQuery::Assignments(range) => self.search(url, &self.events.assignments(), range).await,
            LogQuery::Streams(range) => self.search(url, &self.events.streams(), range).await,
        }
    }

    /// Every RPC has the newest blocks' logs, so here a refusal tells us of its cap on ranges.
    async fn read_newest(&self, url: usize, filter: &Filter, range: BlockRange) -> Result<(u64, Vec<Log>), Failure> {
        let mut part = range;
        let mut refused = None;
        let logs = loop {
            let narrower = NARROWER.into_iter().find(|&narrower| narrower < part.blocks());
            match (self.get_newest(url, filter, part).await, narrower) {
                (Err(Failure::Refused(_)), Some(narrower)) => {
                    (refused, part) = (Some(part), newest_of(range, narrower))
                }
                (outcome, _) => break outcome?,
            }
        };
        // The refusal may have been a passing fault, and a cap that is not there would multiply our calls.
        if let Some(wider) = refused
            && let Err(Failure::Refused(_)) = self.get_newest(url, filter, wider).await
        {
            self.limits[url].lock().narrow_cap = Some((part.blocks(), Instant::now()));
        }
        Ok((part.first, logs))
    }

    async fn get_newest(&self, url: usize, filter: &Filter, range: BlockRange) -> Result<Vec<Log>, Failure> {
        match self.get(url, &within(filter, range), Priority::Head).await {
            // The node is behind the one that gave the head. What it lacks is read with the next poll's overlap.
            Err(failure) if failure.is_lag() => {
                self.get(url, &within(filter, range).to_block(BlockNumber::Latest), Priority::Head).await
            }
            outcome => outcome,
        }
    }

    /// One step backwards from the end of the range, as wide as the URL is known to answer whole.
    async fn search(&self, url: usize, filter: &Filter, range: BlockRange) -> Result<(u64, Vec<Log>), Failure> {
        let narrow = self.narrow_cap(url);
        let step = self.limits[url].lock().step.unwrap_or(u64::MAX).min(range.blocks());
        let is_wide = step > NARROW_BLOCKS && narrow == NARROW_BLOCKS;
        let mut width = step.min(if is_wide { self.proven_width(url).await? } else { narrow });
        loop {
            let part = newest_of(range, width);
            let attempt = async {
                let logs = self.get(url, &within(filter, part), Priority::Background).await?;
                // Afterwards, because pruning goes on meanwhile.
                self.check_not_pruned(url, part).await?;
                Ok(logs)
            };
            match attempt.await {
                Ok(logs) => {
                    let step = &mut self.limits[url].lock().step;
                    *step = step.map(|step| step.saturating_mul(2));
                    return Ok((part.first, logs));
                }
                Err(failure @ Failure::RateLimited(_)) => return Err(failure),
                Err(failure) => {
                    // The range may be too wide, too slow to search, or reach back too far.
                    let is_narrowest = width == 1;
                    width = width.div_ceil(4);
                    self.limits[url].lock().step = Some(width);
                    if is_narrowest || !matches!(failure, Failure::Refused(_)) {
                        return Err(failure);
                    }
                }
            }
        }
    }

    /// RPCs prune from the oldest block on. So the range is whole if its oldest block with any logs still has them.
    async fn check_not_pruned(&self, url: usize, range: BlockRange) -> Result<(), Failure> {
        if self.keeps_all(url).await? {
            return Ok(());
        }
        let refused = |reason: String| Err(Failure::Refused(format!("{}: {reason}", self.endpoint(url).host())));
        for block in range.first..=range.last {
            match self.witness(url, block).await? {
                Witness::Found(_) => break,
                // Some RPCs list only the logs of a contract that is named.
                Witness::Refused if self.oldest_logs(url).await? == OldestLogs::Refused => break,
                Witness::Refused if self.shows_registry_log_up_to(url, block).await? => break,
                Witness::Refused => return refused(format!("it shows no log from block {block} or just before")),
                Witness::Missing => return refused(format!("it no longer has the logs of block {block}")),
                Witness::EmptyBlock if block - range.first < NARROW_BLOCKS => {}
                Witness::EmptyBlock => return refused("too many empty blocks to check in one step".into()),
            }
        }
        Ok(())
    }

    pub(crate) async fn keeps_all(&self, url: usize) -> Result<bool, Failure> {
        Ok(self.oldest_logs(url).await? == OldestLogs::Shown)
    }

    async fn oldest_logs(&self, url: usize) -> Result<OldestLogs, Failure> {
        if let Some(known) = remembered(self.limits[url].lock().oldest_logs) {
            return Ok(known);
        }
        let first_blocks = BlockRange { first: self.from_block, last: self.from_block + self.narrow_cap(url) - 1 };
        let filter = within(&self.events.registries(), first_blocks);
        let mut found = OldestLogs::Refused;
        // One refusal may be a passing fault.
        for _ in 0..3 {
            found = match self.get(url, &filter, Priority::Background).await {
                Ok(logs) if logs.is_empty() => OldestLogs::Empty,
                Ok(_) => OldestLogs::Shown,
                Err(Failure::Refused(_)) => continue,
                Err(failure) => return Err(failure),
            };
            break;
        }
        self.limits[url].lock().oldest_logs = Some((found, Instant::now()));
        Ok(found)
    }

    async fn shows_registry_log_up_to(&self, url: usize, block: u64) -> Result<bool, Failure> {
        let width = self.narrow_cap(url);
        for last in (0..WITNESS_RANGES_MAX).map_while(|step| block.checked_sub(step * width)) {
            if self.any_registry_log(url, newest_of(BlockRange { first: 0, last }, width)).await?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn proven_width(&self, url: usize) -> Result<u64, Failure> {
        if let Some(width) = remembered(self.limits[url].lock().proven_width) {
            return Ok(width);
        }
        let head = self.rpc.head(Priority::Background).await?.number;
        let mut proven = NARROW_BLOCKS;
        for width in WIDER {
            if let Some(Whole::Yes { blocks }) = self.answers_whole(url, head, width).await? {
                proven = blocks.max(NARROW_BLOCKS);
                break;
            }
        }
        self.limits[url].lock().proven_width = Some((proven, Instant::now()));
        Ok(proven)
    }

    /// Whether a query over about the last `width` blocks shows a witness from each end. `None` if that cannot be told.
    pub(crate) async fn answers_whole(&self, url: usize, head: u64, width: u64) -> Result<Option<Whole>, Failure> {
        let range = newest_of(BlockRange { first: 0, last: head.saturating_sub(SETTLED_BLOCKS) }, width);
        let oldest_part = BlockRange { last: range.last.min(range.first + NARROW_BLOCKS - 1), ..range };
        let mut blocks = Vec::new();
        for (block, near) in [(range.first, oldest_part), (range.last, newest_of(range, NARROW_BLOCKS))] {
            let witness = match self.witness(url, block).await? {
                Witness::Found(log) => Some(*log),
                Witness::Missing => None,
                Witness::EmptyBlock | Witness::Refused => self.any_registry_log(url, near).await?,
            };
            let Some(witness) = witness else { return Ok(None) };
            let mut alike = within(&Filter::new().address(witness.address), range);
            alike.topics.iter_mut().zip(&witness.topics).for_each(|(slot, &topic)| *slot = Some(topic.into()));
            match self.get(url, &alike, Priority::Background).await {
                Ok(logs) if logs.iter().any(|log| log.block_number == witness.block_number) => {}
                Ok(_) => return Ok(Some(Whole::CutShort)),
                Err(failure @ Failure::RateLimited(_)) => return Err(failure),
                Err(_) => return Ok(None),
            }
            blocks.push(witness.block_number.unwrap_or_default().as_u64());
        }
        Ok(Some(Whole::Yes { blocks: blocks[0].abs_diff(blocks[1]) + 1 }))
    }

    pub(crate) async fn witness(&self, url: usize, block: u64) -> Result<Witness, Failure> {
        let request = ("eth_getBlockByNumber", &json!([U64::from(block), false]));
        let header: Header =
            self.rpc.request_from(self.endpoint(url), Priority::Background, request, CALL_TIMEOUT).await?;
        if header.logs_bloom.is_zero() {
            return Ok(Witness::EmptyBlock);
        }
        match self.get(url, &Filter::new().from_block(block).to_block(block), Priority::Background).await {
            Ok(logs) => {
                // The rarest, so that a wide query for its like has a short answer.
                let kin = |log: &Log| logs.iter().filter(|other| other.address == log.address).count();
                let rarest = logs.iter().take(NARROW_BLOCKS as usize).min_by_key(|log| kin(log));
                Ok(rarest.map_or(Witness::Missing, |log| Witness::Found(Box::new(log.clone()))))
            }
            Err(Failure::Refused(_)) => Ok(Witness::Refused),
            Err(failure) => Err(failure),
        }
    }

    async fn any_registry_log(&self, url: usize, range: BlockRange) -> Result<Option<Log>, Failure> {
        match self.get(url, &within(&self.events.registries(), range), Priority::Background).await {
            Ok(logs) => Ok(logs.into_iter().next()),
            Err(Failure::Refused(_)) => Ok(None),
            Err(failure) => Err(failure),
        }
    }

    /// Whether the URL takes a search of this range, whatever it answers.
    pub(crate) async fn accepts(&self, url: usize, range: BlockRange) -> Result<bool, Failure> {
        match self.get(url, &within(&self.events.assignments(), range), Priority::Background).await {
            Ok(_) => Ok(true),
            Err(Failure::Refused(_)) => Ok(false),
            Err(failure) => Err(failure),
        }
    }

    async fn get(&self, url: usize, filter: &Filter, priority: Priority) -> Result<Vec<Log>, Failure> {
        let timeout = if priority == Priority::Head { NEWEST_TIMEOUT } else { SEARCH_TIMEOUT };
        self.rpc.request_from(self.endpoint(url), priority, ("eth_getLogs", &json!([filter])), timeout).await
    }

    fn endpoint(&self, url: usize) -> &Endpoint {
        &self.rpc.endpoints().all()[url]
    }

    fn narrow_cap(&self, url: usize) -> u64 {
        remembered(self.limits[url].lock().narrow_cap).unwrap_or(NARROW_BLOCKS)
    }
}
