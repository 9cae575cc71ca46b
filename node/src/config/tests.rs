use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{source::Source, *};

const SETTINGS: &str = r#"
data_dir = "data"

[provider]
key_file = "provider.key"

[api]
listen = "0.0.0.0:443"
public_url = "https://a.example.org"
tls_cert = "cert.pem"
tls_key = "/etc/key.pem"

[cluster]
listen = "0.0.0.0:7400"
advertise = "a.internal:7400"
peers = ["a.internal:7400", "b.internal:7400", "c.internal:7400"]

[chain]
network = "custom"
chain_id = 31337
stream_registry = "0x1111111111111111111111111111111111111111"
storage_registry = "0x2222222222222222222222222222222222222222"
node_registry = "0x3333333333333333333333333333333333333333"
rpc_urls = ["http://127.0.0.1:8545"]

[overlay]
entry_points = [{ node_id = "eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee", url = "ws://127.0.0.1:40500" }]
"#;

fn parse(text: &str, environment: &[(&str, &str)]) -> anyhow::Result<Config> {
    let environment = environment.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    Config::from_source(Source::new(Path::new("/srv/pombal.toml"), text, environment)?)
}

#[test]
fn relative_paths_start_at_the_file() {
    let config = parse(SETTINGS, &[]).unwrap();
    let Some(Certificate::Files(tls)) = config.api.certificate else { panic!("no certificate files") };
    assert_eq!([config.data_dir, tls.cert, tls.key], ["/srv/data", "/srv/cert.pem", "/etc/key.pem"].map(PathBuf::from));
    assert_eq!((config.overlay.endpoint.port, config.overlay.endpoint.tls), (443, true));
}

