//! Three devices of one account, with an inbox between them.

use std::collections::BTreeMap;

use pombal_proto::{Address, StreamId};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{Snapshot, Synced};
use crate::format::json::{self, Object};

#[derive(Clone, Debug)]
enum Step {
    Join(u8),
    Leave(u8),
    Rename(u8, u8),
    SetName(u8),
    Block(u8, bool),
    Send(u8),
    Pull,
    /// Without a pull just before, as when two devices sync at once.
    Push,
    /// It never reaches a provider.
    LosePush,
    /// It is stored, but the device never learns that.
    LoseConfirmation,
    BackUp,
    /// One of the backups so far, onto this device or onto a new one in its place.
    Restore(usize, bool),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => (0..4u8).prop_map(Step::Join),
        3 => (0..4u8).prop_map(Step::Leave),
        1 => (0..4u8, 0..3u8).prop_map(|(channel, name)| Step::Rename(channel, name)),
        1 => (0..3u8).prop_map(Step::SetName),
        1 => (0..3u8, any::<bool>()).prop_map(|(peer, is_blocked)| Step::Block(peer, is_blocked)),
        1 => (0..2u8).prop_map(Step::Send),
        3 => Just(Step::Pull),
        3 => Just(Step::Push),
        1 => Just(Step::LosePush),
        1 => Just(Step::LoseConfirmation),
        1 => Just(Step::BackUp),
        1 => (any::<usize>(), any::<bool>()).prop_map(|(which, is_new)| Step::Restore(which, is_new)),
    ]
}

fn id(channel: u8) -> StreamId {
    format!("owner/{channel}-1").parse().unwrap()
}

fn fields(value: Value) -> Object {
    json::object(Some(&value))
}

#[derive(Default)]
struct World {
    devices: [Synced; 3],
    inbox: Vec<Snapshot>,
    backups: Vec<Object>,
    now: u64,
    /// Whether the last join or leave of each channel, on any device, was a join.
    is_joined: BTreeMap<u8, bool>,
    sent: usize,
}

impl World {
    /// Returns whether it pushed.
    fn sync(&mut self, device: usize) -> bool {
        self.take(device, Step::Pull);
        let needs_push = self.devices[device].needs_push(0);
        if needs_push {
            self.take(device, Step::Push);
        }
        needs_push
    }

    fn take(&mut self, index: usize, step: Step) {
        self.now += 10;
        let (device, now) = (&mut self.devices[index], self.now);
        match step {
            Step::Join(channel) if device.state.channel(&id(channel)).is_none() => {
                device.state.join(&id(channel), fields(json!({ "name": "new" })), now);
                self.is_joined.insert(channel, true);
            }
            Step::Leave(channel) if device.state.leave(&id(channel), now) => _ = self.is_joined.insert(channel, false),
            Step::Join(_) | Step::Leave(_) => {}
            Step::Rename(channel, name) => device.state.edit(&id(channel), fields(json!({ "name": name })), now),
            Step::SetName(name) => device.state.set_username(Some(&name.to_string()), now),
            Step::Block(peer, is_blocked) => device.state.set_blocked(Address([peer; 20]), is_blocked, now),
            Step::Send(peer) => {
                device.state.add_sent(Address([peer; 20]), json!({ "id": now.to_string(), "timestamp": now }));
                self.sent += 1;
            }
            Step::Pull => _ = device.pull(self.inbox.clone()),
            Step::Push => {
                self.inbox.push(device.begin_push(now));
                device.confirm_push(&self.inbox[self.inbox.len() - 1]);
            }
            Step::LosePush => _ = device.begin_push(now),
            Step::LoseConfirmation => self.inbox.push(device.begin_push(now)),
            Step::BackUp => self.backups.push(device.state.for_backup()),
            Step::Restore(_, _) if self.backups.is_empty() => {}
            Step::Restore(which, is_new) => {
                if is_new {
                    // What only the old device knew would go with it.
                    self.sync(index);
                    self.devices[index] = Synced::default();
                }
                self.devices[index].state.restore(self.backups[which % self.backups.len()].clone());
            }
        }
    }

    /// What a user sees on a device.
    fn view(&self, device: usize) -> Value {
        let state = &self.devices[device].state;
        let names: BTreeMap<_, _> = (0..4).filter_map(|it| Some((it, &state.channel(&id(it))?["name"]))).collect();
        let sent: Vec<_> = state.sent().map(|(_, message)| message).collect();
        json!({ "channels": names, "name": state.username(), "blocked": format!("{:?}", state.blocked()), "sent": sent })
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn three_devices_converge_and_revive_no_channel(steps in vec((0..3usize, step()), 0..40)) {
        let mut world = World::default();
        steps.into_iter().for_each(|(device, step)| world.take(device, step));
        let is_quiet = (0..4).any(|_| [0, 1, 2].map(|device| world.sync(device)) == [false; 3]);
        prop_assert!(is_quiet, "the devices keep pushing");

        prop_assert_eq!(world.view(0), world.view(1));
        prop_assert_eq!(world.view(0), world.view(2));
        let state = &world.devices[0].state;
        for (&channel, &is_joined) in &world.is_joined {
            prop_assert_eq!(state.channel(&id(channel)).is_some(), is_joined, "channel {}", channel);
        }
        prop_assert_eq!(state.sent().count(), world.sent);
    }
}

#[test]
fn what_we_do_not_know_is_passed_on_as_the_newest_snapshot_has_it() {
    let snapshot = |ts: u64, theme: &str| {
        let record = json!({ "messageStreamId": id(1).as_str(), "joinedAt": 1, "colour": "red" });
        Snapshot { ts, state: fields(json!({ "channels": [record], "theme": theme, "sliceTs": { "theme": ts } })) }
    };
    let mut device = Synced::default();
    device.pull(vec![snapshot(20, "dark")]);
    device.pull(vec![snapshot(10, "light"), Snapshot { ts: 30, state: Object::new() }]);
    device.state.edit(&id(1), fields(json!({ "name": "ours" })), 40);

    let pushed = device.begin_push(5).to_json();
    assert_eq!((&pushed["ts"], &pushed["data"]["theme"]), (&json!(31), &json!("dark")));
    assert_eq!(pushed["data"]["sliceTs"]["theme"], 20);
    assert_eq!(pushed["data"]["channels"][0]["colour"], "red");
    assert!(pushed["data"]["channels"][0].get("password").is_none());
}

#[test]
fn a_slow_clock_neither_loses_a_change_nor_revives_a_channel() {
    let [mut fast, mut slow] = [Synced::default(), Synced::default()];
    fast.state.join(&id(1), Object::new(), 1000);
    fast.state.set_username(Some("fast"), 1000);
    slow.pull(vec![fast.begin_push(1000)]);
    assert!(slow.state.leave(&id(1), 5));
    slow.state.set_username(Some("slow"), 5);
    fast.pull(vec![slow.begin_push(5)]);
    assert!(fast.state.channels().is_empty() && fast.state.username() == Some("slow"));
}
