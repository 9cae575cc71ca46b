//! The `pombal` binary as its users meet it, with nothing else installed but `curl`, `bash` and `script`.

mod dev;
mod fixtures;
mod http;
mod init;
mod inspect;
mod read;
mod site;
mod start_up;

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Output, Stdio},
    sync::{Mutex, PoisonError, mpsc},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};

const TIMEOUT: Duration = Duration::from_secs(90);

/// `pombal dev` picks the first free ports, so two that start together would pick the same.
static PORTS: Mutex<()> = Mutex::new(());

fn pombal() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pombal"));
    command.env_clear().stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Killed on drop.
struct Running(Child);

impl Running {
    fn exit_code(&mut self) -> Option<i32> {
        eventually("pombal exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    fn stop(mut self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
        assert_eq!(self.exit_code(), Some(0));
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs a command that must fail, and returns the one line that it printed.
fn refusal(command: &mut Command) -> String {
    let mut running = Running(command.spawn().unwrap());
    assert_eq!(running.exit_code(), Some(1));
    let text = std::io::read_to_string(running.0.stderr.take().unwrap()).unwrap();
    assert_eq!(text.lines().count(), 1, "{text}");
    text
}

fn succeeded(output: Output) -> Vec<u8> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn shell(line: &str) -> Vec<u8> {
    succeeded(Command::new("sh").args(["-c", line]).env("no_proxy", "*").output().unwrap())
}

struct Dev {
    process: Running,
    /// What it printed, trimmed.
    lines: Vec<String>,
}

impl Dev {
    /// The caller holds [`Dev::turn`].
    fn start(dir: &Path) -> Dev {
        Dev::start_with(dir, &[])
    }

    fn start_with(dir: &Path, flags: &[&str]) -> Dev {
        let mut command = pombal();
        command.args(["dev", "--dir"]).arg(dir).args(flags).stderr(Stdio::inherit());
        let mut process = Running(command.spawn().unwrap());
        let (sender, printed) = mpsc::channel();
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        std::thread::spawn(move || stdout.lines().try_for_each(|line| sender.send(line.unwrap().trim().to_owned())));
        let lines = std::iter::repeat_with(|| printed.recv_timeout(TIMEOUT).expect("dev printed no greeting"));
        Dev { process, lines: lines.take_while(|line| !line.starts_with("Ctrl-C")).collect() }
    }

    fn turn() -> impl Drop {
        PORTS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn line(&self, part: &str) -> &str {
        self.lines.iter().find(|line| line.contains(part)).unwrap_or_else(|| panic!("no {part} in {:?}", self.lines))
    }

    fn urls(&self) -> Vec<&str> {
        self.lines.iter().map(String::as_str).filter(|line| line.starts_with("https://")).collect()
    }
}
