//! The test's network: nothing but loopback, and ports that nobody else takes.

use std::{
    net::{Ipv4Addr, TcpListener},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
};

/// Panics unless loopback is the only interface, as it is under `scripts/isolated`.
pub fn require_loopback_only() {
    // Unlike /sys/class/net, this file follows the caller's network namespace.
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").expect("the tests need Linux and /proc");
    let others: Vec<_> =
        table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).filter(|name| *name != "lo").collect();
    assert!(
        others.is_empty(),
        "stock Streamr peers may run only where loopback is the sole interface, but there is also {others:?}. \
         Use `make test`, or put `scripts/isolated` before the command"
    );
}

/// A port that stays this process's until it exits, even while the server on it is down.
pub fn free_port() -> u16 {
    // The kernel may give an ephemeral port to any outgoing connection.
    let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").expect("no ephemeral port range");
    let ends: Vec<u16> = range.split_whitespace().map(|end| end.parse().expect("not a port")).collect();
    (20_000..=u16::MAX)
        .filter(|port| !(ends[0]..=ends[1]).contains(port))
        .find(|&port| claim(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .expect("no free port outside the ephemeral range")
}

pub fn free_address() -> String {
    format!("127.0.0.1:{}", free_port())
}

/// An abstract socket is a lock with the same scope as the port, and needs no cleaning up.
fn claim(port: u16) -> bool {
    SocketAddr::from_abstract_name(format!("pombal-tests-port-{port}"))
        .and_then(|name| UnixListener::bind_addr(&name))
        .map(std::mem::forget)
        .is_ok()
}
