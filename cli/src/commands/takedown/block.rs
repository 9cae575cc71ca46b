//! `pombal block` and `pombal unblock`.

use anyhow::{bail, ensure};
use clap::Args;
use pombal_cluster::{Inventory, Operator};
use pombal_node::config::Config;
use pombal_proto::{
    Address, StreamId,
    archive::{self, DumpRequest, dump_request::Rows},
};

use crate::{
    commands::{audit::Reason, subject},
    terminal::{confirm, remark, say},
};

const EITHER: &str = "pass --owner to mean its streams, or --publisher to mean its messages in every stream";

#[derive(Args)]
pub struct Block {
    /// A stream id, an owner's address or ENS name, or a publisher's id
    subject: String,
    /// The subject is an owner: all of its streams
    #[arg(long, group = "kind")]
    owner: bool,
    /// The subject is a publisher: its messages, in every stream
    #[arg(long, group = "kind")]
    publisher: bool,
    /// The subject is a stream of a channel: all of the channel's streams
    #[arg(long, group = "kind")]
    channel: bool,
    #[command(flatten)]
    reason: Reason,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

/// What the command line says.
enum Meaning {
    /// The subjects of the blocks.
    Plain(Vec<String>),
    /// An address can be either.
    OwnerOrPublisher { owner: String, publisher: String, id: Address },
}

fn describe(subject: &str) -> String {
    match archive::Block::publisher_in(subject) {
        Some(id) => format!("the publisher 0x{}", hex::encode(id)),
        None if subject.contains('/') => format!("the stream {subject}"),
        None => format!("the owner {subject}"),
    }
}

/// The first stream of another owner in which that id has a row. This may read the whole index.
async fn find_elsewhere(operator: &Operator, owner: &str, id: Address) -> anyhow::Result<Option<String>> {
    let request = DumpRequest { rows: Rows::WithoutMessages.into(), ..DumpRequest::default() };
    let (_, mut pages) = operator.dump(request).await?;
    while let Some(page) = pages.next().await? {
        let mut others = page.rows.into_iter().filter(|row| StreamId::owner_of(&row.stream_id) != owner);
        if let Some(row) = others.find(|row| subject::is_by(row, &id.0)) {
            return Ok(Some(row.stream_id));
        }
    }
    Ok(None)
}

impl Block {
    fn meaning(&self, inventory: &Inventory) -> anyhow::Result<Meaning> {
        let as_publisher = |id: &[u8]| archive::Block::subject_for_publisher(id);
        // As `pombal streams` lists a block.
        let listed = self.subject.trim().strip_prefix("publisher:");
        let is_long_id = subject::publisher(&self.subject).is_ok_and(|id| id.len() > size_of::<Address>());
        if self.publisher || (!self.owner && (listed.is_some() || is_long_id)) {
            return Ok(Meaning::Plain(vec![as_publisher(&subject::publisher(listed.unwrap_or(&self.subject))?)]));
        }
        let name = if self.owner { subject::owner(&self.subject)? } else { subject::stream_or_owner(&self.subject)? };
        Ok(match name.parse::<Address>() {
            _ if self.channel => Meaning::Plain(subject::channel(inventory, &name)?),
            Ok(id) if !self.owner => Meaning::OwnerOrPublisher { owner: name, publisher: as_publisher(&id.0), id },
            _ => Meaning::Plain(vec![name]),
        })
    }

    async fn subjects_to_block(&self, operator: &Operator, inventory: &Inventory) -> anyhow::Result<Vec<String>> {
        let (owner, publisher, id) = match self.meaning(inventory)? {
            Meaning::Plain(subjects) => return Ok(subjects),
            Meaning::OwnerOrPublisher { owner, publisher, id } => (owner, publisher, id),
        };
        remark("Looking for its messages in others' streams. --owner or --publisher skips this.");
        let streams = subject::streams_of(inventory, &owner).count();
        match (streams, find_elsewhere(operator, &owner, id).await?) {
            (0, Some(_)) => Ok(vec![publisher]),
            (1.., None) => Ok(vec![owner]),
            (0, None) => bail!("nothing was blocked, since {owner} has no stream and no message here; {EITHER}"),
            (1.., Some(stream)) => {
                bail!("nothing was blocked, since {owner} owns {streams} streams and also writes in {stream}; {EITHER}")
            }
        }
    }

    pub async fn block(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let subjects = self.subjects_to_block(&operator, &inventory).await?;
        for subject in &subjects {
            let extent = match subject::streams_of(&inventory, subject).count() {
                _ if archive::Block::publisher_in(subject).is_some() => " That holds in every stream.".to_owned(),
                0 => " It matches no stream here yet; `pombal streams` shows how they are spelt.".to_owned(),
                _ if subject.contains('/') => String::new(),
                count => format!(" That is {count} streams now."),
            };
            remark(format!("New messages of {} will be dropped, and cannot be had again.{extent}", describe(subject)));
        }
        confirm("block", self.yes)?;
        let names = self.change(&operator, subjects, true).await?;
        say(format!("Blocked {names}. What is stored is still served; `pombal erase` removes it."))
    }

    pub async fn unblock(self, config: Config) -> anyhow::Result<()> {
        let operator = config.operator()?;
        let inventory = operator.inventory().await?;
        let is_blocked = |subject: &String| inventory.blocked.contains(subject);
        let mut subjects = match self.meaning(&inventory)? {
            Meaning::Plain(subjects) => subjects,
            Meaning::OwnerOrPublisher { owner, publisher, .. } => {
                ensure!(!is_blocked(&owner) || !is_blocked(&publisher), "{owner} is blocked in both ways; {EITHER}");
                vec![owner, publisher]
            }
        };
        subjects.retain(is_blocked);
        ensure!(!subjects.is_empty(), "{} is not blocked; `pombal streams` lists what is", self.subject.trim());
        say(format!("Unblocked {}.", self.change(&operator, subjects, false).await?))
    }

    /// Returns the subjects in words.
    async fn change(&self, operator: &Operator, subjects: Vec<String>, is_blocked: bool) -> anyhow::Result<String> {
        let names = subjects.iter().map(|subject| describe(subject)).collect::<Vec<_>>().join(", ");
        // A leader of the first release would take a publisher's block, and not act on it.
        let names_publisher = subjects.iter().any(|subject| archive::Block::publisher_in(subject).is_some());
        ensure!(
            !names_publisher || operator.confirmed_status().await?.format > archive::FIRST_FORMAT,
            "a publisher can be blocked only once every member has been upgraded; see `pombal status`"
        );
        self.reason.record(operator, if is_blocked { "block" } else { "unblock" }, &names).await?;
        for subject in subjects {
            operator.set_blocked(subject, is_blocked).await?;
        }
        Ok(names)
    }
}
