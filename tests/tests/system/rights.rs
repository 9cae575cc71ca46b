//! Who may publish, read and erase in each kind of Pombo channel.

use anyhow::ensure;
use futures::future::join_all;
use pombal_proto::SigningKey;
use pombal_tests::{
    Account, Protocol, Provider, Testbed, Transport, data_path, eventually,
    pombo::{Channel, Kind, Mode, Role},
    publisher::{Note, Publisher},
};
use serde_json::json;

use crate::common::{EVERY_ROW, may_read, timestamps};

// The people, in the order of the tables' columns. The banned one still has the moderator's flag. The author is a
// member who wrote the rows that everyone tries to erase, wherever a member can write; elsewhere the owner wrote them.
// Without a gate, the chain knows of no moderators, bans or members.
//
// `publish` is under one's own address, and `as-gate` is by ERC-1271 under the gate's.
const PEOPLE: [&str; 6] = ["owner", "moderator", "banned", "member", "author", "stranger"];

/// A password changes nothing for a provider.
const OPEN_OR_PROTECTED: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        x        x       x       x        x
    -1 read       x        x        x       x       x        x
    -1 erase      x        .        .       .       x        .
    -3 publish    x        .        .       .       .        .
    -3 read       x        x        x       x       x        x
    -3 erase      x        .        .       .       .        .
    -5 publish    x        x        x       x       x        x
    -5 read       x        x        x       x       x        x
    -5 erase      x        .        .       .       x        .";

const READ_ONLY: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        .        .       .       .        .
    -1 read       x        x        x       x       x        x
    -1 erase      x        .        .       .       .        .
    -3 publish    x        .        .       .       .        .
    -3 read       x        x        x       x       x        x
    -3 erase      x        .        .       .       .        .
    -5 publish    x        x        x       x       x        x
    -5 read       x        x        x       x       x        x
    -5 erase      x        .        .       .       x        .";

const VISIBLE: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        .        .       .       .        .
    -1 as-gate    x        x        .       x       x        .
    -1 read       x        x        .       x       x        .
    -1 erase      x        x        .       .       x        .
    -3 publish    x        .        .       .       .        .
    -3 as-gate    .        .        .       .       .        .
    -3 read       x        x        x       x       x        x
    -3 erase      x        x        .       .       .        .
    -4 publish    x        .        .       .       .        .
    -4 as-gate    x        x        .       x       x        .
    -4 read       x        x        .       x       x        .
    -4 erase      x        x        .       .       x        .
    -5 publish    x        .        .       .       .        .
    -5 as-gate    x        x        .       x       x        .
    -5 read       x        x        .       x       x        .
    -5 erase      x        x        .       .       x        .";

const VISIBLE_READ_ONLY: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        .        .       .       .        .
    -1 as-gate    x        x        .       .       .        .
    -1 read       x        x        .       x       x        .
    -1 erase      x        x        .       .       .        .
    -3 publish    x        .        .       .       .        .
    -3 as-gate    .        .        .       .       .        .
    -3 read       x        x        x       x       x        x
    -3 erase      x        x        .       .       .        .
    -4 publish    x        .        .       .       .        .
    -4 as-gate    x        x        .       x       x        .
    -4 read       x        x        .       x       x        .
    -4 erase      x        x        .       .       x        .
    -5 publish    x        .        .       .       .        .
    -5 as-gate    x        x        .       x       x        .
    -5 read       x        x        .       x       x        .
    -5 erase      x        x        .       .       x        .";

/// On `-1` and `-5` the author publishes with the shared key, as any holder can, and tries to erase with it too.
const SEALED: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        .        .       .       .        .
    -1 as-gate    .        .        .       .       .        .
    -1 read       x        x        .       x       x        .
    -1 erase      x        x        .       .       .        .
    -3 publish    x        .        .       .       .        .
    -3 as-gate    .        .        .       .       .        .
    -3 read       x        x        x       x       x        x
    -3 erase      x        x        .       .       .        .
    -4 publish    x        .        .       .       .        .
    -4 as-gate    x        x        .       x       x        .
    -4 read       x        x        .       x       x        .
    -4 erase      x        x        .       .       .        .
    -5 publish    x        .        .       .       .        .
    -5 as-gate    .        .        .       .       .        .
    -5 read       x        x        .       x       x        .
    -5 erase      x        x        .       .       .        .";

