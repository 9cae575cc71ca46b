//! The files of one member that has no chain and no peers in reach.

use std::{fs, net::TcpListener, process::Command};

use tempfile::TempDir;

use crate::{Running, eventually, pombal, refusal};

/// Below the ephemeral range, and apart from the ports of `pombal dev`.
fn free_ports() -> [u16; 3] {
    let mut free = (7500..8400).filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::array::from_fn(|_| free.next().unwrap())
}

pub struct Site {
    pub dir: TempDir,
    pub api_port: u16,
    pub settings: String,
}

impl Site {
    pub fn new() -> Site {
        let ([api_port, admin, closed], dir) = (free_ports(), tempfile::tempdir().unwrap());
        let (contract, node) = (format!("0x{}", "11".repeat(20)), "ee".repeat(20));
        let settings = format!(
            "[api]\nlisten = '127.0.0.1:{api_port}'\npublic_url = 'http://127.0.0.1:{api_port}'\n\
             [admin]\nlisten = '127.0.0.1:{admin}'\n\
             [chain]\nnetwork = 'custom'\nchain_id = 31337\nrpc_urls = ['http://127.0.0.1:{closed}']\n\
             stream_registry = '{contract}'\nstorage_registry = '{contract}'\nnode_registry = '{contract}'\n\
             [overlay]\nentry_points = [{{ node_id = '{node}', url = 'ws://127.0.0.1:{closed}' }}]\n"
        );
        let site = Site { dir, api_port, settings };
        site.write("pombal.toml", &site.settings);
        site.write("provider.key", &"ab".repeat(32));
        site
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    pub fn command(&self, name: &str) -> Command {
        let mut command = pombal();
        command.args([name, "--config"]).arg(self.dir.path().join("pombal.toml"));
        command
    }

    pub fn serve(&self) -> Running {
        let running = Running(self.command("serve").spawn().unwrap());
        let leads =
            || String::from_utf8(self.command("status").output().unwrap().stdout).unwrap().contains("  leader  ");
        eventually("the member leads", leads);
        running
    }

    pub fn refuses(&self, environment: &[(&str, &str)], expected: &str) {
        let line = refusal(self.command("serve").envs(environment.iter().copied()));
        assert!(line.contains(expected), "{line}");
    }
}
