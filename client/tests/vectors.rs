//! The Pombo app's own outputs. Each part of the file has a test, and every case of it is used.

use std::sync::LazyLock;

use base64::{Engine, prelude::BASE64_STANDARD};
use pombal_client::{
    Invitation,
    format::{
        artifact::{self, Artifact},
        backup::{self, Backup},
        json::{self, Object, from_hex, to_hex},
        password,
        payload::Payload,
        pieces::{self, Kind, Limit},
        proof,
        seal::{self, Envelope, Opened},
        streams::inbox_of,
    },
    state::{SENT_MESSAGES_MAX, Snapshot, State, Synced, merge, stamp_fields},
    usable,
};
use pombal_proto::{Address, SigningKey};
use serde_json::{Value, json};

const FILE: &str = include_str!("../../tests/vectors/pombo-client.json");
static VECTORS: LazyLock<Value> = LazyLock::new(|| json::parse(FILE).unwrap());

fn cases(part: &str, count: usize) -> &'static [Value] {
    let cases = VECTORS[part].as_array().unwrap();
    assert_eq!(cases.len(), count, "{part}");
    cases
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn bytes<const N: usize>(value: &Value) -> [u8; N] {
    from_hex(text(value)).unwrap().try_into().unwrap()
}

fn key(value: &Value) -> SigningKey {
    SigningKey::from_bytes(bytes(value)).unwrap()
}

fn account(name: &Value) -> SigningKey {
    key(&VECTORS["accounts"][text(name)]["privateKey"])
}

fn address(value: &Value) -> Address {
    text(value).parse().unwrap()
}

fn object(value: &Value) -> Object {
    value.as_object().unwrap().clone()
}

fn parsed(text: &str) -> Value {
    json::parse(text).unwrap()
}

/// As an inbox opens it. The old form is from `old_sender`.
fn open(content: &Value, reader: &SigningKey, old_sender: &SigningKey) -> Option<Opened> {
    let envelope: Envelope = json::parse(&content.to_string())?;
    if envelope.is_old() { envelope.open_old(reader, &old_sender.public_key()) } else { envelope.open(reader) }
}

fn as_the_app_reports(opened: Option<Opened>) -> Value {
    opened.map_or(Value::Null, |Opened { sender, text }| {
        let mut message = object(&parsed(&text));
        message.remove("p");
        json!({ "sender": sender.to_string(), "message": message })
    })
}

/// Seals the same text again, with the same key and IV.
fn assert_reseals(case: &Value, from: &SigningKey, to: &SigningKey) -> String {
    let plaintext = open(&case["content"], to, from).unwrap().text;
    let unsealed = format!("{{{}", plaintext.split_once(',').unwrap().1);
    let iv = BASE64_STANDARD.decode(text(&case["content"]["iv"])).unwrap().try_into().unwrap();
    let sealed = seal::seal(from, &to.public_key(), &key(&case["ephemeralKey"]), iv, &unsealed).unwrap();
    assert_eq!(parsed(&sealed), case["content"]);
    plaintext
}

/// With the empty slices filled in, and stamp 1 on unstamped values.
fn normalised(state: &State) -> Value {
    let mut normal = merge(&Object::new(), &Object::new(), SENT_MESSAGES_MAX);
    normal.extend(state.export());
    without_zero_stamps(&normal.into())
}

fn without_zero_stamps(state: &Value) -> Value {
    let mut state = state.clone();
    state["sliceTs"].as_object_mut().unwrap().retain(|_, stamp| *stamp != 0);
    state
}

#[test]
fn no_part_is_left_out() {
    assert_eq!(VECTORS.as_object().unwrap().len(), 21);
}

#[test]
fn accounts_and_proofs() {
    for (name, case) in VECTORS["accounts"].as_object().unwrap() {
        let key = account(&json!(name));
        let ours = [key.address().to_string(), to_hex(&key.public_key()), inbox_of(key.address()).to_string()];
        assert_eq!(ours, ["address", "publicKey", "inbox"].map(|field| text(&case[field])));
    }
    let case = &VECTORS["publisherProof"];
    assert_eq!(proof::digest(address(&case["publisherId"])), bytes(&case["digest"]));
    assert_eq!(proof::make(&account(&case["account"]), address(&case["publisherId"])), case["proof"]);
}

#[test]
fn open_messages() {
    for case in cases("openMessages", 9) {
        let (publisher, content) = (address(&case["publisherId"]), &case["content"]);
        assert_eq!(key(&case["publisherKey"]).address(), publisher);
        assert_eq!(proof::author(publisher, content["proof"].as_str()), address(&case["author"]), "{}", case["name"]);
        let mut expected = object(content);
        expected.retain(|name, _| !["proof", "sender", "account"].contains(&name.as_str()));
        assert_eq!(parsed(&json::parse::<Payload>(&content.to_string()).unwrap().to_json()), Value::from(expected));
    }
}

