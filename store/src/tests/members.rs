use super::*;

fn set_voters(database: &Database, ids: &[u64]) {
    let membership = pb::Membership {
        voter_sets: vec![pb::VoterSet { ids: ids.to_vec() }],
        members: ids.iter().map(|&id| pb::Member { id, address: format!("member-{id}:1") }).collect(),
    };
    let payload = Some(pb::log_entry::Payload::Membership(membership));
    apply(database, vec![pb::LogEntry { id: Some(pb::LogId::default()), payload, ..Default::default() }]).unwrap();
    for &member_id in ids {
        let settings = Some(pb::MemberSettings { erase_within: member_id, ..Default::default() });
        run(database, Kind::Declare(pb::Declaration { member_id, settings }));
    }
}

#[test]
fn the_old_members_settings_count_until_the_listed_voters_are_back() {
    let (_dir, database) = newest_database();
    let others = |own_id, listed_voters| {
        Vec::from_iter(database.catalog.read().others_settings(own_id, listed_voters).map(|it| it.erase_within))
    };
    set_voters(&database, &[1, 2, 3]);
    assert_eq!(others(1, 3), [2, 3]);

    run(&database, Kind::Succeed(pb::Succeed { cluster_ids: vec![7] }));
    set_voters(&database, &[4, 5]);
    assert_eq!(others(4, 3), [5, 1, 2, 3]);
    assert_eq!(others(4, 2), [5]);

    set_voters(&database, &[4, 5, 6]);
    assert_eq!(others(4, 3), [5, 6]);
}
