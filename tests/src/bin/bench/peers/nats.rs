//! NATS JetStream with three replicas. It acknowledges before it syncs, so it is a ceiling and no peer.

use std::time::{Duration, Instant};

use anyhow::ensure;
use pombal_tests::{Folder, eventually, free_port, process::Process};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufStream},
    net::TcpStream,
    time::timeout,
};

pub struct Nats {
    client: Client,
    _servers: Vec<Process>,
    _folder: Folder,
}

struct Client(BufStream<TcpStream>);

impl Client {
    async fn connect(port: u16) -> anyhow::Result<Client> {
        let socket = TcpStream::connect(("127.0.0.1", port)).await?;
        socket.set_nodelay(true)?;
        let mut client = Client(BufStream::with_capacity(1 << 16, 1 << 16, socket));
        client.0.write_all(b"CONNECT {\"verbose\":false}\r\nSUB replies 1\r\n").await?;
        Ok(client)
    }

    async fn ask(&mut self, subject: &str, payload: &[u8]) -> anyhow::Result<()> {
        for piece in [format!("PUB {subject} replies {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"] {
            self.0.write_all(piece).await?;
        }
        Ok(())
    }

    /// Waits for one answer, which is JSON on a line of its own.
    async fn answer(&mut self) -> anyhow::Result<()> {
        let mut line = String::new();
        while !line.starts_with('{') {
            if line.starts_with("PING") {
                self.0.write_all(b"PONG\r\n").await?;
            }
            line.clear();
            ensure!(self.0.read_line(&mut line).await? > 0, "it has hung up");
        }
        ensure!(!line.contains("\"error\""), "{line}");
        Ok(())
    }
}

impl Nats {
    pub async fn start() -> Nats {
        let (folder, ports) = (Folder::create(), [(); 3].map(|()| (free_port(), free_port())));
        let routes = ports.map(|(_, route)| format!("nats://127.0.0.1:{route}")).join(",");
        let start = |(port, route)| {
            super::spawn(
                folder.path(),
                &format!(
                    "nats-server --addr 127.0.0.1 --port {port} --name n{port} --jetstream --store_dir {port}
                 --cluster_name bench --cluster nats://127.0.0.1:{route} --routes {routes}"
                ),
            )
        };
        let servers = ports.map(start).into();
        let client = eventually("JetStream has a stream", async || {
            let mut client = Client::connect(ports[0].0).await?;
            client.ask("$JS.API.STREAM.CREATE.rows", br#"{"name":"rows","num_replicas":3,"storage":"file"}"#).await?;
            client.0.flush().await?;
            timeout(Duration::from_secs(1), client.answer()).await??;
            Ok(client)
        });
        Nats { client: client.await, _servers: servers, _folder: folder }
    }

    /// Acknowledged messages a second.
    pub async fn publish(&mut self, payload: &[u8], in_flight: usize, time: Duration) -> anyhow::Result<f64> {
        let (start, mut sent, mut acknowledged) = (Instant::now(), 0, 0);
        while start.elapsed() < time || acknowledged < sent {
            if start.elapsed() < time && sent - acknowledged <= in_flight / 2 {
                while sent - acknowledged < in_flight {
                    self.client.ask("rows", payload).await?;
                    sent += 1;
                }
                self.client.0.flush().await?;
            }
            timeout(pombal_tests::TIMEOUT, self.client.answer()).await??;
            acknowledged += 1;
        }
        Ok(acknowledged as f64 / start.elapsed().as_secs_f64())
    }
}