#[test]
fn protected_messages() {
    for case in cases("protectedMessages", 8) {
        let [secret, plaintext, content] = ["password", "plaintext", "content"].map(|field| text(&case[field]));
        assert_eq!(password::derive_key(secret, &bytes(&case["saltHex"])), bytes(&case["keyHex"]));
        assert_eq!(password::encrypt_with(secret, plaintext, bytes(&case["saltHex"]), bytes(&case["ivHex"])), content);
        assert_eq!(password::decrypt(secret, content).unwrap(), plaintext);
        assert_eq!(
            proof::author(address(&case["publisherId"]), parsed(plaintext)["proof"].as_str()),
            address(&case["author"])
        );
    }
    for case in cases("protectedRefused", 6) {
        assert_eq!(password::decrypt(text(&case["password"]), text(&case["content"])), None, "{}", case["name"]);
    }
}

#[test]
fn challenges_and_renewals() {
    for case in cases("challenges", 5) {
        let opened = case["content"].as_str().and_then(|content| password::decrypt(text(&case["password"]), content));
        let ts =
            opened.map(|it| parsed(&it)).filter(|it| Artifact::Challenge.is(it, "")).map(|it| artifact::rank(&it).1);
        let verdict = json!({ "found": !case["content"].is_null(), "valid": ts.is_some(), "ts": ts.unwrap_or(0) });
        assert_eq!(verdict, case["verdict"], "{}", case["name"]);
    }
    assert_eq!(artifact::challenge(1_789_101_295_940), VECTORS["challenges"][2]["content"]);
    for case in cases("renewals", 10) {
        let [ts, now] = ["ts", "now"].map(|field| case[field].as_u64().unwrap());
        assert_eq!(artifact::is_due(ts, json::number(case.get("storageDays")), now), case["due"], "{case}");
    }
}

#[test]
fn invite_links() {
    let case = &VECTORS["invite"];
    let theirs: Invitation = text(&case["link"]).parse().unwrap();
    for Invitation { channel, name, password } in [theirs.link().parse().unwrap(), theirs] {
        assert_eq!(
            json!({ "streamId": channel.as_str(), "name": name, "type": "password", "password": password }),
            case["opened"]
        );
    }
}

#[test]
fn direct_messages() {
    for case in cases("dms", 5) {
        let (from, to, ephemeral) = (account(&case["from"]), account(&case["to"]), key(&case["ephemeralKey"]));
        assert_eq!(ephemeral.shared_secret(&to.public_key()), Some(bytes(&case["sharedXHex"])));
        assert_eq!(seal::derive_key(&ephemeral, &to.public_key()), Some(bytes(&case["keyHex"])));
        assert_eq!(seal::digest(to.address(), text(&case["content"]["epk"])), bytes(&case["digest"]));
        assert_eq!(assert_reseals(case, &from, &to), case["plaintext"]);
        assert_eq!(as_the_app_reports(open(&case["content"], &to, &from)), case["opened"]);
    }
    for case in cases("dmOddities", 7) {
        let reader = account(&case["reader"]);
        assert_eq!(as_the_app_reports(open(&case["content"], &reader, &reader)), case["opened"], "{}", case["name"]);
    }
    let case = &VECTORS["legacyDm"];
    let (from, to) = (account(&case["from"]), account(&case["to"]));
    let expected = Opened { sender: from.address(), text: text(&case["plaintext"]).into() };
    assert_eq!(open(&case["content"], &to, &from), Some(expected));
}

/// The texts of the rows that the account sent to itself.
fn own_texts(rows: &Value, own: &SigningKey) -> Vec<String> {
    let opened = rows.as_array().unwrap().iter().filter_map(|row| open(row, own, own));
    opened.filter(|opened| opened.sender == own.address()).map(|opened| opened.text).collect()
}

