//! A Node.js script of `testbed/` that carries out operations for us.

use std::{os::fd::OwnedFd, path::Path};

use anyhow::anyhow;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::Mutex,
};

use crate::{
    TIMEOUT,
    process::{Process, command},
    testbed::SCRIPTS,
};

pub struct Driver {
    socket: Mutex<BufReader<UnixStream>>,
    pub process: Process,
}

impl Driver {
    pub fn spawn(script: &str, home: &Path, log: &Path, ca_file: &Path) -> anyhow::Result<Driver> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut node = command("node");
        node.arg(Path::new(SCRIPTS).join(script)).stdin(OwnedFd::from(theirs));
        // The SDK keeps its key store under HOME, and its `logLevel` setting does not reach the overlay.
        node.env("HOME", home).env("LOG_LEVEL", "warn").env("NODE_EXTRA_CA_CERTS", ca_file);
        let process = Process::spawn(node, log);
        ours.set_nonblocking(true)?;
        Ok(Driver { socket: Mutex::new(BufReader::new(UnixStream::from_std(ours)?)), process })
    }

    pub async fn call<T: DeserializeOwned>(&self, op: &str, args: Value) -> T {
        self.try_call(op, args).await.unwrap_or_else(|error| panic!("{error}"))
    }

    /// Fails if the operation throws. Panics if there is no answer, since the next call would get it.
    pub async fn try_call<T: DeserializeOwned>(&self, op: &str, args: Value) -> anyhow::Result<T> {
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Reply<T> {
            Ok(T),
            Error(String),
        }

        let mut socket = self.socket.lock().await;
        let exchange = async {
            socket.write_all(format!("{}\n", json!({ "op": op, "args": args })).as_bytes()).await?;
            let mut line = String::new();
            anyhow::ensure!(socket.read_line(&mut line).await? > 0, "Node.js has exited");
            Ok(serde_json::from_str(&line)?)
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Ok(Reply::Ok(value))) => Ok(value),
            Ok(Ok(Reply::Error(error))) => Err(anyhow!("{op} failed in Node.js: {error}")),
            Ok(Err(error)) => panic!("{op} got no answer from Node.js: {error}"),
            Err(_) => panic!("{op} took more than {TIMEOUT:?} in Node.js"),
        }
    }
}
