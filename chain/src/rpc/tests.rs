//! The choice of URL, against servers that misbehave in one way each.

use std::sync::atomic::{AtomicUsize, Ordering};

use ::http::StatusCode;
use axum::{Json, Router};
use ethers_core::types::U64;
use parking_lot::Mutex;
use pombal_proto::Address;
use url::Url;

use super::*;

const NOW: u64 = 1_800_000_000;

struct FakeRpc {
    url: Url,
    /// What it answers to everything but the chain id and the head.
    reply: Arc<Mutex<(StatusCode, Value)>>,
    requests: Arc<AtomicUsize>,
    /// Its chain id, and the number and time of its head.
    chain: Arc<Mutex<[u64; 3]>>,
}

fn good(name: &str) -> (StatusCode, Value) {
    (StatusCode::OK, json!({ "result": name }))
}

fn error(status: u16, code: i32, message: &str) -> (StatusCode, Value) {
    (StatusCode::from_u16(status).unwrap(), json!({ "error": { "code": code, "message": message } }))
}

async fn fake(reply: (StatusCode, Value)) -> FakeRpc {
    fake_on(1, NOW, reply).await
}

async fn fake_on(chain_id: u64, head_time: u64, reply: (StatusCode, Value)) -> FakeRpc {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/secret-key", listener.local_addr().unwrap()).parse().unwrap();
    let chain = Arc::new(Mutex::new([chain_id, 1, head_time]));
    let fake = FakeRpc { url, reply: Arc::new(Mutex::new(reply)), requests: Arc::default(), chain: chain.clone() };
    let reply = fake.reply.clone();
    let requests = fake.requests.clone();
    let answer = move |Json(call): Json<Value>| async move {
        let result = |result: Value| (StatusCode::OK, Json(json!({ "result": result })));
        let [chain_id, number, timestamp] = chain.lock().map(U64::from);
        match call["method"].as_str() {
            Some("eth_chainId") => result(json!(chain_id)),
            Some("eth_getBlockByNumber") => result(json!({ "number": number, "timestamp": timestamp })),
            _ => {
                requests.fetch_add(1, Ordering::Relaxed);
                let (status, body) = reply.lock().clone();
                (status, Json(body))
            }
        }
    };
    tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
    fake
}

fn rpc(fakes: &[&FakeRpc]) -> Rpc {
    let settings = Settings {
        chain_id: 1,
        stream_registry: Address([1; 20]),
        storage_registry: Address([2; 20]),
        node_registry: Address([3; 20]),
        rpc_urls: fakes.iter().map(|fake| fake.url.clone()).collect(),
        graph_url: None,
        from_block: 0,
        max_head_age: Some(Duration::from_secs(600)),
        calls_per_second: None,
    };
    #[expect(deprecated, reason = "it is the one provider that we build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_root_certificates(rustls::RootCertStore::empty()).with_no_client_auth();
    Rpc::new(&settings, &http::client(tls).unwrap(), || NOW * 1000)
}

async fn ask(rpc: &Rpc, method: &str) -> Result<String, Failure> {
    rpc.request(&Priority::Known.into(), method, &json!([]), Refusal::IsAFault).await
}

#[tokio::test]
async fn only_a_result_or_a_failed_execution_is_an_answer() {
    let second = fake(good("second")).await;
    for bad in [
        fake(error(200, -32000, "header not found")).await,
        fake((StatusCode::OK, json!({ "result": null }))).await,
        fake((StatusCode::BAD_GATEWAY, json!({ "result": "bad" }))).await,
        fake_on(2, NOW, good("another chain")).await,
        fake_on(1, NOW - 700, good("stale")).await,
    ] {
        assert!(matches!(ask(&rpc(&[&bad]), "eth_call").await, Err(Failure::NoAnswer(_) | Failure::Refused(_))));
        assert_eq!(ask(&rpc(&[&bad, &second]), "eth_call").await.unwrap(), "second");
    }
    let reverting = fake(error(200, 3, "execution reverted")).await;
    assert!(matches!(ask(&rpc(&[&reverting, &second]), "eth_call").await, Err(Failure::Reverted(_))));
}

#[tokio::test]
async fn the_reason_in_a_4xx_is_kept_and_the_key_is_not() {
    let plain = (StatusCode::FORBIDDEN, json!("secret-key has no access to this network"));
    for reply in [error(400, 35, "secret-key has no access to this network"), plain] {
        let text = ask(&rpc(&[&fake(reply).await]), "eth_call").await.unwrap_err().to_string();
        assert!(text.contains("has no access to this network") && !text.contains("secret-key"), "{text}");
    }
}

#[tokio::test]
async fn requests_return_to_the_preferred_url_and_each_kind_is_judged_apart() {
    let (first, second) = (fake(error(200, -32603, "internal")).await, fake(good("second")).await);
    let rpc = rpc(&[&first, &second]);
    assert_eq!(ask(&rpc, "eth_getLogs").await.unwrap(), "second");
    assert_eq!(rpc.endpoints().ranked(Service::Logs, 0), [1, 0]);

    *first.reply.lock() = good("first");
    assert_eq!(ask(&rpc, "eth_call").await.unwrap(), "first");
    let returned = async {
        while ask(&rpc, "eth_getLogs").await.unwrap() != "first" {
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), returned).await.expect("it stays with the second URL");
}

#[tokio::test]
async fn a_rate_limit_is_waited_out_unless_it_never_ends() {
    let limited = fake(error(429, 429, "slow down")).await;
    let rpc = rpc(&[&limited]);
    let relent = async {
        while limited.requests.load(Ordering::Relaxed) < 3 {
            sleep(Duration::from_millis(10)).await;
        }
        *limited.reply.lock() = good("at last");
    };
    assert_eq!(tokio::join!(ask(&rpc, "eth_call"), relent).0.unwrap(), "at last");

    *limited.reply.lock() = error(200, -32005, "request rate exceeded");
    let failure = ask(&rpc, "eth_call").await.unwrap_err();
    assert!(matches!(&failure, Failure::NoAnswer(text) if text.contains("however slowly")), "{failure:?}");
}

#[tokio::test]
async fn a_head_that_was_too_high_is_forgotten_and_a_jump_has_the_chain_checked_again() {
    let fake = fake(good("any")).await;
    let rpc = rpc(&[&fake]);
    let head_on = async |chain| {
        *fake.chain.lock() = chain;
        rpc.head(Priority::Known).await
    };
    for chain in [[1, 5, NOW - 3], [1, 900, NOW - 2], [1, 6, NOW - 1]] {
        head_on(chain).await.unwrap();
    }
    assert_eq!(rpc.endpoints().all()[0].seen_head().unwrap().head.number, 6);
    head_on([2, 9_000_000, NOW]).await.unwrap();
    assert!(head_on([2, 9_000_000, NOW]).await.is_err());
}
