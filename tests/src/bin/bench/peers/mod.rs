//! The programs that Pombal is measured against, each started with its defaults but for addresses and folders.

mod etcd;
mod nats;
mod nginx;

use std::path::Path;

use pombal_tests::process::{Process, command};

pub use self::{etcd::Etcd, nats::Nats, nginx::Nginx};

fn spawn(folder: &Path, line: &str) -> Process {
    let mut words = line.split_whitespace();
    let program = words.next().expect("the line is empty");
    let mut command = command(program);
    command.args(words).current_dir(folder);
    Process::spawn(command, &folder.join(format!("{program}.log")))
}
