//! What a note does to a stream's record of backfill. Every replica has to do the same.

use bytes::Bytes;

use crate::archive::{Backfill, BackfillNote, Round, SourceProgress, backfill_note::News};

impl Backfill {
    pub fn apply(&mut self, note: BackfillNote) {
        if note.assigned_in != self.assigned_in {
            return;
        }
        if self.assigned_in != 0 && self.assigned_at == 0 {
            self.assigned_at = note.at;
        }
        match note.news {
            Some(News::Obstacle(obstacle)) => self.obstacle = obstacle,
            Some(News::Round(round)) => self.begin(round),
            Some(News::Progress(progress)) => {
                if let Some(source) = self.sources.iter_mut().find(|source| source.provider == progress.provider) {
                    *source = progress;
                }
            }
            None => {}
        }
    }

    /// A round may be noted again, to go on with it.
    fn begin(&mut self, Round { began_at, partitions, is_provisional, providers }: Round) {
        let mut before = std::mem::take(&mut self.sources);
        // No source has been read in the partitions that are new.
        if partitions > self.partitions {
            before.clear();
        }
        let progress = |provider: Bytes| {
            let known = before.iter().find(|source| source.provider == provider).cloned();
            known.unwrap_or(SourceProgress { provider, ..SourceProgress::default() })
        };
        self.sources = providers.into_iter().map(progress).collect();
        self.round_at = began_at;
        self.partitions = partitions;
        self.is_provisional = is_provisional;
        self.obstacle.clear();
    }

    /// The sources that the newest round has yet to read to their end.
    pub fn unread(&self) -> impl Iterator<Item = &SourceProgress> {
        self.sources.iter().filter(|source| source.fetched_at < self.round_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_lasts_as_long_as_its_assignment_its_provider_and_its_partitions() {
        let mut backfill = Backfill { assigned_in: 7, ..Backfill::default() };
        let mut after = |assigned_in, at, news| {
            backfill.apply(BackfillNote { stream_id: String::new(), assigned_in, at, news: Some(news) });
            (backfill.assigned_at, Vec::from_iter(backfill.sources.iter().map(|source| source.fetched_at)))
        };
        let round = |partitions, providers: &[&'static str]| {
            let providers = providers.iter().copied().map(Bytes::from).collect();
            News::Round(Round { began_at: 1, partitions, is_provisional: false, providers })
        };
        let fetched = || News::Progress(SourceProgress { provider: "a".into(), fetched_at: 5, ..Default::default() });

        assert_eq!(after(6, 10, round(2, &["a"])), (0, vec![]));
        assert_eq!(after(7, 11, round(2, &["a"])), (11, vec![0]));
        assert_eq!(after(6, 12, fetched()), (11, vec![0]));
        assert_eq!(after(7, 13, fetched()), (11, vec![5]));
        assert_eq!(after(7, 14, round(2, &["b", "a"])), (11, vec![0, 5]));
        assert_eq!(after(7, 15, round(3, &["b", "a"])), (11, vec![0, 0]));
        assert_eq!(after(7, 16, round(3, &["b"])), (11, vec![0]));
        assert_eq!(after(7, 17, fetched()), (11, vec![0]));
    }
}
