//! One device of a user, who runs `pombal account`, `channel`, `dm` and the like.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
    sync::atomic::{AtomicU32, Ordering},
};

use serde_json::Value;

use crate::{
    Account, TIMEOUT, Testbed, eventually, holds,
    process::{Process, command},
};

static NEXT_FOLDER: AtomicU32 = AtomicU32::new(0);

pub struct User {
    pub account: Account,
    /// Its store is `home` in here.
    pub folder: PathBuf,
    pub variables: Vec<(String, String)>,
}

/// A command that keeps running.
pub struct Running {
    pub process: Process,
    log: PathBuf,
}

fn objects(text: &str) -> Vec<Value> {
    text.lines().filter(|line| line.starts_with('{')).filter_map(|line| serde_json::from_str(line).ok()).collect()
}

impl User {
    /// With a new account that has funds.
    pub async fn new(testbed: &Testbed) -> User {
        User::with_account(testbed, testbed.sdk.new_account().await).await
    }

    pub async fn with_account(testbed: &Testbed, account: Account) -> User {
        let user = User::without_store(testbed, account);
        user.run(&["account", "import", &user.file("key", &user.account.key)]).await;
        user
    }

    pub fn without_store(testbed: &Testbed, account: Account) -> User {
        let folder = testbed.folder().join(format!("user-{}", NEXT_FOLDER.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(&folder).expect("cannot make a folder");
        fs::write(folder.join("pombal.toml"), testbed.settings()).expect("cannot write the settings");
        User { account, folder, variables: vec![("POMBAL_PASSWORD".into(), "the store's password".into())] }
    }

    /// Returns its path.
    pub fn file(&self, name: &str, text: &str) -> String {
        fs::write(self.folder.join(name), text).expect("cannot write a file");
        self.folder.join(name).to_string_lossy().into_owned()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut pombal =
            command(std::env::var_os("POMBAL_BIN").expect("POMBAL_BIN must name the binary; `make test` sets it"));
        pombal.args(args).args(["--home", "home", "--allow-loopback"]).current_dir(&self.folder);
        pombal.envs(self.variables.iter().cloned());
        pombal
    }

    pub async fn output(&self, args: &[&str]) -> Output {
        let mut pombal = tokio::process::Command::from(self.command(args));
        let output = tokio::time::timeout(2 * TIMEOUT, pombal.kill_on_drop(true).output()).await;
        output.unwrap_or_else(|_| panic!("{args:?} does not end")).expect("cannot run pombal")
    }

    /// With `--json --yes`. Returns the objects that it printed.
    pub async fn run(&self, args: &[&str]) -> Vec<Value> {
        let output = self.output(&[args, &["--json", "--yes"]].concat()).await;
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !errors.contains("not synced"), "{args:?}: {errors}");
        objects(&String::from_utf8_lossy(&output.stdout))
    }

    /// The `id` that the command prints.
    pub async fn id_of(&self, args: &[&str]) -> String {
        self.run(args).await[0]["id"].as_str().expect("it printed no id").to_owned()
    }

    /// One field of each object that the command prints.
    pub async fn column(&self, args: &[&str], field: &str) -> Vec<String> {
        self.run(args).await.iter().map(|object| object[field].as_str().unwrap_or_default().to_owned()).collect()
    }

    /// The command has to fail, and say these words.
    pub async fn assert_refused(&self, args: &[&str], words: &str) {
        let output = self.output(args).await;
        assert!(
            output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains(words),
            "{args:?}: {output:?}"
        );
    }

    /// With `--json`.
    pub fn spawn(&self, args: &[&str]) -> Running {
        let log = self.folder.with_extension(format!("{}.log", NEXT_FOLDER.fetch_add(1, Ordering::Relaxed)));
        Running { process: Process::spawn(self.command(&[args, &["--json"]].concat()), &log), log }
    }
}

impl Running {
    pub fn printed(&self) -> String {
        fs::read_to_string(&self.log).expect("cannot read the log")
    }

    pub async fn until_listening(self) -> Running {
        eventually("it is listening", async || holds!(self.printed().contains("Listening"), "{}", self.printed()))
            .await;
        self
    }

    /// All that it has printed, once that is at least `count` objects.
    pub async fn objects(&self, count: usize) -> Vec<Value> {
        let has_them = async || holds!(objects(&self.printed()).len() >= count, "{}", self.printed());
        eventually(&format!("it prints {count} objects"), has_them).await;
        objects(&self.printed())
    }
}
