//! What every release so far has stored still opens whole. Never change a fixture: add one.

use std::{collections::BTreeMap, fs, path::Path};

use pombal_proto::export::{Reader, Record};
use serde_json::Value;

use crate::{Dev, shell, site::Site, succeeded};

fn run(site: &Site, command: &str, args: &[&str]) -> Value {
    serde_json::from_slice(&succeeded(site.command(command).args(args).output().unwrap())).unwrap_or_default()
}

fn site_of(fixture: &Path) -> Site {
    let site = Site::new();
    site.write("pombal.toml", &format!("{}[retention]\ndefault_days = 99999\nmax_days = 99999\n", site.settings));
    site.write("provider.key", &fs::read_to_string(fixture.join("key.txt")).unwrap());
    site
}

#[test]
fn data_folders_backups_and_exports_of_every_release_open_whole() {
    let _turn = Dev::turn();
    let fixtures: Vec<_> = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures")).unwrap().collect();
    assert!(!fixtures.is_empty());
    for fixture in fixtures.into_iter().map(|entry| entry.unwrap().path()) {
        let path = |name: &str| fixture.join(name).to_str().unwrap().to_owned();
        let answers: BTreeMap<String, Value> =
            serde_json::from_slice(&fs::read(path("answers.json")).unwrap()).unwrap();
        let assert_answers = |site: &Site| {
            // It has the row that was erased, which must stay out.
            run(site, "import", &[&path("before-erasure.export")]);
            for (read, expected) in &answers {
                let served = shell(&format!("curl -sf 'http://127.0.0.1:{}{read}'", site.api_port));
                assert_eq!(serde_json::from_slice::<Value>(&served).unwrap(), *expected, "{fixture:?}");
            }
            assert_eq!(run(site, "streams", &["--json"])["blocked"][0], "blocked.eth");
        };
        let rows = answers.values().map(|rows| rows.as_array().unwrap().len()).sum::<usize>();
        let assert_rows = |site: &Site| assert_eq!(run(site, "streams", &["--json"])["streams"][0]["rows"], rows);

        let (copied, restored, imported) = (site_of(&fixture), site_of(&fixture), site_of(&fixture));
        shell(&format!("cp -r '{}' '{}'", path("data"), copied.dir.path().display()));
        run(&restored, "restore", &[&path("backups")]);
        for site in [&copied, &restored] {
            let _running = site.serve();
            assert_rows(site);
            assert_answers(site);
        }

        // Without a chain the stream cannot be read, so the rows are compared as exports.
        let export = |site: &Site| {
            let bytes = succeeded(site.command("export").output().unwrap());
            let mut reader = Reader::new(&bytes[..]).unwrap();
            let records = std::iter::from_fn(|| reader.read().unwrap());
            Vec::from_iter(records.filter(|record| matches!(record, Record::Row(_) | Record::Tombstone(_))))
        };
        let running = copied.serve();
        let expected = export(&copied);
        drop(running);
        let _running = imported.serve();
        run(&imported, "import", &[&path("all.export")]);
        assert_rows(&imported);
        assert!(expected.len() > rows && export(&imported) == expected);
    }
}
