//! Opens the ports that a member listens on, and shares the process's file descriptors among their callers.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::anyhow;
use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;

/// Connections that may wait to be accepted. The kernel lowers it to its own limit.
const BACKLOG: i32 = 4096;
/// For the store's files, the other members, the RPCs and the admin port. The store alone keeps up to 384 open.
const DESCRIPTORS_RESERVED_MAX: usize = 1024;

/// `[::]` is every address of the machine, whether it has IPv4, IPv6 or both.
pub fn bind(setting: &str, address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = match listen(address) {
        Err(error)
            if address.ip() == Ipv6Addr::UNSPECIFIED && Errno::from_io_error(&error) == Some(Errno::AFNOSUPPORT) =>
        {
            listen((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        listener => listener,
    };
    listener.map_err(|error| {
        let cure = match error.kind() {
            io::ErrorKind::AddrInUse => "stop what is using that port, or change",
            io::ErrorKind::PermissionDenied => "grant CAP_NET_BIND_SERVICE, or use a port above 1023 in",
            _ => "give an address of this machine in",
        };
        anyhow!("cannot listen on {address}: {error}; {cure} {setting}")
    })
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        // Otherwise a setting of the machine decides.
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}

/// How many connections the API's clients may have. Streamr peers may have as many again.
pub fn connections_max() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(u32::MAX.into()) as usize;
    (limit - DESCRIPTORS_RESERVED_MAX.min(limit / 3 * 2)) / 2
}
