//! `pombal init`, which contacts nothing, and the help that goes with it.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

use crate::{pombal, refusal, shell, succeeded};

const FLAGS: [&str; 4] = ["--url", "https://store.example.org", "--acme-email", "ops@example.org"];

fn init(dir: &Path, flags: &[&str]) -> Command {
    let mut command = pombal();
    command.current_dir(dir).arg("init").args(flags);
    command
}

#[test]
fn it_writes_a_private_key_and_never_over_one() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, read) = (dir.path(), |name: &str| fs::read_to_string(dir.path().join(name)).unwrap());
    for (flags, expected) in [
        (&[][..], "pass --url"),
        (&FLAGS[..2], "needs a certificate"),
        (&["--url", "http://store.example.org"], "browsers' messages would be lost"),
        (&["--url", "https://192.0.2.1", "--acme-email", "ops@example.org"], "has no host name"),
        (&[&FLAGS[..], &["--set", "retention.max_day=9"]].concat(), "retention.max_days"),
        (&[&FLAGS[..], &["--key-from", "/dev/null"]].concat(), "holds no key"),
        (&[&FLAGS[..], &["--bucket", "name/prefix"]].concat(), "bucket.url is not valid"),
    ] {
        assert!(refusal(&mut init(dir, flags)).contains(expected), "{flags:?}");
    }
    assert_eq!(fs::read_dir(dir).unwrap().count(), 0);

    succeeded(init(dir, &FLAGS).output().unwrap());
    let key = read("provider.key");
    assert_eq!(dir.join("provider.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(read("pombal.toml").contains(r#"listen = "[::]:443""#));
    assert!(refusal(&mut init(dir, &FLAGS)).contains("exists already"));

    fs::remove_file(dir.join("pombal.toml")).unwrap();
    let old = format!(r#"{{"client": {{"auth": {{"privateKey": "0x{}"}}}}}}"#, "AB".repeat(32));
    fs::write(dir.join("old.json"), format!("\u{feff}{old}\r\n")).unwrap();
    let taking_over = [&FLAGS[..], &["--key-from", "old.json"]].concat();
    assert!(refusal(&mut init(dir, &taking_over)).contains("never overwritten"));
    succeeded(init(dir, &FLAGS).output().unwrap());
    assert_eq!(read("provider.key"), key);
    succeeded(init(dir, &taking_over).args(["--config", "new/pombal.toml"]).output().unwrap());
    assert_eq!(read("new/provider.key").trim(), "ab".repeat(32));
}

#[test]
fn it_asks_on_a_terminal() {
    let dir = tempfile::tempdir().unwrap();
    let answers = r"nonsense\nhttps://store.example.org\n\n\n\ns3://name/prefix\nhttps://s3.example.org\n";
    let binary = env!("CARGO_BIN_EXE_pombal");
    let said = shell(&format!(
        "cd '{}' && printf '{answers}' | script -qec \"'{binary}' init\" /dev/null",
        dir.path().display()
    ));
    assert!(String::from_utf8(said).unwrap().contains("That will not do"));
    let settings = fs::read_to_string(dir.path().join("pombal.toml")).unwrap();
    for line in
        [r#"listen = "127.0.0.1:8080""#, r#"url = "s3://name/prefix""#, r#"endpoint = "https://s3.example.org""#]
    {
        assert!(settings.contains(line), "{settings}");
    }
}

#[test]
fn a_key_that_is_taken_over_brings_its_subgraph_or_is_asked_for_one() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, read) = (dir.path(), |name: &str| fs::read_to_string(dir.path().join(name)).unwrap());
    let auth = format!(r#""auth": {{"privateKey": "0x{}"}}"#, "ab".repeat(32));
    fs::write(dir.join("bare.json"), format!(r#"{{"client": {{{auth}}}}}"#)).unwrap();
    let contracts = r#""contracts": {"theGraphUrl": "https://graph.example.org/old"}"#;
    fs::write(dir.join("full.json"), format!(r#"{{"client": {{{auth}, {contracts}}}}}"#)).unwrap();
    let run = |folder: &str, flags: &[&str]| {
        let mut command = init(dir, &[&FLAGS[..], flags].concat());
        String::from_utf8(succeeded(command.args(["--config", &format!("{folder}/pombal.toml")]).output().unwrap()))
            .unwrap()
    };

    assert!(!run("new", &[]).contains("subgraph"));
    assert!(run("bare", &["--key-from", "bare.json"]).contains("chain.graph_url"));
    assert!(!run("full", &["--key-from", "full.json"]).contains("graph"));
    assert!(read("full/pombal.toml").contains(r#"graph_url = "https://graph.example.org/old""#));
    run("flag", &["--key-from", "full.json", "--graph-url", "https://graph.example.org/flag"]);
    assert!(read("flag/pombal.toml").contains("graph.example.org/flag"));

    let binary = env!("CARGO_BIN_EXE_pombal");
    let command = format!("'{binary}' init {} --key-from bare.json", FLAGS.join(" "));
    shell(&format!(
        "cd '{}' && printf 'https://graph.example.org/typed\\n' | script -qec \"{command}\" /dev/null",
        dir.display()
    ));
    assert!(read("pombal.toml").contains("graph.example.org/typed"));
}

#[test]
fn bash_completes_a_command() {
    let script = format!("source <('{}' completions bash)", env!("CARGO_BIN_EXE_pombal"));
    let script =
        format!("{script}; COMP_WORDS=(pombal doc) COMP_CWORD=1; _pombal pombal doc pombal; echo ${{COMPREPLY[@]}}");
    assert_eq!(succeeded(Command::new("bash").args(["-c", &script]).output().unwrap()), b"doctor\n");
}
