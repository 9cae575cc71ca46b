//! A real browser, which enforces CORS and can reach us by `wss` alone.

use pombal_tests::{
    Provider, Server, Testbed, Transport,
    browser::{self, Errand},
    pombo::{Channel, Kind, Mode, Role},
};
use serde_json::json;

#[tokio::test]
async fn chromium_publishes_and_reads_back_from_a_public_stream_and_a_gated_one() {
    let testbed = Testbed::start().await;
    let provider = Provider::launch(&testbed, 3, Transport::Tls).await;
    let ((owner, _), user) = (testbed.sdk.user(Server::None).await, testbed.sdk.new_account().await);
    let open = Channel::stored_by(&testbed, &provider, &owner, Kind::Open).await;
    let gated = Channel::stored_by(&testbed, &provider, &owner, Kind::Visible(Mode::Closed)).await;
    gated.gate().admit(&user).await;

    let errands = [open, gated].map(|channel| Errand {
        stream: channel.stream(Role::Messages),
        content: json!({ "text": "olá" }),
        gate: channel.is_gated().then(|| channel.gate().address().to_string()),
    });
    let [open, gated] = &browser::run(&testbed, &provider, &user, &errands).await[..] else {
        panic!("not two outcomes")
    };

    assert_eq!((open.unsigned_status, gated.unsigned_status), (200, 401));
    assert_eq!(open.row["content"], errands[0].content);
    assert_eq!(gated.row["publisherId"].as_str(), errands[1].gate.as_deref());
    for outcome in [open, gated] {
        assert_eq!(outcome.row["signature"], outcome.signature);
    }
}