#[test]
fn a_quoted_path_loses_blanks_only_at_its_ends() {
    let config = parse(&SETTINGS.replace(r#""data""#, "'my\u{a0}data\u{200b} '").replace('\n', "\r\n"), &[]).unwrap();
    assert_eq!(config.data_dir, Path::new("/srv/my\u{a0}data"));
}

#[test]
fn the_environment_overrides_the_file() {
    let entry = r#"[{ node_id = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", url = "wss://e.example.org" }]"#;
    let environment = [
        ("POMBAL_DATA_DIR", "/var/lib/pombal"),
        ("POMBAL_CHAIN__CHAIN_ID", " 5 "),
        ("POMBAL_CLUSTER__PEERS", "[::1]:1, Y:2,"),
        ("POMBAL_OVERLAY__ENTRY_POINTS", entry),
        ("POMBAL_STORAGE__LOG_KEEP", "512MiB"),
        ("POMBAL_INGEST__MAX_AHEAD", "7d"),
        ("POMBAL_SERVICE_HOST", "not a setting"),
    ];
    let config = parse(SETTINGS, &environment).unwrap();
    assert_eq!(config.data_dir, Path::new("/var/lib/pombal"));
    assert_eq!(config.chain.unwrap().settings.chain_id, 5);
    assert_eq!(config.cluster.unwrap().peers, ["[::1]:1", "y:2"]);
    assert_eq!(config.overlay.entry_points[0].endpoint.host, "e.example.org");
    assert_eq!((config.log_keep.bytes, config.window.max_ahead.as_secs()), (512 << 20, 7 * 86_400));

    let error = parse(SETTINGS, &[("POMBAL_API__LISTN", "x")]).err().unwrap().to_string();
    assert_eq!(error, r#"POMBAL_API__LISTN: unknown setting "api.listn"; the nearest known one is api.listen"#);
    let error = parse(SETTINGS, &[("POMBAL_API__LISTEN", "x")]).err().unwrap().to_string();
    assert!(error.starts_with("POMBAL_API__LISTEN: api.listen is not valid"), "{error}");
}

#[test]
fn a_named_network_fills_in_only_what_is_left_out() {
    let api = "[api]\nlisten = '0.0.0.0:443'\npublic_url = 'https://a.example.org'\n";
    for (network, chain_id) in [("polygon", 137), ("amoy", 80002)] {
        let config = parse(&format!("{api}[chain]\nnetwork = '{network}'\nfrom_block = 9"), &[]).unwrap();
        let Chain { poll_interval, settings: chain, .. } = config.chain.unwrap();
        assert_eq!((poll_interval.as_secs(), chain.calls_per_second.map(u32::from)), (3, Some(15)));
        assert_eq!(
            (chain.chain_id, chain.from_block, chain.max_head_age),
            (chain_id, 9, Some(Duration::from_secs(60)))
        );
        assert!(config.cluster.is_none() && !config.overlay.entry_points.is_empty());
    }
    assert!(parse(&format!("{api}[chain]\nnetwork = 'custom'"), &[]).is_err());
}

#[test]
fn each_mistake_gets_one_line_that_names_it() {
    let plain = "public_url = \"https://a.example.org\"\ntls_cert = \"cert.pem\"\ntls_key = \"/etc/key.pem\"";
    for (from, to, expected) in [
        ("key_file", "keyfile", "the nearest known one is provider.key_file"),
        ("[cluster]", "[clutser]", "the nearest known one is cluster.advertise"),
        ("[chain]", "[chain]\ndata_dir = 'x'", "the nearest known one is data_dir"),
        ("[api]", "[api", "line 7 is not valid TOML"),
        ("[api]", "[api]\u{a0}", "line 7 has the character U+00A0"),
        ("[api]\n", "[api]\r", "line 7 has the character U+000D"),
        ("0.0.0.0:443", "443", "api.listen is not valid"),
        ("https://a.example.org", "a.example.org", "must start with http:// or https://"),
        ("https://a.example.org", "https://a.example.org/pombal", "may not have a path"),
        ("https://a.example.org", "http://a.example.org", "is http, but api.tls_cert or api.acme_email is set"),
        (plain, "public_url = 'http://a.example.org'", "overlay.allow_plain_public"),
        ("tls_key = \"/etc/key.pem\"", "", "api.tls_key is missing"),
        ("advertise = \"a.internal:7400\"", "advertise = '0.0.0.0:7400'", "cluster.advertise is not valid"),
        ("c.internal:7400", "c.internal", "item 3: it has no port"),
        ("c.internal:7400", "B.internal:7400", "lists b.internal:7400 twice"),
        ("\"custom\"", "'mainnet'", r#""polygon", "amoy" or "custom""#),
        ("31337", "1.5", "chain.chain_id is not valid"),
        ("[chain]", "[chain]\npoll_interval = '0s'", "chain.poll_interval is not valid (it is zero)"),
        ("[chain]", "[chain]\ncalls_per_second = 0", "chain.calls_per_second is not valid"),
        ("[chain]", "[chain]\ngraph_url = 'thegraph.com'", "chain.graph_url is not valid"),
        ("0x1111", "0x11", "chain.stream_registry is not valid"),
        ("[\"http://127.0.0.1:8545\"]", "[]", "chain.rpc_urls is not valid (it is empty)"),
        ("node_id", "id", r#""id" is neither node_id nor url"#),
        ("[overlay]", "[memory]\nlimit = \"100MiB\"\n[overlay]", "memory.limit is not valid (it is under 256"),
        ("[overlay]", "[erasure]\nwithin = 24\n[overlay]", "erasure.within is not valid"),
        ("[overlay]", "[bucket]\ncold_after = '1d'\n[overlay]", "bucket.url is missing"),
        ("[overlay]", "[bucket]\nurl = 'https://s3.example.org/name'\n[overlay]", "none of s3://"),
        ("[overlay]", "[bucket]\nurl = 'file:///srv/data/cold'\n[overlay]", "and data_dir lie within each other"),
        ("[overlay]", "[bucket]\nurl = 's3://n'\ncold_after = 'soon'\n[overlay]", "bucket.cold_after is not valid"),
        ("[overlay]", "[bucket]\nurl = 's3://n/a'\nmove_from = 's3://n'\n[overlay]", "name two places"),
    ] {
        assert!(SETTINGS.contains(from), "{from}");
        let error = parse(&SETTINGS.replace(from, to), &[]).err().expect(to).to_string();
        assert!(error.contains(expected) && !error.contains('\n'), "{to}: {error}");
    }
}

#[test]
fn an_error_does_not_repeat_credentials_from_a_buckets_url() {
    let error = parse(SETTINGS, &[("POMBAL_BUCKET__URL", "s3://key:hunter2@name")]).err().unwrap().to_string();
    assert!(error.contains("credentials belong in the environment") && !error.contains("hunter2"), "{error}");
}

#[test]
fn no_quota_may_be_zero_and_each_may_be_unlimited() {
    let keys = ["stream_bytes", "owner_bytes", "stream_partitions", "owner_partitions"];
    for key in keys {
        let error = parse(&format!("{SETTINGS}[quota]\n{key} = 0"), &[]).err().unwrap().to_string();
        assert!(error.contains(&format!("quota.{key} is 0")) && error.contains("unlimited"), "{error}");
    }
    let lines = keys.map(|key| format!("{key} = 'unlimited'\n")).concat();
    let quotas = parse(&format!("{SETTINGS}[quota]\n{lines}"), &[]).unwrap().quotas;
    assert_eq!([quotas.stream_bytes, quotas.owner_bytes], [u64::MAX; 2]);
    assert_eq!([quotas.stream_partitions, quotas.owner_partitions], [u32::MAX; 2]);
}

#[test]
fn a_key_file_may_be_untidy_and_is_never_quoted() {
    let dir = tempfile::tempdir().unwrap();
    let config = Config { key_file: dir.path().join("key"), ..parse(SETTINGS, &[]).unwrap() };
    let read = |text: String| std::fs::write(&config.key_file, text).map(|()| config.read_key()).unwrap();
    let digits = "ab".repeat(32);
    for text in [digits.clone(), format!("\u{feff} 0x{digits} \r\n\r\n"), format!("0X{}\n", digits.to_uppercase())] {
        assert_eq!(read(text).unwrap().secret_bytes(), [0xab; 32]);
    }
    for text in [format!("{digits}0"), digits.replacen('a', "g", 1), "0".repeat(64), String::new()] {
        let error = read(text).unwrap_err().to_string();
        assert!(error.contains("holds no key") && !error.contains("abab"), "{error}");
    }
}

#[test]
fn a_key_may_be_quoted_or_assigned_but_not_one_of_several() {
    let key = "ab".repeat(32);
    for form in ["\"0xK\"", "'K'\r\n", "\u{201c}K\u{201d}", "PRIVATE_KEY=0xK\n", "export PRIVATE_KEY = \"K\""] {
        let at = form.rfind('K').unwrap();
        let text = format!("{}{key}{}", &form[..at], &form[at + 1..]);
        assert_eq!(parse_key(&text).unwrap().secret_bytes(), [0xab; 32], "{form}");
    }
    for text in [format!("A={key}\nB={key}"), format!("{key}\nB={key}")] {
        let error = parse_key(&text).unwrap_err().to_string();
        assert!(error.contains("the key alone") && !error.contains("abab"), "{error}");
    }
}

#[test]
fn the_manual_lists_every_setting() {
    let manual = include_str!("../../../docs/settings.md");
    for (key, _) in source::KEYS {
        assert!(manual.contains(&format!("`{key}`")), "{key}");
    }
}

#[test]
fn the_chart_takes_every_setting_that_it_does_not_set_itself_and_no_other() {
    let schema: serde_json::Value = include_str!("../../../helm/pombal/values.schema.json").parse().unwrap();
    let mut taken = std::collections::BTreeSet::new();
    for (section, rules) in schema["properties"]["settings"]["properties"].as_object().unwrap() {
        let names = rules["propertyNames"]["enum"].as_array().unwrap();
        taken.extend(names.iter().map(|name| format!("{section}.{}", name.as_str().unwrap())));
    }
    let charts_own =
        "data_dir provider. admin. cluster. api.listen api.public_url api.shared_url api.tls_ api.acme_email";
    let known = super::source::KEYS.iter().map(|(key, _)| key.to_string());
    assert_eq!(taken, known.filter(|key| !charts_own.split(' ').any(|own| key.starts_with(own))).collect());
}
