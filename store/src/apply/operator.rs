//! The operator's standing decisions, and the record of their commands.

use pombal_proto::archive::{Audit, Blank, Block, TenantChange, Tenants};

use super::Changes;
use crate::families::{AUDIT, BLOCKED, DEFAULT};

impl Changes<'_> {
    pub(super) fn block(&mut self, block: Block) {
        let key = format!("{BLOCKED}{}", block.subject);
        match block.is_blocked {
            true => self.put(DEFAULT, key.as_bytes(), &Blank {}),
            false => self.delete(DEFAULT, key.as_bytes()),
        }
        self.block = Some(block);
    }

    pub(super) fn change_tenants(&mut self, change: TenantChange) {
        self.tenants.get_or_insert_with(|| Tenants::clone(&self.database.catalog.read().tenants)).change(change);
    }

    pub(super) fn add_to_audit(&mut self, audit: Audit) {
        for record in audit.records {
            self.put(DEFAULT, &[AUDIT, &record.at.to_be_bytes(), &record.id.to_be_bytes()].concat(), &record);
        }
    }
}
