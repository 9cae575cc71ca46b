//! Who may erase what.

use pombal_cluster::Scope;
use pombal_proto::Address;

use super::ChainAnswer;

pub struct EraseRights {
    pub holds_delete: ChainAnswer,
    /// In the stream's gate. `No` if it has none.
    pub is_staff: ChainAnswer,
    /// Whether a signer is one person: the stream has no gate, or a Visible one.
    pub signers_are_authors: ChainAnswer,
}

/// `None` if it cannot be established. Erasing only part of what an admin asked for would pass for success.
pub fn scope(user: Address, rights: &EraseRights) -> Option<Scope> {
    match (rights.holds_delete.or(rights.is_staff), rights.signers_are_authors) {
        (ChainAnswer::Yes, _) => Some(Scope::Everything),
        (ChainAnswer::No, ChainAnswer::Yes) => Some(Scope::SignedBy(user)),
        (ChainAnswer::No, ChainAnswer::No) => Some(Scope::Nothing),
        (ChainAnswer::Unreachable, _) | (_, ChainAnswer::Unreachable) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{ChainAnswer::*, *};

    #[test]
    fn who_may_erase_what() {
        let user = Address([1; 20]);
        for (holds_delete, is_staff, signers_are_authors, expected) in [
            (Yes, Unreachable, Unreachable, Some(Scope::Everything)),
            (Unreachable, Yes, No, Some(Scope::Everything)),
            (No, No, Yes, Some(Scope::SignedBy(user))),
            (No, No, No, Some(Scope::Nothing)),
            (Unreachable, No, Yes, None),
            (No, Unreachable, Yes, None),
            (No, No, Unreachable, None),
        ] {
            assert_eq!(scope(user, &EraseRights { holds_delete, is_staff, signers_are_authors }), expected);
        }
    }
}
