//! Large payloads: their segments, their objects, and their copies for another member.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use pombal_proto::archive::{
    Expire, Fingerprint, ObjectChange,
    bucket_object::State,
    object_change::{Fill, Ids, Kind as Change, Stage},
    purge::Right,
};
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{removal::purge_command, *};
use crate::limits::LARGE_BYTES;

/// A store with a log's habits: it puts each large message in a segment, and lets go of it once it is applied.
struct Member {
    store: Arc<Store>,
    dir: TempDir,
}

fn message(timestamp: u64) -> Bytes {
    let bytes = if timestamp.is_multiple_of(5) { 100 } else { LARGE_BYTES + 1000 * (timestamp as usize % 90) };
    let mut message = vec![0; bytes];
    StdRng::seed_from_u64(timestamp).fill(&mut message[..]);
    message.into()
}

impl Member {
    fn new(bucket: Option<&Path>) -> Member {
        let dir = tempfile::tempdir().unwrap();
        let place =
            |folder| BucketSettings { url: BucketUrl::of_folder(folder).unwrap(), endpoint: None, variable_prefix: "" };
        let bucket = bucket.map(|folder| Arc::new(Bucket::new(&place(folder), b"secret", Memory::MIN).unwrap()));
        let store = Store::open(dir.path(), Memory::MIN, Headroom::new(0), FaultReporter::default(), bucket).unwrap();
        let member = Member { store: Arc::new(store), dir };
        member.run(Kind::Open(pb::Open { format: pb::FORMAT }));
        member
    }

    fn run(&self, mut command: Kind) -> pb::Outcome {
        let index = self.store.database().log_index() + 1;
        if let Kind::Append(append) = &mut command {
            for row in append.rows.iter_mut().filter(|row| row.message.len() >= LARGE_BYTES) {
                row.fingerprint = Some(Fingerprint::of(&row.message, row.index.as_ref().unwrap()));
                row.place = Some(self.store.segments().append(index, &std::mem::take(&mut row.message)).unwrap());
            }
        }
        let id = Some(pb::LogId { index, ..Default::default() });
        let outcome = self.store.apply(vec![pb::LogEntry { id, ..entry(command) }]).unwrap().remove(0);
        self.store.segments().keep_logged(0..0);
        outcome
    }

    fn append(&self, timestamps: impl IntoIterator<Item = u64>) {
        let rows = timestamps.into_iter().map(|at| row(at, 0, ContentKind::Opaque, message(at))).collect();
        self.run(Kind::Append(Append { rows }));
    }

    fn purge(&self, timestamps: &[u64]) {
        self.run(Kind::Purge(purge_command(Some(Right::Everything(pb::Blank {})), timestamps)));
    }

    fn change(&self, change: Change) {
        self.run(Kind::Objects(ObjectChange { kind: Some(change) }));
    }

    fn scan(&self) -> Scan {
        scan(&self.store.database(), Selection::Last { count: usize::MAX, to: Position::LAST })
    }

    async fn assert_holds(&self, timestamps: impl IntoIterator<Item = u64>) {
        let (mut scan, mut messages) = (self.scan(), Vec::new());
        while !scan.is_finished() {
            scan.fetch().await.unwrap();
            messages.extend(scan.blocking_next_page().unwrap().into_iter().map(|row| row.message));
        }
        assert!(messages.into_iter().eq(timestamps.into_iter().map(message)));
    }

