//! Connections, and the way into the network.

use std::sync::Arc;

use anyhow::ensure;
use futures::future::join_all;
use pombal_overlay::{EntryPoint, NodeId, Overlay};
use pombal_tests::{eventually, stock::new_address};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::net::TcpListener;

use crate::scene::{ENTRY, Ours, Scene, part};

#[tokio::test]
async fn dialling_each_other_at_once_leaves_one_working_link_and_a_wrong_id_leaves_none() {
    let stock = Scene::with_entry_point().await;
    for _ in 0..12 {
        // Its first dial happens only when this task yields, which is once the ping has been ordered.
        let ours = stock.ours().await;
        stock.ping(ENTRY, &ours.address).await;
        ours.join(1).await;
        assert!(stock.ping(ENTRY, &ours.address).await);
        assert_eq!(ours.overlay.status().connections, 1);
        assert!(!stock.ping(ENTRY, &EntryPoint { node_id: NodeId::random(), ..ours.address.clone() }).await);
        ours.overlay.shutdown().await;
        stock.comes_to_have("connections", ENTRY, ours.id(), false).await;
    }
}

#[tokio::test]
async fn a_stock_publisher_reaches_us_over_tls() {
    let stock = Scene::with_entry_point().await;
    let folder = stock.folder.path();
    stock.ca.issue(folder).unwrap();
    let chain = vec![CertificateDer::from_pem_file(folder.join("cert.pem")).unwrap()];
    let tls = rustls::ServerConfig::builder_with_provider(stock.ca.client_config().crypto_provider().clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(folder.join("key.pem")).unwrap())
        .unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(tls));

    let mut address = new_address();
    address.endpoint.tls = true;
    let listener = TcpListener::bind(("127.0.0.1", address.endpoint.port)).await.unwrap();
    let (overlay, inbox) = Overlay::start(stock.config(&address));
    let handle = overlay.clone();
    let server = tokio::spawn(async move {
        loop {
            let stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            let upgraded = tokio_tungstenite::accept_async(stream).await.unwrap().into_inner();
            let overlay = handle.clone();
            tokio::spawn(async move { overlay.accept(upgraded, None).await });
        }
    });
    let ours = Ours { overlay, inbox, address, server };
    ours.join(1).await;
    stock.first_messages_reach(&mut [ours], 1).await;
}

#[tokio::test]
async fn we_wait_for_an_entry_point_and_announce_again_when_it_restarts() {
    let stock = Scene::empty().await;
    let ours = stock.ours().await;
    ours.overlay.join(part(0));
    let first = stock.start_at(&stock.entry_point).await;
    stock.comes_to_have("listed", first, ours.id(), true).await;

    stock.ask::<()>("stop", first).await;
    stock.start_at(&stock.entry_point).await;
    eventually("we are connected again", async || {
        ensure!(ours.overlay.status().connections == 1);
        Ok(())
    })
    .await;
    stock.first_messages_reach(&mut [ours], 1).await;
}

#[tokio::test]
async fn an_sdk_client_can_enter_a_network_of_our_own() {
    let stock = Scene::empty().await;
    let mut peers = [stock.ours_at(stock.entry_point.clone()).await, stock.ours().await, stock.ours().await];
    join_all(peers.iter().map(|peer| peer.join(3))).await;
    stock.first_messages_reach(&mut peers, 3).await;
}
