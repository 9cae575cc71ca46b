//! `pombal recheck`. It judges unverified rows by today's chain. The members judge them by the chain at each row's arrival.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{anyhow, ensure};
use clap::Args;
use futures::{StreamExt, stream};
use pombal_cluster::Operator;
use pombal_node::{
    access::{AccessChecker, Authorship},
    agreed::ensure_cluster_chain,
    config::Config,
    policy::ingest::Verdict,
    streams::Streams,
};
use pombal_proto::{
    Message,
    archive::{DumpRequest, NewRow, Ruling, dump_request::Rows},
    signature,
};
use serde_json::json;

use crate::{
    commands::audit::Reason,
    terminal::{confirm, remark, say, say_json},
};

const QUESTIONS_AT_ONCE: usize = 100;

#[derive(Args)]
pub struct Recheck {
    /// Remove the rows that the chain refuses, and clear the mark on the others [default: only count them]
    #[arg(long)]
    apply: bool,
    /// Do not ask first
    #[arg(long, requires = "apply")]
    yes: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the chain says of one stream's rows.
#[derive(Default)]
struct Count {
    accepted: u64,
    refused: u64,
    /// Those that it could not be asked about.
    undecided: u64,
}

/// By stream id.
type Counts = BTreeMap<String, Count>;

impl Recheck {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        ensure_cluster_chain(&config, &operator.status().await?)?;
        let streams = Streams::default();
        for listing in operator.inventory().await?.streams {
            if let (Ok(id), Some(facts)) = (listing.stream_id.parse(), listing.entry.and_then(|entry| entry.facts)) {
                streams.learn(id, facts);
            }
        }
        let contracts = config.real_chain()?.contracts(config.read_key()?.address())?;
        let checker = AccessChecker::new(Arc::new(contracts), streams, None);

        Reason::default().record(&operator, "recheck", "read the unverified rows").await?;
        let mut counts = pass(&operator, &checker, None).await?;
        if self.apply {
            let refused: u64 = counts.values().map(|it| it.refused).sum();
            if refused > 0 {
                remark(format!("This removes {refused} unverified rows whose publishers the chain refuses today."));
                confirm("remove", self.yes)?;
                Reason::default().record(&operator, "recheck", &format!("removed {refused} unverified rows")).await?;
            }
            counts = pass(&operator, &checker, Some(&counts)).await?;
        }
        if self.json {
            let object = |(id, count): (&String, &Count)| {
                let Count { accepted, refused, undecided } = count;
                json!({ "id": id, "accepted": accepted, "refused": refused, "undecided": undecided })
            };
            say_json(&json!({ "applied": self.apply, "streams": counts.iter().map(object).collect::<Vec<_>>() }))?;
        } else {
            for (id, Count { accepted, refused, undecided }) in &counts {
                say(format!("{id}: {accepted} accepted, {refused} refused, {undecided} undecided"))?;
            }
            say(match (counts.is_empty(), self.apply) {
                (true, _) => "There is no unverified row.",
                (false, true) => "The refused rows are removed.",
                (false, false) => "Nothing was changed; pass --apply to remove the refused rows.",
            })?;
        }
        let undecided: u64 = counts.values().map(|it| it.undecided).sum();
        ensure!(undecided == 0, "the chain gave no answer on {undecided} rows; check chain.rpc_urls");
        Ok(())
    }
}

/// With `agreed` it acts on the verdicts, and removes no more from a stream than was shown.
async fn pass(operator: &Operator, checker: &AccessChecker, agreed: Option<&Counts>) -> anyhow::Result<Counts> {
    let request = DumpRequest { rows: Rows::Unverified.into(), ..Default::default() };
    let ((inventory, mut pages), mut counts) = (operator.dump(request).await?, Counts::new());
    let judge = async |row: NewRow| {
        let message = Message::parse(row.message.clone())?;
        let signed = signature::verify(&message).map_err(|cause| anyhow!("a stored row is damaged: {cause}"))?;
        anyhow::Ok((checker.judge_arrival(&Authorship::of(&message, &signed)).await, row))
    };
    while let Some(page) = pages.next().await? {
        let mut judged = stream::iter(page.rows).map(judge).buffered(QUESTIONS_AT_ONCE);
        let mut verdicts = Vec::new();
        while let Some((verdict, row)) = judged.next().await.transpose()? {
            let count = counts.entry(row.stream_id.clone()).or_default();
            match verdict {
                Verdict::Store => count.accepted += 1,
                Verdict::Refuse(_) => count.refused += 1,
                Verdict::StoreUnverified => count.undecided += 1,
            }
            let is_agreed =
                agreed.is_none_or(|agreed| count.refused <= agreed.get(&row.stream_id).map_or(0, |it| it.refused));
            ensure!(is_agreed, "the chain now refuses more rows than were shown; run this again");
            let ruling = if verdict == Verdict::Store { Ruling::Confirmed } else { Ruling::Refused };
            verdicts.extend((verdict != Verdict::StoreUnverified).then_some((row, ruling)));
        }
        if agreed.is_some() && !verdicts.is_empty() {
            operator.judge(&inventory, verdicts).await?;
        }
    }
    Ok(counts)
}
