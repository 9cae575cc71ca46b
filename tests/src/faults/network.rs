//! Hosts in network namespaces of their own, and the wires between them.
//!
//! Every namespace has only loopback. A port that is served in one is listened on in all the others, by this process,
//! which carries the bytes across. So it can delay them or hold them back, and needs nothing of the kernel for that.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
    path::Path,
    sync::{Arc, mpsc as std_mpsc},
    time::Duration,
};

use anyhow::ensure;
use bytes::BytesMut;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpSocket, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{Semaphore, mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    eventually,
    process::{Process, command},
};

/// What one direction of a connection holds. It stands for a large TCP window.
const IN_FLIGHT_BYTES_MAX: usize = 32 << 20;
const READ_BYTES: usize = 256 << 10;

/// A host's number, or `None` for the test's own namespace, which no fault cuts off.
pub type Place = Option<usize>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// Connections that `from` opens to `to` stall. Those that `to` opens work.
    Calls { from: usize, to: usize },
    /// Nothing that `from` sends reaches `to`, on any connection.
    Bytes { from: usize, to: usize },
}

#[derive(Default)]
struct Wires {
    cuts: HashSet<Cut>,
    /// Each way, between this host and any other.
    delays: HashMap<usize, Duration>,
}

struct Host {
    /// A socket belongs to the namespace of the thread that made it.
    socket_maker: std_mpsc::Sender<oneshot::Sender<io::Result<TcpSocket>>>,
    keeper: Process,
}

struct Shared {
    hosts: Vec<Host>,
    wires: watch::Sender<Wires>,
}

pub struct Network {
    shared: Arc<Shared>,
    listeners: JoinSet<()>,
}

impl Host {
    async fn create(folder: &Path) -> Host {
        let mut keep = command(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/isolated"));
        keep.args(["sleep", "infinity"]);
        let keeper = Process::spawn(keep, &folder.join("namespaces.log"));
        let namespace = eventually("a namespace is set up", async || {
            ensure!(std::fs::read_to_string(format!("/proc/{}/comm", keeper.id()))? == "sleep\n", "it is not");
            Ok(File::open(format!("/proc/{}/ns/net", keeper.id()))?)
        });
        let namespace = namespace.await;
        let (socket_maker, requests) = std_mpsc::channel::<oneshot::Sender<_>>();
        std::thread::spawn(move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).expect("cannot enter it");
            requests.iter().for_each(|request| drop(request.send(TcpSocket::new_v4())));
        });
        Host { socket_maker, keeper }
    }
}

impl Network {
    pub async fn create(hosts: usize, folder: &Path) -> Network {
        let hosts = futures::future::join_all((0..hosts).map(|_| Host::create(folder))).await;
        Network { shared: Arc::new(Shared { hosts, wires: watch::Sender::default() }), listeners: JoinSet::new() }
    }

    /// What to put before a command to run it on a host.
    pub fn entrance(&self, host: usize) -> Vec<String> {
        vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", self.shared.hosts[host].keeper.id()), "--".into()]
    }

    /// Makes the port at the end of `address`, which is served at `home`, reachable from everywhere.
    pub async fn route(&mut self, address: &str, home: Place) {
        let port = address.rsplit(':').next().and_then(|port| port.parse().ok()).expect("the address ends in a port");
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        for place in (0..self.shared.hosts.len()).map(Some).chain([None]).filter(|&place| place != home) {
            let socket = self.shared.socket(place).await.expect("cannot make a socket");
            let listener = socket.bind(address).and_then(|()| socket.listen(1024)).expect("cannot listen");
            let shared = self.shared.clone();
            self.listeners.spawn(async move {
                let mut connections = JoinSet::new();
                while let Ok((caller, _)) = listener.accept().await {
                    connections.spawn(shared.clone().relay(caller, place, home, address));
                    while connections.try_join_next().is_some() {}
                }
            });
        }
    }

    pub fn cut(&self, cut: Cut) {
        self.shared.wires.send_modify(|wires| _ = wires.cuts.insert(cut));
    }

    /// From every other host, both ways.
    pub fn isolate(&self, host: usize) {
        for other in 0..self.shared.hosts.len() {
            self.cut(Cut::Bytes { from: host, to: other });
            self.cut(Cut::Bytes { from: other, to: host });
        }
    }

