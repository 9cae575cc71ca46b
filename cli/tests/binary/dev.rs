use rustix::process::Signal;
use serde_json::Value;

use crate::{Dev, pombal, refusal, shell};

fn rows(line: &str) -> Vec<Value> {
    serde_json::from_slice(&shell(line)).unwrap()
}

#[test]
fn its_printed_lines_work_and_its_data_outlives_ctrl_c() {
    let (_turn, parent) = (Dev::turn(), tempfile::tempdir().unwrap());
    let dir = parent.path().join("it's got spaces");
    let dev = Dev::start(&dir);
    let curl = dev.line("curl ").to_owned();
    assert!(rows(&curl)[0]["content"]["text"].is_string());

    let oldest = curl.replace("last?count=3", "from?fromTimestamp=0");
    let urls = dev.urls();
    let first = rows(&oldest).remove(0);
    assert_eq!(urls.len(), 3);
    for url in &urls {
        assert_eq!(rows(&oldest.replace(urls[0], url))[0], first);
    }

    let [gated, inbox] = ["/gated-1", "/Pombo-DM-1"].map(|stream| dev.line(stream));
    assert!([gated, inbox].iter().all(|line| rows(line)[0]["content"]["text"].is_string()));
    let trespass = format!("{} 2>&1; test $? = 1", inbox.replace("owner.key", "member.key"));
    assert!(String::from_utf8(shell(&trespass)).unwrap().contains("403 Forbidden"));

    let own_channel = ["channel create", "channel send", "channel history"].map(|command| dev.line(command));
    let printed = String::from_utf8(shell(&own_channel.join(" && "))).unwrap();
    assert!(printed.lines().count() == 2 && printed.ends_with(": Anyone home?\n"), "{printed}");

    let page = dev.line("See the cluster").split([' ', ',']).find(|word| word.starts_with("http:")).unwrap();
    assert!(String::from_utf8(shell(&format!("curl -fsS {page}"))).unwrap().contains("Largest streams"));

    let status = dev.line(" status ");
    let text = String::from_utf8(shell(status)).unwrap();
    assert_eq!(text.matches(" follower ").count(), 2);
    assert!(text.lines().any(|line| line.contains("measure usage") && line.contains("s ago")), "{text}");
    let report: Value = serde_json::from_slice(&shell(&format!("{status} --json"))).unwrap();
    assert_eq!(report["streams"], 11);
    assert!(report["members"].as_array().unwrap().iter().any(|member| member["id"] == report["leader"]));

    let raw = curl.replace("count=3", "count=1&format=raw");
    let verdict = shell(&format!("{raw} | '{}' inspect", env!("CARGO_BIN_EXE_pombal")));
    assert_eq!(serde_json::from_slice::<Value>(&verdict).unwrap()["verdict"], "valid");

    assert!(refusal(pombal().args(["dev", "--dir"]).arg(&dir)).contains("stop what is using that port"));
    let count = rows(&oldest).len();
    dev.process.stop(Signal::INT);

    let dev = Dev::start(&dir);
    assert_eq!(dev.line("curl "), curl);
    let after = rows(&oldest);
    assert!(after[0] == first && after.len() > count);
    dev.process.stop(Signal::TERM);
}

#[test]
fn its_bucket_is_a_folder_that_restores_it() {
    let (_turn, parent) = (Dev::turn(), tempfile::tempdir().unwrap());
    let dir = parent.path().join("with a bucket");
    let dev = Dev::start(&dir);
    let oldest = dev.line("curl ").replace("last?count=3", "from?fromTimestamp=0");
    let (first, status) = (rows(&oldest).remove(0), dev.line(" status ").to_owned());
    dev.process.stop(Signal::INT);

    let dev = Dev::start_with(&dir, &["--bucket"]);
    // It returns once the bucket has a backup.
    shell(&status.replace(" status ", " compact "));
    dev.process.stop(Signal::INT);

    for member in 1..=3 {
        std::fs::remove_dir_all(dir.join(format!("member-{member}"))).unwrap();
    }
    shell(&status.replace(" status ", " restore --from-bucket "));
    let dev = Dev::start(&dir);
    assert_eq!(rows(&oldest)[0], first);
    dev.process.stop(Signal::INT);
}

#[test]
fn it_leaves_someone_elses_folder_alone() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("provider.key"), "precious").unwrap();
    assert!(refusal(pombal().args(["dev", "--dir"]).arg(dir.path())).contains("name an empty or new folder"));
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn the_readmes_three_commands_work_and_a_gated_channel_is_named_as_such() {
    let (_turn, parent) = (Dev::turn(), tempfile::tempdir().unwrap());
    let dev = Dev::start(&parent.path().join("pombal-dev"));
    let run =
        |lines: &str| String::from_utf8(shell(&format!("set -e; cd '{}'\n{lines}", parent.path().display()))).unwrap();
    let readme = include_str!("../../../README.md");
    let lines: Vec<_> = readme.lines().filter(|line| line.contains("pombal-dev/pombal channel")).collect();
    assert!(lines.len() == 3 && run(&lines.join("\n")).ends_with(": Anyone home?\n"));

    let gated = dev.line("/gated-1").rsplit(' ').next().unwrap();
    assert!(
        run(&format!("! pombal-dev/pombal channel history --network dev {gated} 2>&1")).contains("contract-backed")
    );
    dev.process.stop(Signal::INT);
}
