use std::{ops::Range, sync::Arc, time::Duration};

use pombal_proto::{
    archive::{self as pb, Append, Block, NewRow, RowIndex, TombstoneRecord, command::Kind},
    memory::Memory,
};
use pombal_store::{Position, Query, Selection, Store};
use tempfile::TempDir;

use super::{Destination, Merge, Merged};
use crate::{tombstones, worker::WorkError};

const STREAM: &str = "a/b";

struct History {
    store: Arc<Store>,
    _folder: TempDir,
}

impl History {
    fn of(timestamps: Range<u64>) -> History {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), Memory::MIN, Default::default(), Default::default(), None).unwrap();
        let row = |timestamp| NewRow {
            stream_id: STREAM.into(),
            timestamp,
            digest: vec![0; 16].into(),
            index: Some(RowIndex { stored_at: Some(1), message_bytes: 2, ..RowIndex::default() }),
            message: "hi".into(),
            ..NewRow::default()
        };
        let payload = |kind| Some(pb::log_entry::Payload::Command(pb::Command { kind: Some(kind) }));
        let entry =
            |kind| pb::LogEntry { id: Some(pb::LogId::default()), payload: payload(kind), ..Default::default() };
        let append = Append { rows: timestamps.map(row).collect() };
        store.apply([Kind::Open(pb::Open { format: pb::FORMAT }), Kind::Append(append)].map(entry).into()).unwrap();
        History { store: Arc::new(store), _folder: folder }
    }

    fn timestamps(&self) -> Vec<u64> {
        let query = Query { selection: Selection::Last { count: 100, to: Position::LAST }, with_messages: true };
        let rows = self.store.reader(STREAM).scan(0, query).blocking_next_page().unwrap();
        rows.iter().map(|row| row.position.timestamp).collect()
    }
}

impl Destination for History {
    async fn wants(&mut self, rows: Vec<NewRow>) -> Result<Vec<bool>, WorkError> {
        Ok(self.store.with_database(move |it| it.wants(&rows)).await?)
    }

    async fn commit(&mut self, command: Kind) -> Result<pb::Outcome, WorkError> {
        Ok(self.store.apply_outside_log(command)?)
    }
}

#[tokio::test]
async fn rows_erasures_and_blocks_all_arrive_whenever_a_scrub_closes_the_view() {
    let source = History::of(3..7);
    let erased = TombstoneRecord { stream_id: STREAM.into(), timestamp: 3, ..TombstoneRecord::default() };
    source.store.apply_outside_log(Kind::Erase(tombstones::erase(vec![erased]))).unwrap();
    source.store.apply_outside_log(Kind::Block(Block { subject: STREAM.into(), is_blocked: true })).unwrap();

    let mut failures = 0;
    for closed_before in 0.. {
        let (mut merge, mut destination) = (Merge::new(source.store.clone(), None), History::of(1..5));
        let mut steps = 0;
        let merged = loop {
            if steps == closed_before {
                source.store.close_views_older_than(Duration::ZERO);
            }
            steps += 1;
            assert!(steps < 100, "the merge is stuck after its view was closed before step {closed_before}");
            match merge.step(&mut destination).await {
                Ok(Some(merged)) => break merged,
                Ok(None) => {}
                Err(_) => failures += 1,
            }
        };
        assert_eq!(merged, Merged { added_rows: 2, refused_rows: 0, erased_rows: 1 });
        assert_eq!(destination.timestamps(), [1, 2, 4, 5, 6]);
        assert!(destination.store.with_catalog(|catalog| catalog.blocked().contains(STREAM)));
        if steps <= closed_before {
            break;
        }
    }
    assert!(failures > 0, "no step ever met a closed view");
}
