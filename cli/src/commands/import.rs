//! `pombal import`.

use std::path::PathBuf;

use anyhow::bail;
use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use pombal_client::{BaseUrl, history::Source};
use pombal_node::{
    certificates,
    config::{Config, read_key},
};
use pombal_proto::{StreamId, archive::TombstoneRecord, limits::PARTITIONS_MAX};
use serde_json::json;

use super::audit::Reason;
use crate::{
    import::{self, Importer, Options, missing::count_by_stream, node::Outcome},
    terminal::{confirm, remark, tell, tell_json},
};

#[derive(Args)]
#[command(group(ArgGroup::new("origin").required(true)))]
pub struct Import {
    /// An export, or - for standard input
    #[arg(group = "origin")]
    file: Option<PathBuf>,
    /// A running Pombo or plain Streamr storage node
    #[arg(long, value_name = "URL", group = "origin")]
    from: Option<BaseUrl>,
    /// Only this stream; may be repeated [default: all in the file, or all that are assigned to this provider]
    #[arg(long = "stream", value_name = "ID")]
    streams: Vec<StreamId>,
    /// Read and check everything, and store nothing
    #[arg(long)]
    dry_run: bool,
    /// Leave out rows that are past this provider's retention, instead of refusing to start
    #[arg(long)]
    drop_expired: bool,
    /// Erase the rows that are here and that the node no longer has, as after a purge there
    #[arg(long, requires = "from", conflicts_with = "dry_run")]
    erase_missing: bool,
    /// An account that may read the private streams
    #[arg(long, value_name = "FILE", requires = "from")]
    key_file: Option<PathBuf>,
    /// Do not ask before it erases rows that are here, or blocks streams
    #[arg(long)]
    yes: bool,
    /// How many partitions to read of each stream [default: as the chain says]
    #[arg(long, value_name = "N", requires = "from", value_parser = clap::value_parser!(u32).range(1..=i64::from(PARTITIONS_MAX)))]
    partitions: Option<u32>,
    /// Where an import from a node keeps its place
    #[arg(long, value_name = "FILE", default_value = "pombal-import.json")]
    state: PathBuf,
    /// How long the node may be silent before it is asked again
    #[arg(long, value_name = "TIME", default_value = "30s")]
    timeout: humantime::Duration,
    /// Also trust the certificates in this PEM file
    #[arg(long, value_name = "FILE", requires = "from")]
    ca_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Import {
    async fn offer_erasure(&self, importer: &Importer, missing: Vec<TombstoneRecord>) -> anyhow::Result<()> {
        let (Some(url), count @ 1..) = (&self.from, missing.len()) else { return Ok(()) };
        if self.erase_missing {
            for TombstoneRecord { stream_id, partition, timestamp, sequence, .. } in &missing {
                remark(format!("missing {:?} at {timestamp}:{sequence}", format!("{stream_id}#{partition}")));
            }
        }
        for (stream, count) in count_by_stream(&missing) {
            remark(format!("{stream}: {count} rows are here that the node has purged, has let expire or never had."));
        }
        if !self.erase_missing {
            remark("To list them and erase them, run this again with --erase-missing.");
            return Ok(());
        }
        confirm("erase", self.yes)?;
        let streams = Vec::from_iter(count_by_stream(&missing).into_keys()).join(", ");
        let detail = format!("erased {count} rows that {} lacks, in {streams}", url.as_str());
        Reason::default().record(&importer.operator, "import", &detail).await?;
        importer.operator.erase(missing).await?;
        remark(format!("Erased {count} rows."));
        Ok(())
    }

    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let mut streams: Vec<_> = self.streams.iter().map(StreamId::canonical).collect();
        streams.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        streams.dedup();
        let mut importer =
            Importer::new(&config, Options { streams, is_dry_run: self.dry_run, may_drop_expired: self.drop_expired })
                .await?;
        let search_gap = importer.search_gap.clone().filter(|_| self.from.is_some() && importer.may_lack_streams());
        let Outcome { tally, failures, has_stamps, seen } = match (self.from.clone(), &self.file) {
            (Some(url), _) => {
                let trusted = self.ca_file.as_deref().map(|file| ("--ca-file", file));
                let tls = if trusted.is_some() { certificates::client(trusted) } else { config.overlay.tls() };
                let key = self.key_file.as_deref().map(|file| read_key(file, "--key-file")).transpose()?;
                let limits = import::node::limits(self.timeout.into());
                let source = Source { url, http: pombal_client::http_client(tls?)?, key, limits };
                import::node::run(&importer, source, &self.state, self.partitions).await?
            }
            (None, file) => {
                let allow = |count: usize, blocks: &[String]| {
                    if count > 0 {
                        remark(format!("The export's tombstones erase {count} rows that are stored here, for good."));
                    }
                    if !blocks.is_empty() {
                        remark(format!("The export blocks {}.", blocks.join(", ")));
                    }
                    confirm(if count > 0 { "erase" } else { "block" }, self.yes || self.dry_run)
                };
                let tally = import::file::run(&importer, file.as_deref().unwrap_or("-".as_ref()), allow).await?;
                Outcome { tally, failures: Default::default(), has_stamps: true, seen: Default::default() }
            }
        };

        importer.look_up(&config, tally.streams.keys().filter_map(|id| id.parse().ok()).collect()).await?;

        let missing = seen.missing(&importer).await?;

        if self.json {
            tell_json(&json!({
                "dry_run": self.dry_run,
                "streams": tally.streams,
                "failures": failures,
                "search_gap": search_gap,
                "missing_at_source": count_by_stream(&missing),
            }))?;
        }
        for (id, counts) in tally.streams.iter().filter(|_| !self.json) {
            let verb = if self.dry_run { "to import" } else { "imported" };
            let size = ByteSize(counts.stored_bytes);
            let others = [("already there".to_owned(), counts.present), ("tombstones".to_owned(), counts.tombstones)];
            let skipped = counts.skipped.iter().map(|(reason, &count)| (format!("skipped as {reason}"), count));
            let rest = others
                .into_iter()
                .chain(skipped)
                .filter(|it| it.1 > 0)
                .map(|(what, count)| format!(", {count} {what}"));
            tell(format!("{id}: {} rows {verb} ({size}){}", counts.stored, rest.collect::<String>()))?;
        }
        if !has_stamps {
            remark("The node has no metadata format, so these rows have no storedAt.");
        }
        for id in importer.unassigned(&tally) {
            remark(format!("Clients will not look for {id} here until its owner assigns it to this provider."));
        }
        failures.iter().for_each(|(part, cause)| remark(format!("cannot copy {part}: {cause}")));
        if seen.is_overfull {
            remark(
                "There were too many rows to look for all that the node has purged; do so with a few --stream at a time.",
            );
        }
        self.offer_erasure(&importer, missing).await?;
        if let Some((part, cause)) = failures.first_key_value() {
            bail!(
                "{} partitions are incomplete, and running this again goes on with them; the first is {part}: {cause}",
                failures.len()
            );
        }
        if let Some(gap) = search_gap {
            bail!("streams may be missing, since {gap}; run this again once `pombal doctor` finds the search complete");
        }
        Ok(())
    }
}
