//! `pombal show`: one reported message, whoever may read its stream.

use std::io::{self, IsTerminal, Write};

use anyhow::{bail, ensure};
use clap::Args;
use pombal_node::config::Config;
use pombal_proto::{
    Message, StreamId,
    archive::{ContentKind, DumpRequest, NewRow, Target, dump_request::Rows},
    frame,
};
use serde_json::Value;

use crate::{
    commands::{
        audit::Reason,
        inspect,
        point::{Point, point},
    },
    terminal::say_json,
};

#[derive(Args)]
pub struct Show {
    stream: StreamId,
    /// A timestamp in milliseconds, and a sequence number unless it is 0
    #[arg(long, value_name = "TS[:SEQ]", value_parser = point)]
    at: Point,
    /// Only in this partition
    #[arg(long, short)]
    partition: Option<u32>,
    /// Write the messages as they were received, for `pombal inspect` to judge
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    reason: Reason,
}

fn describe(row: NewRow) -> anyhow::Result<Value> {
    let (message, index) = (Message::parse(row.message)?, row.index.unwrap_or_default());
    let mut object = inspect::describe(&message);
    object["storedAt"] = index.stored_at.into();
    let content = message.content().map(|content| &content.data[..]).unwrap_or_default();
    // As text, since parsing it could drop a repeated key or round a number.
    match str::from_utf8(content).ok().filter(|_| index.content_kind() != ContentKind::Opaque) {
        Some(text) => object["contentText"] = text.into(),
        None => object["contentHex"] = hex::encode(content).into(),
    }
    Ok(object)
}

impl Show {
    pub async fn run(self, config: Config) -> anyhow::Result<()> {
        ensure!(!self.raw || !io::stdout().is_terminal(), "--raw is binary; send it to a file");
        let (operator, stream, at) = (config.operator()?, self.stream.canonical().to_string(), self.at.target());
        let partition = self.partition.map(|partition| format!(" in partition {partition}")).unwrap_or_default();
        let place = format!("{stream} at {}{partition}", self.at);
        self.reason.record(&operator, "show", &place).await?;
        let (stream_ids, rows) = (vec![stream.clone()], Rows::Whole.into());
        let request = DumpRequest { stream_ids, rows, at: Some(at), tombstones: true, ..DumpRequest::default() };
        let (inventory, mut pages) = operator.dump(request).await?;
        ensure!(!inventory.streams.is_empty(), "this provider holds no stream {stream:?}; see `pombal streams`");

        let is_meant = |partition, timestamp, sequence| {
            at == Target { timestamp, sequence } && self.partition.is_none_or(|wanted| wanted == partition)
        };
        let (mut is_found, mut is_erased) = (false, false);
        while let Some(page) = pages.next().await? {
            is_erased |=
                page.tombstones.iter().any(|it| !it.is_unmatched && is_meant(it.partition, it.timestamp, it.sequence));
            for row in page.rows.into_iter().filter(|it| is_meant(it.partition, it.timestamp, it.sequence)) {
                is_found = true;
                if self.raw {
                    let mut framed = Vec::new();
                    frame::write(&mut framed, &row.message);
                    io::stdout().write_all(&framed)?;
                } else {
                    say_json(&describe(row)?)?;
                }
            }
        }
        match self.at.wrong_unit() {
            _ if is_found => Ok(io::stdout().flush()?),
            _ if is_erased => bail!("the message of {place} has been erased"),
            Some(cause) => bail!("there is no message of {place}; {cause}"),
            None => bail!("there is no message of {place}; it may have another sequence number, or have expired"),
        }
    }
}