    pub fn delay(&self, host: usize, each_way: Duration) {
        self.shared.wires.send_modify(|wires| _ = wires.delays.insert(host, each_way));
    }

    /// The median time that a byte takes from one host to another and back. The relay's timers add to the set delay.
    pub async fn measure_round_trip(&mut self, from: usize, to: usize) -> io::Result<Duration> {
        let (socket, address) = (self.shared.socket(Some(to)).await?, (Ipv4Addr::LOCALHOST, crate::free_port()).into());
        socket.bind(address)?;
        let listener = socket.listen(1)?;
        self.route(&address.to_string(), Some(to)).await;
        let mut near = self.shared.socket(Some(from)).await?.connect(address).await?;
        let (mut far, _) = listener.accept().await?;
        let mut times = [Duration::ZERO; 25];
        for time in &mut times {
            let start = Instant::now();
            near.write_u8(0).await?;
            let byte = far.read_u8().await?;
            far.write_u8(byte).await?;
            near.read_u8().await?;
            *time = start.elapsed();
        }
        times.sort();
        Ok(times[times.len() / 2])
    }

    /// What was held back now arrives, as it would over TCP.
    pub fn heal(&self) {
        self.shared.wires.send_replace(Wires::default());
    }
}

impl Shared {
    async fn socket(&self, place: Place) -> io::Result<TcpSocket> {
        let Some(host) = place else { return TcpSocket::new_v4() };
        let (request, socket) = oneshot::channel();
        self.hosts[host].socket_maker.send(request).map_err(io::Error::other)?;
        socket.await.map_err(io::Error::other)?
    }

    async fn relay(self: Arc<Self>, mut caller: TcpStream, from: Place, to: Place, address: SocketAddr) {
        let relaying = async {
            let mut callee = self.socket(to).await?.connect(address).await?;
            caller.set_nodelay(true)?;
            callee.set_nodelay(true)?;
            let ends = from.zip(to);
            let [there, back] = [ends, ends.map(|(from, to)| (to, from))];
            let ((from_caller, to_caller), (from_callee, to_callee)) = (caller.split(), callee.split());
            tokio::try_join!(
                self.carry(from_caller, to_callee, ends, there),
                self.carry(from_callee, to_caller, ends, back)
            )
        };
        if relaying.await.is_err() {
            let _ = caller.set_zero_linger();
        }
    }

    /// `call` and `direction` are from one host to another, if both ends are on hosts.
    async fn carry(
        &self,
        mut source: ReadHalf<'_>,
        mut sink: WriteHalf<'_>,
        call: Option<(usize, usize)>,
        direction: Option<(usize, usize)>,
    ) -> io::Result<()> {
        let Some(((caller, callee), (from, to))) = call.zip(direction) else {
            tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(READ_BYTES, source), &mut sink).await?;
            return sink.shutdown().await;
        };
        let room = Semaphore::new(IN_FLIGHT_BYTES_MAX);
        let (wire, mut arrivals) = mpsc::unbounded_channel();
        let send = async {
            let (wire, mut buffer) = (wire, BytesMut::new());
            loop {
                buffer.reserve(READ_BYTES / 4);
                let length = source.read_buf(&mut buffer).await?;
                let share = room.acquire_many(length as u32).await;
                let delay = [from, to].map(|host| self.wires.borrow().delays.get(&host).copied()).into_iter().max();
                let _ = wire.send((buffer.split(), Instant::now() + delay.flatten().unwrap_or_default(), share));
                if length == 0 {
                    return Ok(());
                }
            }
        };
        let deliver = async {
            let cuts = [Cut::Calls { from: caller, to: callee }, Cut::Bytes { from, to }];
            let mut wires = self.wires.subscribe();
            while let Some((bytes, due, _share)) = arrivals.recv().await {
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                let _ = wires.wait_for(|wires| !cuts.iter().any(|cut| wires.cuts.contains(cut))).await;
                sink.write_all(&bytes).await?;
            }
            sink.shutdown().await
        };
        tokio::try_join!(send, deliver).map(drop)
    }
}
