//! A bot that answers `!ping` and `!roll` in one channel.
//!
//! ```sh
//! export POMBAL_PASSWORD=…
//! pombal account new --home bot
//! cargo run -p pombal-client --example bot -- bot dev <channel id or link>
//! ```

use std::env;

use anyhow::{Context, bail};
use pombal_client::{Client, Device, Event, Settings};

fn answer(text: &str) -> Option<String> {
    match text.trim() {
        "!ping" => Some("pong".into()),
        "!roll" => Some(rand::random_range(1..=6).to_string()),
        _ => None,
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [home, network, channel] = &arguments[..] else { bail!("usage: bot HOME polygon|amoy|dev CHANNEL") };
    let password = env::var("POMBAL_PASSWORD").context("set POMBAL_PASSWORD")?;

    let client = Client::new(Device::open(home.as_ref(), &password).await?, Settings::named(network)?)?;
    let channel = client.join(channel.parse()?).await?;
    let mut events = channel.follow().await?;
    println!("{} is listening in {}", client.address(), channel.id());

    loop {
        if let Event::Message(message) = events.next().await?
            && let Some(text) = answer(&message.text)
            && let Err(error) = channel.reply(&message, &text).await
        {
            eprintln!("cannot answer: {error:#}");
        }
    }
}
