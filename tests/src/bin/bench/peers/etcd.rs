//! Three members of etcd, through the two gRPC calls that we need. It syncs, and has no TLS and no signatures to check.

use bytes::Bytes;
use http::uri::PathAndQuery;
use pombal_tests::{
    Folder, eventually,
    faults::Network,
    free_port,
    process::{Process, memory},
};
use tonic::{client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

/// A put's key and value, or a range's start and end: the field numbers are the same.
#[derive(prost::Message)]
struct Pair {
    #[prost(bytes = "bytes", tag = "1")]
    first: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    second: Bytes,
}

#[derive(prost::Message)]
struct Rows {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    rows: Vec<Bytes>,
}

pub struct Etcd {
    channels: Vec<Channel>,
    members: Vec<Process>,
    _folder: Folder,
}

impl Etcd {
    pub async fn start() -> Etcd {
        Etcd::start_on(None).await
    }

    /// With a network, each member is on the host of its number.
    pub async fn start_on(mut network: Option<&mut Network>) -> Etcd {
        let (folder, url) = (Folder::create(), || format!("http://127.0.0.1:{}", free_port()));
        let urls = [(); 3].map(|()| (url(), url()));
        let cluster =
            urls.iter().enumerate().map(|(name, (_, peer))| format!("{name}={peer}")).collect::<Vec<_>>().join(",");
        let mut entrances = [(); 3].map(|()| String::new());
        if let Some(network) = &mut network {
            for (host, (client, peer)) in urls.iter().enumerate() {
                network.route(client, Some(host)).await;
                network.route(peer, Some(host)).await;
                entrances[host] = network.entrance(host).join(" ");
            }
        }
        let start = |(name, (client, peer)): (usize, &(String, String))| {
            let entrance = &entrances[name];
            super::spawn(folder.path(), &format!(
                "{entrance} etcd --name {name} --listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer}
                 --initial-advertise-peer-urls {peer} --initial-cluster {cluster} --quota-backend-bytes 8000000000"
            ))
        };
        let members = urls.iter().enumerate().map(start).collect();
        let channels =
            urls.map(|(client, _)| Channel::from_shared(client).expect("the URL is valid").connect_lazy()).into();
        let etcd = Etcd { channels, members, _folder: folder };
        for member in 0..3 {
            eventually("etcd serves", async || {
                etcd.call(member, "/etcdserverpb.KV/Put", "ready".into(), Bytes::new()).await
            })
            .await;
        }
        etcd
    }

    async fn call(&self, member: usize, path: &'static str, first: Bytes, second: Bytes) -> anyhow::Result<usize> {
        let mut grpc = Grpc::new(self.channels[member % 3].clone());
        grpc.ready().await?;
        let (request, codec) = (tonic::Request::new(Pair { first, second }), ProstCodec::<Pair, Rows>::default());
        Ok(grpc.unary(request, PathAndQuery::from_static(path), codec).await?.into_inner().rows.len())
    }

    /// Through the members in turn.
    pub async fn put(&self, number: usize, value: Bytes) {
        self.call(number, "/etcdserverpb.KV/Put", key(number), value).await.expect("a put failed");
    }

    /// A linearizable read of the first `count` keys, from one member.
    pub async fn range(&self, member: usize, count: usize) {
        assert_eq!(
            self.call(member, "/etcdserverpb.KV/Range", key(0), key(count)).await.expect("a range failed"),
            count
        );
    }

    /// Of all the members together.
    pub fn peak_resident_bytes(&self) -> u64 {
        self.members.iter().map(|member| memory(member.id(), "VmHWM:").expect("etcd has exited")).sum()
    }
}

fn key(number: usize) -> Bytes {
    format!("key-{number:012}").into()
}
