//! `pombal serve` with no chain and no peers in reach: it must start all the same, and refuse only what is wrong.

use std::{fs, net::TcpListener, process::Command};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::{Dev, Running, eventually, pombal, refusal};

/// Below the ephemeral range, and apart from the ports of `pombal dev`.
fn free_ports() -> [u16; 3] {
    let mut free = (7500..8400).filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    std::array::from_fn(|_| free.next().unwrap())
}

struct Site {
    dir: TempDir,
    api_port: u16,
    settings: String,
}

impl Site {
    fn new() -> Site {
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

    fn write(&self, name: &str, text: &str) {
        fs::write(self.dir.path().join(name), text).unwrap();
    }

    fn command(&self, name: &str) -> Command {
        let mut command = pombal();
        command.args([name, "--config"]).arg(self.dir.path().join("pombal.toml"));
        command
    }

    fn serve(&self) -> Running {
        let running = Running(self.command("serve").spawn().unwrap());
        let leads =
            || String::from_utf8(self.command("status").output().unwrap().stdout).unwrap().contains("  leader  ");
        eventually("the member leads", leads);
        running
    }

    fn refuses(&self, environment: &[(&str, &str)], expected: &str) {
        let line = refusal(self.command("serve").envs(environment.iter().copied()));
        assert!(line.contains(expected), "{line}");
    }
}

#[test]
fn files_saved_on_windows_work() {
    let (_turn, site) = (Dev::turn(), Site::new());
    site.write("pombal.toml", &format!("\u{feff}  {}", site.settings.replace("'\n", " '  \n").replace('\n', "\r\n ")));
    site.write("provider.key", &format!("\u{feff} 0x{} \r\n", "AB".repeat(32)));
    site.serve().stop(Signal::TERM);
}

#[test]
fn each_fault_stops_start_up_with_one_line() {
    let (_turn, site) = (Dev::turn(), Site::new());
    assert!(refusal(pombal().arg("serve").current_dir("/")).contains("--config FILE"));
    assert!(refusal(&mut site.command("status")).contains("start `pombal serve`"));
    assert!(refusal(site.command("register").arg("https://a.example.org")).contains("check chain.rpc_urls"));
    site.refuses(&[("POMBAL_API__LISTEN", "everywhere")], "POMBAL_API__LISTEN: api.listen is not valid");
    site.refuses(&[("POMBAL_PROVIDER__KEY_FILE", "absent.key")], "absent.key");
    site.refuses(&[("POMBAL_DATA_DIR", ".")], "holds files that are not Pombal's");
    site.refuses(&[("POMBAL_DATA_DIR", "provider.key")], "check data_dir");
    site.refuses(&[("POMBAL_OVERLAY__CA_FILE", "provider.key")], "holds no certificate");

    let occupant = TcpListener::bind(("127.0.0.1", site.api_port)).unwrap();
    site.refuses(&[], "stop what is using that port, or change api.listen");
    drop(occupant);
    assert!(!site.dir.path().join("data").exists());

    let running = site.serve();
    site.refuses(
        &[("POMBAL_API__LISTEN", "127.0.0.1:0"), ("POMBAL_ADMIN__LISTEN", "127.0.0.1:0")],
        "in use by another process",
    );
    running.stop(Signal::INT);
    site.write("provider.key", &"cd".repeat(32));
    site.refuses(&[], "belongs to provider");
}
