//! The testbed and a provider of three members on the caller's loopback, for developing applications against.

use std::process::ExitCode;

use pombal_tests::{Permission, Provider, Server, Testbed, Transport, Who, data_path};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

const FUNDED_ACCOUNTS: usize = 3;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let transport = match args.as_slice() {
        [] => Transport::Tls,
        [flag] if flag == "--plain" => Transport::Plain,
        _ => {
            eprintln!("usage: sandbox [--plain]\n  --plain  serve http and ws, so that no certificate needs trusting");
            return ExitCode::from(2);
        }
    };
    let listen = |kind| signal(kind).expect("cannot listen for signals");
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt()), listen(SignalKind::terminate()));
    // Dropping `run` ends every process and removes the folder.
    tokio::select! {
        () = run(transport) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    ExitCode::SUCCESS
}

async fn run(transport: Transport) {
    eprintln!("Starting a chain, a Streamr network and a provider…");
    let testbed = Testbed::start_on_any_network().await;
    let provider = Provider::launch(&testbed, 3, transport).await;

    let (_, owner) = testbed.sdk.user(Server::Own).await;
    let stream = owner.create_public_stream("/sandbox").await;
    owner.grant(&stream, Who::Everyone, Permission::Publish).await;
    owner.assign(&stream, provider.address()).await;
    owner.publish(&stream, 0, json!({ "text": "Hello from the sandbox" })).await;
    provider.agreed_history(&stream, 0, 1).await;

    println!("\nConfiguration for @streamr/sdk. Add `auth`, and give each client a random nodeId of its own:\n");
    println!("{:#}\n\nFunded accounts and their keys:", testbed.sdk.config().await);
    for _ in 0..FUNDED_ACCOUNTS {
        let account = testbed.sdk.new_account().await;
        println!("  {}  {}", account.address, account.key);
    }
    println!("\nProvider  {}", provider.address());
    println!("URLs      {}", provider.urls().join("  "));
    println!("Stream    {stream}  (stored; anyone may publish and read)");
    println!("Logs      {}", testbed.folder().display());
    let mut curl = "curl".to_owned();
    if transport == Transport::Tls {
        let ca_file = testbed.ca.file.display();
        println!("CA        NODE_EXTRA_CA_CERTS={ca_file}  (for a browser, use `make sandbox ARGS=--plain`)");
        curl += &format!(" --cacert '{ca_file}'");
    }
    println!("\n  {curl} '{}{}'", provider.members[0].url, data_path(&stream, 0, "last?count=10"));
    println!("\nCtrl-C stops everything and discards the data.");
    std::future::pending().await
}