const INBOX: &str = "
                owner  moderator  banned  member  author  stranger
    -1 publish    x        x        x       x       x        x
    -1 read       x        .        .       .       .        .
    -1 erase      x        .        .       .       x        .";

#[tokio::test]
async fn each_person_can_do_just_what_the_kind_of_channel_allows() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let people = join_all(PEOPLE.map(|_| testbed.sdk.new_account())).await;
    let [owner, moderator, banned, member, author, _] = &people[..] else { unreachable!() };

    let mut channels = Vec::new();
    for (kind, table) in [
        (Kind::Open, OPEN_OR_PROTECTED),
        (Kind::Protected, OPEN_OR_PROTECTED),
        (Kind::ReadOnly, READ_ONLY),
        (Kind::Visible(Mode::Closed), VISIBLE),
        (Kind::VisibleReadOnly(Mode::Token), VISIBLE_READ_ONLY),
        (Kind::Sealed(Mode::Nft), SEALED),
        (Kind::Inbox, INBOX),
    ] {
        let channel = Channel::create(&testbed, owner, kind).await;
        if channel.is_gated() {
            let gate = channel.gate();
            for user in [banned, member, author] {
                gate.admit(user).await;
            }
            gate.set_moderator(moderator, true).await;
            gate.set_moderator(banned, true).await;
            gate.set_banned(banned, true).await;
        }
        channel.assign(&provider).await;
        channels.push((channel, table));
    }
    join_all(channels.iter().map(|(channel, _)| channel.wait_until_assigned(&provider))).await;

    let publisher = Publisher::start(&testbed).await;
    let keys: Vec<_> = people.iter().map(Account::signing_key).collect();
    let scene = Scene { provider: &provider, publisher: &publisher, keys: &keys };
    let mut trials = Vec::new();
    for (channel, _) in &channels {
        trials.push(join_all(channel.kind.stored_roles().map(|role| scene.publish(channel, role))).await);
    }

    // Otherwise a message that is missing might only be late.
    let sent: usize = trials.iter().flatten().map(Trial::messages).sum();
    let rows = channels.iter().flat_map(|(_, table)| table.lines());
    let attempts = rows.filter(|row| row.contains("publish") || row.contains("as-gate"));
    let forbidden: usize = attempts.map(|row| row.matches('.').count()).sum();
    eventually("every message is stored or refused", async || {
        // Apart, since each listener counts its own refusals.
        let (stored, mut refused) = (provider.outcomes("stored").await? as usize, 0);
        for outcome in ["missing_permission", "invalid_signature", "read_only"] {
            refused += provider.outcomes(outcome).await? as usize;
        }
        ensure!(stored >= sent - forbidden && stored + refused >= sent, "of {sent}: {stored} and {refused}");
        Ok(())
    })
    .await;

    for ((channel, table), trials) in channels.iter().zip(&trials) {
        let observed = join_all(trials.iter().map(|trial| scene.observe(trial))).await.concat();
        let observed = format!("{}\n{observed}", PEOPLE.join(" "));
        assert!(observed.split_whitespace().eq(table.split_whitespace()), "{:?} allows:\n{observed}", channel.kind);
    }
    assert_eq!(provider.outcomes("stored_unverified").await.unwrap(), 0);
}

struct Scene<'a> {
    provider: &'a Provider,
    publisher: &'a Publisher,
    /// In the order of [`PEOPLE`].
    keys: &'a [SigningKey],
}

