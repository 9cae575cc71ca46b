//! Signed messages made ahead of time, and the provider that is measured.

use std::time::Duration;

use bytes::Bytes;
use pombal_proto::SigningKey;
use pombal_tests::{Member, Provider, Testbed, Transport, publisher::Note};
use rand::{
    Rng,
    distr::{Alphanumeric, SampleString},
};
use serde_json::json;

/// With its envelope, a message of about 600 bytes.
pub const TEXT_BYTES: usize = 400;
pub const CHUNK_BYTES: usize = 240 << 10;

/// Text is JSON, and anything from 16 KiB up is random bytes.
pub fn note(stream: &str, partition: u32, timestamp: u64, bytes: usize) -> Note {
    let (rng, binary) = (&mut rand::rng(), bytes >= 16 << 10);
    let mut content = match binary {
        true => vec![0; bytes],
        false => json!({ "text": Alphanumeric.sample_string(rng, bytes) }).to_string().into(),
    };
    if binary {
        rng.fill(&mut content[..]);
    }
    Note { stream: stream.to_owned(), partition, timestamp, content: content.into(), binary, gate: None }
}

/// On every core, and in order.
pub fn sign_all(count: usize, key: &SigningKey, make: impl Fn(usize) -> Note + Sync) -> Vec<Bytes> {
    let each = count.div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(1);
    let sign = |start: usize| (start..count.min(start + each)).map(|number| make(number).sign(key)).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let sign = &sign;
        let threads: Vec<_> = (0..count).step_by(each).map(|start| scope.spawn(move || sign(start))).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("signing does not fail")).collect()
    })
}

/// Three members with the default settings. Their folders go with it.
pub struct Trio(pub Provider);

impl Trio {
    pub async fn launch(testbed: &Testbed) -> Trio {
        Trio(Provider::launch(testbed, 3, Transport::Tls).await)
    }

    pub async fn follower(&self) -> &Member {
        &self.0.members[(self.0.leader().await + 1) % 3]
    }

    /// Until the three together use under a tenth of a core, which means that they have stopped merging files.
    pub async fn wait_until_at_rest(&self) {
        const LOOK: Duration = Duration::from_secs(3);
        let used = || self.0.members.iter().map(Member::processor_time).sum::<Duration>();
        for _ in 0..200 {
            let before = used();
            tokio::time::sleep(LOOK).await;
            if used() - before < LOOK / 10 {
                return;
            }
        }
        panic!("the members are still busy after ten minutes");
    }

    pub fn peak_resident_bytes(&self) -> u64 {
        self.0.members.iter().map(|member| member.peak_resident_bytes().expect("a member has exited")).sum()
    }
}

impl Drop for Trio {
    fn drop(&mut self) {
        self.0.members.iter_mut().for_each(Member::wipe);
    }
}