    fn segment_files(&self) -> Vec<std::path::PathBuf> {
        fs::read_dir(self.dir.path().join("segments")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    fn has_on_disk(&self, timestamp: u64) -> bool {
        let wanted = message(timestamp).slice(..16);
        self.segment_files().iter().any(|file| fs::read(file).unwrap().windows(16).any(|bytes| bytes == wanted))
    }

    fn digest(&self) -> Bytes {
        ClosableView::of(self.store.database()).digest().unwrap().sha256
    }

    /// Writes an object, and returns the command that would make its rows name it.
    async fn upload(&self, id: u64, view: &PayloadView, rows: &[LargeRow]) -> Change {
        let bucket = self.store.bucket().unwrap();
        self.change(Change::Stage(Stage { ids: vec![id], as_of: view.log_index() }));
        let (mut draft, mut payloads) = (bucket.draft_object(id, 0, 0).await, view.reader(Some(bucket.clone()), rows));
        for row in rows {
            draft.add(&row.key, &row.payload, &payloads.next().await.unwrap().unwrap()).unwrap();
        }
        Change::Fill(Fill { id, is_packed: true, slots: bucket.put_object(draft).await.unwrap() })
    }
}

#[tokio::test]
async fn a_payload_is_freed_once_neither_the_log_nor_a_row_nor_a_reader_needs_it() {
    let member = Member::new(None);
    member.append(1..60);
    member.append([7, 8]);
    let logged = member.store.segments().append(99, &message(61)).unwrap();
    assert_eq!(member.store.sweep(Sweep::Thorough, None).unwrap(), [0; 0]);
    assert_eq!(member.store.segments().read(&logged).unwrap(), message(61));

    let reader = member.scan();
    member.purge(&[7]);
    member.run(Kind::Expire(Expire { stream_id: "a/b".into(), before: 3, now: 99 }));
    assert_eq!(member.store.sweep(Sweep::Thorough, None).unwrap(), [1]);
    assert_eq!(drain(reader).len(), 59);
    assert_eq!(member.store.sweep(Sweep::Thorough, None).unwrap(), [0; 0]);
    assert_eq!([2, 7, 61, 8].map(|timestamp| member.has_on_disk(timestamp)), [false, false, false, true]);
    member.assert_holds((3..60).filter(|&timestamp| timestamp != 7)).await;

    member.run(Kind::Expire(Expire { stream_id: "a/b".into(), before: 99, now: 99 }));
    member.store.sweep(Sweep::Routine, None).unwrap();
    let files = member.segment_files();
    assert!(files.len() == 2 && files.iter().all(|file| file.metadata().unwrap().blocks() <= 8), "{files:?}");
}

#[test]
fn a_flipped_bit_in_a_segment_is_damage() {
    let member = Member::new(None);
    member.append([1]);
    let file = member.dir.path().join("segments/00000001.seg");
    let mut bytes = fs::read(&file).unwrap();
    bytes[999] ^= 1;
    fs::write(file, bytes).unwrap();
    assert!(member.scan().blocking_next_page().unwrap_err().to_string().contains("fails its checksum"));
    assert!(DiskFault::of(&ClosableView::of(member.store.database()).digest().unwrap_err()).is_some());
}

#[tokio::test]
async fn a_copy_has_only_the_payloads_that_its_rows_name_and_the_same_digest() {
    let (sender, receiver) = (Member::new(None), Member::new(None));
    sender.append(1..60);
    sender.purge(&[4, 31]);
    receiver.append(101..140);
    let (checkpoint, copy) = (sender.store.checkpoint().unwrap(), receiver.store.empty_checkpoint());
    let digest = sender.digest();
    sender.purge(&[6]);
    assert_eq!(sender.store.sweep(Sweep::Thorough, None).unwrap(), [1]);

    fs::create_dir(&copy.path).unwrap();
    for entry in fs::read_dir(&checkpoint.path).unwrap().flatten() {
        fs::copy(entry.path(), copy.path.join(entry.file_name())).unwrap();
    }
    let mut files = sender.store.payload_files(&checkpoint, false).unwrap();
    while let Some(PayloadFile { name, mut payloads }) = files.next_file().unwrap() {
        let mut bytes = Vec::new();
        while let Some(payload) = payloads.next().await.unwrap() {
            bytes.extend(payload);
        }
        fs::write(copy.path.join(name), bytes).unwrap();
    }
    receiver.store.install(&copy).unwrap();
    receiver.store.sweep(Sweep::Routine, None).unwrap();
    assert_eq!(receiver.digest(), digest);
    assert_eq!([4, 31, 101, 6].map(|timestamp| receiver.has_on_disk(timestamp)), [false, false, false, true]);
    receiver.append([60, 61]);
    receiver.assert_holds((1..62).filter(|timestamp| ![4, 31].contains(timestamp))).await;
}

#[tokio::test]
async fn an_object_is_stale_if_it_may_hold_erased_bytes_and_dies_with_its_last_row() {
    let folder = tempfile::tempdir().unwrap();
    let member = Member::new(Some(folder.path()));
    let object = |id| member.store.database().object(id).unwrap().map(|it| (it.state(), it.stale_since > 0));
    let ids = |ids: &[u64]| Ids { ids: ids.into() };
    member.append(1..20);
    let view = member.store.payload_view();
    let (rows, _) = view.unshipped().unwrap();
    let fills = [member.upload(1, &view, &rows[..4]).await, member.upload(2, &view, &rows[4..]).await];
    // While its object is on its way.
    member.purge(&[7]);
    fills.into_iter().for_each(|fill| member.change(fill));
    assert_eq!([1, 2].map(object), [Some((State::Live, false)), Some((State::Live, true))]);

    drop(view);
    member.change(Change::Release(ids(&[1, 2])));
    member.store.sweep(Sweep::Routine, None).unwrap();
    assert!(!(1..20).any(|timestamp| member.has_on_disk(timestamp)));
    member.assert_holds((1..20).filter(|&timestamp| timestamp != 7)).await;

    member.run(Kind::Expire(Expire { stream_id: "a/b".into(), before: 3, now: 99 }));
    let view = member.store.payload_view();
    member.change(member.upload(3, &view, &view.contents(2).unwrap()).await);
    member.change(Change::Forget(ids(&[1, 3])));
    assert_eq!(
        [1, 2, 3].map(object),
        [Some((State::Live, false)), Some((State::Dead, true)), Some((State::Live, false))]
    );
    member.store.bucket().unwrap().delete_objects(&[2]).await.unwrap();
    member.assert_holds((3..20).filter(|&timestamp| timestamp != 7)).await;

    // A deposed leader's upload may finish after its successor has given the object up.
    let late = member.upload(4, &view, &view.contents(1).unwrap()).await;
    member.change(Change::Abandon(ids(&[4, 3])));
    member.change(late);
    assert_eq!([1, 4].map(object), [Some((State::Live, false)), Some((State::Dead, true))]);

    // Only a lost row takes its bytes from a copy.
    member.change(Change::Lose(ids(&[1])));
    member.append(3..20);
    member.change(Change::Forget(ids(&[1, 2, 4])));
    let totals = member.store.with_catalog(Catalog::payload_totals);
    assert_eq!((totals.objects, totals.missing_objects), (1, 0));
    assert_eq!(totals.unshipped_bytes, (message(3).len() + message(4).len()) as u64);
    assert_eq!(totals.cold_bytes, totals.object_bytes);
    assert_eq!(member.store.with_catalog(|catalog| catalog.totals("a/b").cold_bytes), totals.cold_bytes);
    member.digest();
}

#[test]
fn large_readings_are_kept_as_small_ones_are_and_leave_no_record_behind() {
    let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(15) };
    proptest!(config, |(copies in vec(readings::altered(LARGE_BYTES), 1..10))| {
        let (member, (_dir, inline)) = (Member::new(None), newest_database());
        for copy in copies {
            let outcome = member.run(Kind::Append(Append { rows: vec![copy.clone()] }));
            prop_assert!(outcome.rows().eq(append(&inline, vec![copy])));
        }
        member.store.sweep(Sweep::Thorough, None).unwrap();
        let rows = drain(member.scan());
        let expected = drain(scan(&inline, Selection::Last { count: 9, to: Position::LAST }));
        prop_assert!(rows == expected);
        prop_assert_eq!(member.store.payload_view().unshipped().unwrap().0.len(), rows.len());
        member.purge(&[5]);
        member.store.sweep(Sweep::Thorough, None).unwrap();
        prop_assert_eq!(member.store.with_catalog(Catalog::payload_totals), Default::default());
        prop_assert!(fs::read(member.dir.path().join("segments/00000001.seg")).unwrap().iter().all(|&byte| byte == 0));
    });
}
