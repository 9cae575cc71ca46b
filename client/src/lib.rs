//! A Pombo client with no browser. It shares channels, DMs and an account with the Pombo app.
//!
//! A [`Device`] is the encrypted store of one account. With the [`Settings`] of a network it makes a [`Client`], which opens
//! [`Channel`]s, sends DMs and syncs. Providers and neighbours are not trusted: every row's signature and publisher are
//! checked. Everything needs a multi-threaded Tokio runtime.
//!
//! # Creating a channel, and reading it
//!
//! ```no_run
//! use pombal_client::{Account, AnyCost, Client, Device, NewChannel, Settings};
//!
//! # async fn example() -> anyhow::Result<()> {
//! let device = Device::create("alice".as_ref(), Account::random(), "the store's password").await?;
//! let client = Client::new(device, Settings::named("dev")?)?;
//! let channel = client.create_channel(NewChannel { name: "Loft".into(), ..NewChannel::default() }, &AnyCost).await?;
//! channel.send("Anyone home?").await?;
//! for message in channel.history(50, None).await?.messages {
//!     println!("{}: {:?}", message.author, message.text);
//! }
//! client.close().await;
//! # Ok(()) }
//! ```
//!
//! # Answering DMs
//!
//! ```no_run
//! use pombal_client::{Client, Event};
//!
//! # async fn example(client: Client) -> anyhow::Result<()> {
//! let answering = tokio::spawn(async move {
//!     let mut events = client.follow_dms().await?;
//!     while let Ok(event) = events.next().await {
//!         if let Event::Message(message) = event {
//!             client.send_dm(message.author, "Back on Monday.", Some(&message)).await?;
//!             client.sync_after_change().await?;
//!         }
//!     }
//!     anyhow::Ok(())
//! });
//! # answering.await? }
//! ```
//!
//! # Layers
//!
//! | Module | Job |
//! |---|---|
//! | `channel`, `inbox` | What a user does |
//! | `timeline`, [`state`] | What a reader sees, and what devices share. No I/O |
//! | [`mod@format`] | The app's formats and cryptography. No I/O |
//! | `network` | Streams: verified reads, publishing, subscribing and transactions |
//! | [`Rotation`], [`history`] | HTTP to providers: URLs in turn, and careful copying of a whole partition |
//!
//! The crate knows nothing of RocksDB, Raft or the command line.

mod answer;
mod channel;
mod client;
mod clock;
pub mod dev;
mod device;
mod endpoint;
mod error;
pub mod files;
pub mod format;
pub mod history;
mod inbox;
mod network;
pub mod networks;
mod rotation;
mod settings;
pub mod state;
mod timeline;
pub mod tls;
mod urls;
mod window;

pub use pombal_chain::{Change, Quote, http_client, providers};
pub use pombal_proto::{Address, StreamId};

pub use self::{
    channel::{
        AllMessages, AllRows, Channel, ChannelEvents, Erasure, Kind, Membership, NewChannel, Outcome, ProviderReport,
        Renewal, Sent, Storage,
    },
    client::Client,
    device::Device,
    endpoint::{Read, partition_path},
    error::{Error, root_cause},
    format::{invitation::Invitation, keystore::Account, payload::Action},
    inbox::{DmEvents, SyncReport},
    network::{AnyCost, Delivery, Payer, Row},
    rotation::{Rotation, usable},
    settings::{NO_PROVIDER, Settings},
    state::Mode,
    timeline::{Event, Message, Page},
    urls::{BaseUrl, HttpUrl, InvalidUrl},
};
