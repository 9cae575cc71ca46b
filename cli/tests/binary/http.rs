//! The API's manners, seen through `curl`.

use std::{collections::HashMap, io::Write, net::TcpStream, path::PathBuf, process::Command};

use serde_json::{Value, json};

use crate::{Dev, succeeded};

const ORIGIN: &str = "https://pombo.local";

struct Client {
    ca: PathBuf,
    url: String,
    protocol: &'static str,
}

struct Reply {
    status: u16,
    headers: HashMap<String, String>,
    body: String,
}

impl Client {
    /// Checks on the way that every answer carries CORS headers.
    fn ask(&self, path: &str, options: &[&str]) -> Reply {
        let mut curl = Command::new("curl");
        curl.args(["-sSi", "--noproxy", "*", "--path-as-is", "--max-time", "60", self.protocol, "--cacert"])
            .arg(&self.ca);
        curl.args(["-H", &format!("Origin: {ORIGIN}")]).args(options).arg(format!("{}{path}", self.url));
        let text = String::from_utf8_lossy(&succeeded(curl.output().unwrap())).into_owned();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        assert_eq!(head.starts_with("HTTP/2"), self.protocol == "--http2");
        let headers = head.lines().filter_map(|line| line.split_once(": "));
        let headers: HashMap<_, _> = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
        assert_eq!(headers["access-control-allow-origin"], ORIGIN, "{head}");
        assert_eq!(headers["access-control-allow-credentials"], "true");
        assert!(headers["vary"].starts_with("origin"));
        Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), headers, body: body.to_owned() }
    }

    fn json(&self, path: &str) -> Value {
        let reply = self.ask(path, &[]);
        assert_eq!(reply.status, 200, "{path}: {}", reply.body);
        serde_json::from_str(&reply.body).unwrap()
    }

    fn error(&self, path: &str, options: &[&str]) -> (u16, String) {
        let reply = self.ask(path, options);
        assert_eq!(reply.headers["content-type"], "application/json; charset=utf-8");
        (reply.status, serde_json::from_str::<Value>(&reply.body).unwrap()["error"].as_str().unwrap().to_owned())
    }
}

#[test]
fn every_kind_of_answer_over_each_protocol() {
    let (_turn, dir) = (Dev::turn(), tempfile::tempdir().unwrap());
    let dev = Dev::start(dir.path());
    let stream = dev.line("curl ").split('/').find(|segment| segment.contains("%2F")).unwrap();
    let url = dev.urls()[1].to_owned();

    // Garbage costs only its own connection.
    TcpStream::connect(url.trim_start_matches("https://"))
        .unwrap()
        .write_all(b"\x16\x03\x01\xff\xff nonsense")
        .unwrap();

    for protocol in ["--http1.1", "--http2"] {
        let client = Client { ca: dir.path().join("ca.pem"), url: url.clone(), protocol };
        answers(&client, stream);
        errors(&client, stream);
    }
    let old = Client { ca: dir.path().join("ca.pem"), url, protocol: "--http1.0" };
    assert_eq!(old.ask("/capabilities", &["--no-alpn"]).status, 200);
}

fn answers(client: &Client, stream: &str) {
    let data = format!("/streams/{stream}/data/partitions");
    assert_eq!(
        client.json("/capabilities")["features"],
        json!(["metadata", "storedAt", "purge", "stored", "signedReads", "lastBefore"])
    );

    let first = client.json(&format!("/{data}/0/from/?fromTimestamp=0"))[0].clone();
    let at = &first["timestamp"];
    let range = format!("{data}/0/range?fromTimestamp={at}&toTimestamp={at}");
    let twin = json!([{
        "timestamp": at, "sequenceNumber": 0, "publisherId": first["publisherId"], "size": null, "storedAt": first["storedAt"],
    }]);
    assert_eq!(client.json(&format!("{range}&format=metadata")), twin);
    let [publisher, chain] = ["publisherId", "msgChainId"].map(|key| first[key].as_str().unwrap());
    assert_eq!(client.json(&format!("{range}&publisherId={publisher}&msgChainId={chain}")), json!([first]));
    assert_eq!(client.json(&format!("{range}&publisherId={publisher}&msgChainId=other")), json!([]));

    let summary = client.json(&format!("/streams/{stream}/metadata/partitions/0"));
    assert!(summary["firstMessage"] == *at && summary["totalBytes"].as_u64() > summary["totalMessages"].as_u64());
    let nothing = r#"{"totalBytes":0,"totalMessages":0,"firstMessage":0,"lastMessage":0}"#;
    assert_eq!(client.ask(&format!("/streams/{stream}/metadata/partitions/1"), &[]).body, nothing);
    assert_eq!(client.json("/streams/nobody%2Fhome/data/partitions/0/last"), json!([]));
    let empty = client.ask(&format!("{data}/99/last?format=raw"), &[]);
    assert_eq!((empty.status, &*empty.body, &*empty.headers["content-type"]), (200, "", "application/octet-stream"));

    let shouted = stream.replacen(&stream[2..42], &stream[2..42].to_uppercase(), 1);
    assert_eq!(client.json(&format!("/streams/{shouted}/storage/partitions/11")), json!({}));
    let unassigned = client.ask(&format!("/streams/{stream}/storage/partitions/12"), &[]);
    assert_eq!((unassigned.status, &*unassigned.body), (404, ""));

    let head = client.ask(&range, &["--head"]);
    assert_eq!((head.status, &*head.body), (200, ""));
    assert_eq!(head.headers["content-length"], client.ask(&range, &[]).body.len().to_string());

    let preflight = client.ask("/anything", &["-X", "OPTIONS", "-H", "Access-Control-Request-Headers: x-pombo-user"]);
    assert_eq!((preflight.status, &*preflight.headers["access-control-allow-headers"]), (204, "x-pombo-user"));
    assert_eq!(preflight.headers["access-control-max-age"], "600");
}

fn errors(client: &Client, stream: &str) {
    let data = format!("/streams/{stream}/data/partitions/0");
    let expected = r#"Query parameter "count" not a number: <b>"#;
    assert_eq!(client.error(&format!("{data}/last?count=%3Cb%3E"), &[]), (400, expected.to_owned()));
    assert_eq!(client.error("/nowhere", &[]).0, 404);
    assert_eq!(client.error(&format!("{data}/purge"), &["--data", "{}"]).0, 400);
    assert_eq!(client.error(&format!("{data}/purge"), &["--data", &"x".repeat(65_537)]).0, 413);
    assert_eq!(client.error("/capabilities", &["-H", &format!("X-Padding: {}", "x".repeat(33 << 10))]).0, 431);
}
