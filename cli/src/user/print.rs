//! Messages and events, one to a line.

use pombal_client::{Action, Client, Delivery, Event, Message, Page, Sent};

use super::session::Session;
use crate::{commands::point::time, terminal::remark};

/// Whatever a stranger wrote comes after what is proven, so that it cannot pass for that.
fn line(message: &Message) -> String {
    let Message {
        id, author, name, timestamp, text, reply_to, edited_at, reactions, stored_at, attachment, peer, ..
    } = message;
    let marks = [
        peer.as_ref().filter(|peer| **peer != author.to_string()).map(|peer| format!("to {peer}")),
        stored_at.filter(|_| message.backdated).map(|at| format!("backdated: received {}", time(at))),
        message.pinned.then(|| "pinned".into()),
        edited_at.map(|_| "edited".into()),
        reply_to.as_ref().map(|quote| format!("reply to {}", word(&quote.id))),
        attachment.as_ref().map(|_| "an image or a file, which only the app can open".into()),
    ];
    let reactions = reactions.iter().map(|(emoji, reactors)| format!("{} {}", word(emoji), reactors.len()));
    let marks: String = marks.into_iter().flatten().chain(reactions).map(|mark| format!(" [{mark}]")).collect();
    let name = name.as_ref().map(|name| format!(" {}", word(name))).unwrap_or_default();
    format!("{} {author} {}{marks}{name}: {text}", time(*timestamp), word(id))
}

/// In quotes, if it could be taken for more than one field.
fn word(text: &str) -> String {
    let is_plain =
        !text.is_empty() && !text.contains(|it: char| it.is_whitespace() || it.is_control() || "[]:\"".contains(it));
    if is_plain { text.to_owned() } else { format!("{text:?}") }
}

impl Session {
    pub fn print_message(&self, message: &Message) -> anyhow::Result<()> {
        self.print(line(message), message)
    }

    pub fn print_page(&self, Page { messages, older, is_cut_short }: Page) -> anyhow::Result<()> {
        messages.iter().try_for_each(|message| self.print_message(message))?;
        if is_cut_short {
            remark("warning: reading stopped at its limit of rows, so messages, edits or reactions may be missing");
        }
        older.into_iter().for_each(|older| remark(format!("For older messages, add --before {older}")));
        Ok(())
    }

    pub fn print_event(&self, event: &Event) -> anyhow::Result<()> {
        let text = match event {
            Event::Message(message) => line(message),
            Event::Edit { id, author, text } => format!("edited {author} {}: {text}", word(id)),
            Event::Delete { id, author } => format!("deleted {author} {}", word(id)),
            Event::Reaction { id, author, emoji, action } => {
                let verb = if *action == Action::Add { "reacted" } else { "unreacted" };
                format!("{verb} {author} {}: {emoji}", word(id))
            }
            Event::Missed { count } => format!("missed {count} rows, which the history has"),
        };
        self.print(text, event)
    }

    /// Prints events for ever, and keeps the device synced meanwhile.
    pub async fn print_events(
        &self,
        client: &Client,
        mut next: impl AsyncFnMut() -> anyhow::Result<Event>,
    ) -> anyhow::Result<()> {
        remark("Listening. Ctrl-C stops it.");
        let printing = async {
            loop {
                self.print_event(&next().await?)?;
            }
        };
        tokio::select! {
            outcome = printing => outcome,
            never = client.keep_synced(|failure| super::session::note_sync(Err(failure))) => match never {},
        }
    }

    pub fn print_sent(&self, sent: Sent) -> anyhow::Result<()> {
        if sent.delivery == Delivery::Relayed {
            remark("A neighbour has taken it, and no provider has said that it is stored.");
        }
        self.print(word(&sent.id), &sent)
    }
}
