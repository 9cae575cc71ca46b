//! `pombal serve` with no chain and no peers in reach: it must start all the same, and refuse only what is wrong.

use std::net::TcpListener;

use rustix::process::Signal;

use crate::{Dev, pombal, refusal, site::Site};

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

#[test]
fn a_failed_check_shows_in_the_exit_code_though_nobody_reads_the_report() {
    let (_turn, site) = (Dev::turn(), Site::new());
    for flags in [&[][..], &["--json"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(refusal(site.command("doctor").args(flags).stdout(writer)).contains("checks failed"));
    }
}