/// What was sent to one stream. Each list has one timestamp for each person.
struct Trial {
    role: Role,
    stream: String,
    attempts: Vec<(&'static str, Vec<u64>)>,
    to_erase: Vec<u64>,
    authors_key: SigningKey,
}

impl Trial {
    fn messages(&self) -> usize {
        (self.attempts.len() + 1) * PEOPLE.len()
    }
}

impl Scene<'_> {
    async fn publish(&self, channel: &Channel, role: Role) -> Trial {
        let [owner, _, _, _, author, _] = self.keys else { unreachable!() };
        let stream = channel.stream(role);
        let send = async |key, gate| {
            let note = Note { gate, ..Note::json(&stream, 0, json!("hello")) };
            self.publisher.publish(&note, key).await;
            note.timestamp
        };

        let gate = channel.is_gated().then(|| channel.gate().address());
        let mut attempts = vec![("publish", join_all(self.keys.iter().map(|key| send(key, None))).await)];
        if gate.is_some() {
            attempts.push(("as-gate", join_all(self.keys.iter().map(|key| send(key, gate))).await));
        }

        let shared_key = channel.shared_key(role);
        let (writer, gate) = match (channel.kind, role, &shared_key) {
            (_, Role::Admin, _) | (Kind::ReadOnly | Kind::VisibleReadOnly(_), Role::Messages, _) => (owner, None),
            (_, _, Some(shared_key)) => (shared_key, None),
            (_, _, None) => (author, gate),
        };
        let to_erase = join_all(PEOPLE.map(|_| send(writer, gate))).await;
        let authors_key = shared_key.as_ref().unwrap_or(author).clone();
        Trial { role, stream, attempts, to_erase, authors_key }
    }

    /// Has everyone read and erase, and returns this stream's lines of the table.
    async fn observe(&self, trial: &Trial) -> String {
        let Trial { stream, to_erase, .. } = trial;
        let (members, owner) = (&self.provider.members, &self.keys[0]);
        eventually(&format!("the rows to erase are in {stream}"), async || {
            let rows = timestamps(&members[0], owner, stream).await?;
            ensure!(to_erase.iter().all(|row| rows.contains(row)), "it has {rows:?}, not all of {to_erase:?}");
            Ok(())
        })
        .await;

        let (mut reads, mut erasures) = (Vec::new(), Vec::new());
        for key in self.keys {
            let answers = join_all(members.iter().map(|member| may_read(member, key, stream))).await;
            assert!(answers.iter().all(|answer| *answer == answers[0]), "members differ on {stream}: {answers:?}");
            reads.push(answers[0]);
        }
        // Only a 401 makes a client sign.
        let unsigned = members[0].get(Protocol::Http1, &data_path(stream, 0, EVERY_ROW)).await.unwrap().status;
        assert_eq!(unsigned, if reads.contains(&false) { 401 } else { 200 }, "an unsigned read of {stream}");

        for (index, (person, key)) in PEOPLE.into_iter().zip(self.keys).enumerate() {
            let key = if person == "author" { &trial.authors_key } else { key };
            let reply = members[index % members.len()].purge(key, stream, 0, &[(to_erase[index], 0)]).await.unwrap();
            let results = reply.results();
            assert!(results == ["deleted"] || results == ["forbidden"], "the {person} got {results:?} on {stream}");
            erasures.push(results == ["deleted"]);
        }

        let mut rows = Vec::new();
        for member in members {
            rows = timestamps(member, owner, stream).await.unwrap();
            let gone: Vec<_> = to_erase.iter().map(|row| !rows.contains(row)).collect();
            assert_eq!(gone, erasures, "what is gone from {stream} on {}", member.url);
        }

        let stored = |sent: &[u64]| sent.iter().map(|row| rows.contains(row)).collect();
        let publishing = trial.attempts.iter().map(|(way, sent)| (*way, stored(sent)));
        let line = |(action, marks): (&str, Vec<bool>)| {
            let marks: Vec<_> = marks.iter().map(|&allowed| if allowed { "x" } else { "." }).collect();
            format!("-{} {action:8} {}\n", trial.role as u8, marks.join(" "))
        };
        publishing.chain([("read", reads), ("erase", erasures)]).map(line).collect()
    }
}
