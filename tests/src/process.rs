//! Child processes that log to a file and die on drop.

use std::{
    fs::File,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process};

use crate::eventually;

pub struct Process(Child);

/// A command that inherits no setting of the caller's, such as a proxy or a `POMBAL_` variable.
pub fn command(program: impl AsRef<Path>) -> Command {
    // Ends the child even if the test is killed before it can drop it. The signal comes when the spawning thread ends.
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "--"]).arg(program.as_ref());
    command.env_clear().env("NO_COLOR", "1").stdin(std::process::Stdio::null());
    for name in ["PATH", "POMBAL_LOG", "RUST_BACKTRACE", "LD_LIBRARY_PATH"] {
        command.envs(std::env::var_os(name).map(|value| (name, value)));
    }
    // Ctrl-C then reaches only the parent, which stops its children in order.
    command.process_group(0);
    command
}

/// `field` is a line of the process's status, such as `VmRSS:`. In bytes.
pub fn memory(id: u32, field: &str) -> anyhow::Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{id}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("the process has exited")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}

impl Process {
    /// Appends to `log`, so that it covers restarts.
    pub fn spawn(mut command: Command, log: &Path) -> Process {
        let open = || File::options().create(true).append(true).open(log).expect("cannot open the log");
        let child = command.stdout(open()).stderr(open()).spawn();
        Process(child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}")))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// User and system time of all its threads.
    pub fn processor_time(&self) -> Duration {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).expect("the child is gone");
        let fields = stat.rsplit_once(") ").expect("stat has no name").1.split(' ').skip(11).take(2);
        // Linux reports these in hundredths of a second on every architecture that we run on.
        Duration::from_millis(10 * fields.map(|ticks| ticks.parse::<u64>().expect("not a count")).sum::<u64>())
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("cannot signal the child");
    }

    /// Does not reap the child, so its id stays safe to signal.
    pub fn has_ended(&self) -> bool {
        use rustix::process::{WaitId, WaitIdOptions as Options, waitid};
        let options = Options::EXITED | Options::NOHANG | Options::NOWAIT;
        waitid(WaitId::Pid(Pid::from_child(&self.0)), options).expect("cannot ask after the child").is_some()
    }

    pub async fn exit_status(mut self) -> ExitStatus {
        eventually("the process exits", async || self.0.try_wait()?.context("it still runs")).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
