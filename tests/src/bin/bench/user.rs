//! The user's commands: how soon and in how much memory one sends a message, and how fast one opens a protected channel.

use std::{
    num::NonZeroU32,
    path::Path,
    process::Command,
    thread::available_parallelism,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use pombal_tests::{
    Provider, SCRIPTS, TIMEOUT, Testbed, Transport,
    process::{Process, command, memory},
    publisher::{Note, Publisher, now},
    signed::throwaway_key,
    user::User,
};
use ring::{aead, pbkdf2};
use serde_json::json;
use tokio::task::{block_in_place, spawn_blocking};

use crate::{
    Options,
    client::MIB,
    report::{Report, Target},
};

const PASSWORD: &str = "quince";
const PROTECTED_MESSAGES: usize = 1000;
const DERIVATIONS_TIMED: u32 = 50;

pub async fn run(testbed: &Testbed, options: &Options, report: &mut Report) {
    let (provider, user) = (Provider::launch(testbed, 3, Transport::Tls).await, User::new(testbed).await);
    let create = ["channel", "create", "--provider", provider.address()];
    let open = &user.id_of(&create).await;
    provider.agreed_history(open, 0, 0).await;

    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        let job = json!({ "config": testbed.sdk.config().await, "key": user.account.key, "stream": open });
        let mut node = command("node");
        node.arg(Path::new(SCRIPTS).join("first-message.js")).env("FIRST_MESSAGE", job.to_string());
        node.env("HOME", &user.folder).env("LOG_LEVEL", "warn").env("NODE_EXTRA_CA_CERTS", &testbed.ca.file);
        let mut library = command(std::env::current_exe().expect("it has a path").with_file_name("first-message"));
        library.arg(open).current_dir(&user.folder).envs(user.variables.iter().cloned());
        let measure = |program| until_delivered(program, testbed, &provider, open);
        let ours = [measure(library).await, measure(user.command(&["channel", "send", open, "hello"])).await];
        rounds.push((ours, measure(node).await));
    }
    for (index, name) in ["A program on the library", "The command"].into_iter().enumerate() {
        let times = rounds.iter().map(|(ours, theirs)| (ours[index].0, theirs.0));
        report.ratio(&format!("{name}: start to delivery, to the SDK"), "ms", Target::AtMost(0.5), times);
        let peaks = rounds.iter().map(|(ours, theirs)| (ours[index].1, theirs.1));
        report.ratio(&format!("{name}: memory meanwhile, to the SDK's"), "MiB", Target::AtMost(0.2), peaks);
    }

    let protected = &user.id_of(&[&create[..], &["--password-file", &user.file("password", PASSWORD)]].concat()).await;
    let (publisher, cores) = (Publisher::start(testbed).await, available_parallelism().map_or(1, usize::from));
    let mut contents =
        stream::iter(0..PROTECTED_MESSAGES).map(|number| spawn_blocking(move || encrypted(number))).buffered(cores);
    while let Some(content) = contents.next().await {
        publisher.publish(&Note::json(protected, 0, content.expect("it cannot fail").into()), &throwaway_key()).await;
    }
    provider.agreed_history(protected, 0, PROTECTED_MESSAGES).await;
    let mut rates = Vec::new();
    for _ in 0..options.rounds {
        let start = Instant::now();
        block_in_place(|| (0..DERIVATIONS_TIMED).for_each(|_| _ = std::hint::black_box(derive(&rand::random()))));
        let one_core = f64::from(DERIVATIONS_TIMED) / start.elapsed().as_secs_f64();
        let start = Instant::now();
        let shown = user.run(&["channel", "history", protected, "--limit", &PROTECTED_MESSAGES.to_string()]).await;
        assert_eq!(shown.len(), PROTECTED_MESSAGES);
        rates.push((PROTECTED_MESSAGES as f64 / start.elapsed().as_secs_f64(), cores as f64 * one_core));
    }
    report.ratio("Opening protected messages, to cores x one's PBKDF2", "a second", Target::AtLeast(0.9), rates);
}

/// The milliseconds from the program's start until a member serves its message, and its peak MiB until then.
async fn until_delivered(program: Command, testbed: &Testbed, provider: &Provider, stream: &str) -> (f64, f64) {
    let count = async || provider.members[0].messages(stream, 0).await.expect("the member does not answer").len();
    let (before, start, mut peak) = (count().await, Instant::now(), 0);
    let process = Process::spawn(program, &testbed.folder().join("first-message.log"));
    while count().await == before {
        assert!(start.elapsed() < TIMEOUT, "the message has not arrived");
        tokio::time::sleep(Duration::from_millis(10)).await;
        peak = peak.max(memory(process.id(), "VmHWM:").unwrap_or(0));
    }
    (start.elapsed().as_secs_f64() * 1000.0, peak as f64 / MIB)
}

fn derive(salt: &[u8; 16]) -> [u8; 32] {
    let mut key = [0; 32];
    let rounds = const { NonZeroU32::new(310_000).unwrap() };
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, rounds, salt, PASSWORD.as_bytes(), &mut key);
    key
}

/// With a salt of its own.
fn encrypted(number: usize) -> String {
    let (salt, iv): ([u8; 16], [u8; 12]) = rand::random();
    let key =
        aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &derive(&salt)).expect("it has 32 bytes"));
    let mut bytes = json!({ "type": "text", "id": number.to_string(), "text": "x".repeat(80), "timestamp": now() })
        .to_string()
        .into_bytes();
    key.seal_in_place_append_tag(aead::Nonce::assume_unique_for_key(iv), aead::Aad::empty(), &mut bytes)
        .expect("it is short");
    BASE64_STANDARD.encode([&salt[..], &iv, &bytes].concat())
}
