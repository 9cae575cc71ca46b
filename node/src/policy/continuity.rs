//! Since when every partition has had a listener, as far as one member can tell.
//!
//! Nothing of it is stored. A member that starts takes it from those that were running meanwhile, and if none was, the
//! count begins anew. In doubt it begins anew too, which costs only a comparison with the other providers.

/// A member that has not looked for this long was itself stopped, and so was its listening.
const PAUSE_MILLIS_MAX: u64 = 5000;
/// A partition has two listeners. If the second is lost within this time of the first, no third may have joined yet.
const TAKEOVER_MILLIS: u64 = 10_000;

/// Times are in milliseconds since the epoch.
#[derive(Default)]
pub struct Continuity {
    since: Option<u64>,
    /// After a break that it has seen itself, it takes no other member's word.
    has_begun: bool,
    observed_at: Option<u64>,
    lost_member_at: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Listeners {
    /// This member is connected, and publishers can find it.
    pub is_own_listening: bool,
    /// It has partitions that it has yet to join.
    pub is_own_joining: bool,
    pub is_another_listening: bool,
}

impl Continuity {
    /// Another member has gone without handing over its partitions.
    pub fn note_lost_member(&mut self, now: u64) {
        if self.lost_member_at.replace(now).is_some_and(|before| now.abs_diff(before) < TAKEOVER_MILLIS) {
            self.since = None;
        }
    }

    /// To be called several times a second. `of_others` gives the earliest time that another member has.
    pub fn observe(&mut self, now: u64, listeners: Listeners, of_others: impl FnOnce() -> Option<u64>) -> Option<u64> {
        let Listeners { is_own_listening, is_own_joining, is_another_listening } = listeners;
        let has_paused = self.observed_at.replace(now).is_some_and(|before| now.abs_diff(before) > PAUSE_MILLIS_MAX);
        if has_paused || !(is_own_listening || is_another_listening) {
            self.since = None;
        } else if self.since.is_none() {
            let inherited = if self.has_begun { None } else { of_others() };
            self.since = inherited.or((is_own_listening && !is_own_joining).then_some(now));
            self.has_begun |= self.since.is_some();
        }
        self.since
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Listeners = Listeners { is_own_listening: true, is_own_joining: false, is_another_listening: true };
    const ALONE: Listeners = Listeners { is_another_listening: false, ..ALL };
    const STARTING: Listeners = Listeners { is_own_listening: false, is_own_joining: true, ..ALL };
    const NOBODY: Listeners = Listeners { is_another_listening: false, ..STARTING };

    #[test]
    fn a_restart_is_a_break_only_if_no_other_member_listened_meanwhile() {
        assert_eq!(Continuity::default().observe(900, STARTING, || Some(5)), Some(5));
        let mut first = Continuity::default();
        assert_eq!(first.observe(900, NOBODY, || None), None);
        assert_eq!(first.observe(1000, ALONE, || None), Some(1000));
        assert_eq!(first.observe(2000, ALL, || Some(5)), Some(1000));
    }

    #[test]
    fn a_pause_a_lost_network_and_two_lost_members_are_breaks_and_one_lost_member_is_not() {
        let mut member = Continuity::default();
        let observe = |member: &mut Continuity, now, listeners| member.observe(now, listeners, || Some(5));
        assert_eq!(observe(&mut member, 1000, ALL), Some(5));
        member.note_lost_member(1500);
        assert_eq!(observe(&mut member, 2000, Listeners { is_own_joining: true, ..ALL }), Some(5));
        member.note_lost_member(2500);
        assert_eq!(observe(&mut member, 3000, Listeners { is_own_joining: true, ..ALONE }), None);
        assert_eq!(observe(&mut member, 4000, ALL), Some(4000));

        assert_eq!(observe(&mut member, 9001, ALL), None);
        assert_eq!(observe(&mut member, 9200, ALL), Some(9200));
        assert_eq!(observe(&mut member, 9400, STARTING), Some(9200));
        assert_eq!(observe(&mut member, 9600, NOBODY), None);
        assert_eq!(observe(&mut member, 9800, ALONE), Some(9800));
    }
}
