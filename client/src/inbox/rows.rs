//! Sealing rows for an inbox, and opening those of our own.

use anyhow::Context;
use pombal_proto::{SigningKey, signature};
use tokio::task::spawn_blocking;

use crate::{
    Client, Row,
    format::{
        json,
        proof::new_key,
        seal::{self, Envelope, Opened},
        streams::inbox_of,
    },
    network::{Backwards, Endpoints, Stream},
};

pub const NO_INBOX: &str = "this account has no inbox; make one with `pombal inbox create`";
pub const NOT_STORED: &str = "no provider stores this account's inbox; repair it with `pombal inbox create`";

fn open(row: &Row, key: &SigningKey) -> Option<Opened> {
    let envelope: Envelope = json::parse(&row.json()?)?;
    match envelope.is_old() {
        true => envelope.open_old(key, &signature::signer_key(&row.message)?).filter(|it| it.sender == row.publisher),
        false => envelope.open(key),
    }
}

impl Client {
    pub(super) async fn own_inbox(&self) -> anyhow::Result<Option<Stream>> {
        self.network.stream(&inbox_of(self.address())).await
    }

    pub(super) fn read_inbox(
        &self,
        endpoints: Endpoints,
        inbox: &Stream,
        partition: u32,
        rows_max: usize,
    ) -> Backwards {
        self.network.backwards(endpoints, inbox, partition, rows_max).signed_by(self.key())
    }

    /// Those that open.
    pub(super) async fn unseal(&self, rows: Vec<Row>) -> anyhow::Result<Vec<(Opened, Row)>> {
        let key = self.key().clone();
        Ok(spawn_blocking(move || rows.into_iter().filter_map(|row| Some((open(&row, &key)?, row))).collect()).await?)
    }

    /// The row's key and its content.
    pub(super) fn seal(&self, recipient: &[u8], object: &str) -> anyhow::Result<(SigningKey, String)> {
        let ephemeral = new_key();
        let content = seal::seal(self.key(), recipient, &ephemeral, rand::random(), object);
        Ok((ephemeral, content.context("the recipient's key is not a public key")?))
    }
}
