//! What the store records of the cluster itself: its members, their settings, and where its history comes from.

use pombal_proto::archive::{Declaration, Declarations, Lineage, LogEntry, Membership, Succeed};

use super::Changes;

impl Changes<'_> {
    pub(super) fn note_epoch(&mut self, entry: &LogEntry) {
        if self.is_first_format() {
            return;
        }
        let catalog = self.database.catalog.read();
        let last = self.lineage.as_ref().unwrap_or(&catalog.lineage).epochs.last();
        if let Some(epoch) = Lineage::epoch_begun_by(last, entry) {
            // Without `applied`, which would depend on how the entries were batched.
            self.lineage.get_or_insert_with(|| Lineage { applied: 0, ..catalog.lineage.clone() }).push(epoch);
        }
    }

    pub(super) fn change_members(&mut self, membership: Membership) {
        let is_member = |id: u64| membership.members.iter().any(|member| member.id == id);
        let before = self.progress.membership.iter().flat_map(|before| &before.members).map(|member| member.id);
        self.progress.retired.extend(before.filter(|&id| !is_member(id)));
        if !self.is_first_format() {
            let voters = membership.voter_sets.iter().map(|voters| voters.ids.len()).min().unwrap_or(0);
            let Declarations { members, inherited } = self.declarations();
            members.retain(|declaration| is_member(declaration.member_id));
            if voters >= inherited.len() {
                inherited.clear();
            }
        }
        self.progress.membership_id = self.progress.applied;
        self.progress.membership = Some(membership);
    }

    pub(super) fn declare(&mut self, declaration: Declaration) {
        let mut members = self.progress.membership.iter().flat_map(|membership| &membership.members);
        if members.any(|member| member.id == declaration.member_id) {
            let declarations = &mut self.declarations().members;
            match declarations.binary_search_by_key(&declaration.member_id, |it| it.member_id) {
                Ok(place) => declarations[place] = declaration,
                Err(place) => declarations.insert(place, declaration),
            }
        }
    }

    pub(super) fn succeed(&mut self, succeed: Succeed) {
        self.progress.predecessors.extend(succeed.cluster_ids);
        self.progress.predecessors.sort_unstable();
        self.progress.predecessors.dedup();
        if !self.is_first_format() {
            let Declarations { members, inherited } = self.declarations();
            // A cluster that has yet to get its members back passes on what it has inherited.
            if inherited.is_empty() {
                *inherited = members.iter().filter_map(|declaration| declaration.settings.clone()).collect();
            }
        }
    }

    fn declarations(&mut self) -> &mut Declarations {
        self.declarations.get_or_insert_with(|| self.database.catalog.read().declarations.clone())
    }
}