#[test]
fn pushes_and_pulls() {
    let (case, alice) = (&VECTORS["syncPush"], account(&json!("alice")));
    assert_reseals(case, &alice, &alice);
    assert_eq!(as_the_app_reports(open(&case["content"], &alice, &alice))["message"], case["snapshot"]);
    // The app keeps this beside its state. We keep nothing of our own there, and pass on whatever is.
    let mut local = object(&case["local"]);
    local.remove("channelOrder");
    assert_eq!(Value::from(State(local).export()), case["snapshot"]["data"]);

    for case in cases("syncPulls", 9) {
        let texts = own_texts(&case["rows"], &alice);
        let snapshots = pieces::join(Kind::Sync, texts.iter().map(String::as_str)).snapshots;
        let mut synced = Synced::default();
        synced.state = State(object(&case["local"]));
        let applied = synced.pull(snapshots.iter().filter_map(Snapshot::from_json).collect());
        assert_eq!(json!(applied), case["appliedTs"], "{}", case["name"]);
        assert_eq!(normalised(&synced.state), without_zero_stamps(&case["state"]), "{}", case["name"]);
    }
}

#[test]
fn runs_of_chunks() {
    let case = &VECTORS["syncChunked"];
    let texts = own_texts(&case["rows"], &account(&case["account"]));
    let data =
        |rows: &[String]| Vec::from_iter(rows.iter().filter_map(|row| parsed(row)["data"].as_str().map(str::to_owned)));
    let whole = data(&texts).concat();
    assert_eq!(
        ring::digest::digest(&ring::digest::SHA256, whole.as_bytes()).as_ref(),
        bytes::<32>(&case["textSha256Hex"])
    );
    assert_eq!(pieces::join(Kind::Sync, texts.iter().map(String::as_str)).snapshots, [parsed(&whole)]);
    let ours = pieces::split(Kind::Sync, &whole, "run", Limit { utf16_units: 153_600, bytes: usize::MAX });
    assert_eq!(
        json!(Vec::from_iter(data(&ours).iter().map(|piece| piece.encode_utf16().count()))),
        case["chunkUtf16Lengths"]
    );

    for case in cases("splits", 4) {
        let kind = if case["kind"] == "sync" { Kind::Sync } else { Kind::Admin };
        let limit = Limit { utf16_units: case["limit"].as_u64().unwrap() as usize, bytes: usize::MAX };
        let rows = pieces::split(kind, text(&case["text"]), text(&case["runId"]), limit);
        assert_eq!(Value::from_iter(rows.iter().map(|row| parsed(row))), case["rows"], "{}", case["name"]);
        assert_eq!(pieces::join(kind, rows.iter().map(String::as_str)).snapshots, [parsed(text(&case["text"]))]);
    }
}

#[test]
fn merges_stamps_and_restores() {
    for case in cases("merges", 60) {
        let sent_max = case["maxSent"].as_u64().map_or(SENT_MESSAGES_MAX, |max| max as usize);
        let merged = merge(&object(&case["base"]), &object(&case["incoming"]), sent_max);
        assert_eq!(Value::from(merged), case["expected"], "{}", case["name"]);
    }
    for case in cases("fieldStamps", 3) {
        let previous = Some(&case["previous"]).filter(|previous| !previous.is_null());
        assert_eq!(json!(stamp_fields(previous, &case["record"], case["now"].as_u64().unwrap())), case["fieldTs"]);
    }
    for case in cases("restores", 9) {
        let mut state = State(object(&case["local"]));
        state.restore(object(&case["backup"]));
        assert_eq!(normalised(&state), without_zero_stamps(&case["expected"]), "{}", case["name"]);
    }
}

#[test]
fn backups() {
    for case in cases("backups", 2) {
        let (file, secret, plaintext) = (&case["file"], text(&case["password"]), text(&case["plaintext"]));
        let opened = Backup::open(file, secret).unwrap();
        assert_eq!(opened.account.key.secret_bytes(), bytes(&case["privateKey"]));
        assert_eq!(
            json!([opened.state, opened.images]),
            json!([parsed(plaintext)["data"], parsed(plaintext)["imageBlobs"]])
        );
        let sealed = &file["encryptedData"];
        let (salt, iv) = (bytes(&sealed["kdfparams"]["salt"]), bytes(&sealed["cipherparams"]["iv"]));
        assert_eq!(backup::encrypt_data(plaintext, secret, salt, iv).unwrap(), *sealed);

        let again = Backup::open(&opened.to_file(secret, "2026-01-01T00:00:00.000Z").unwrap(), secret).unwrap();
        assert!(again.state == opened.state && again.account.phrase == opened.account.phrase);
        assert_eq!(again.account.phrase.is_some(), file["keystore"].get("x-ethers").is_some());
    }
}

/// We are stricter in two cases, which `tests/vectors/README.md` explains.
#[test]
fn provider_urls() {
    for case in cases("providerUrls", 17) {
        let url = text(&case["url"]);
        let is_refused_here = url == "https://localhost." || url.starts_with("https://u:p@");
        assert_eq!(!usable(&[url.into()], false).is_empty(), case["accepted"] == true && !is_refused_here, "{url}");
    }
}
