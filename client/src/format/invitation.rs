//! Links to a channel. One to a protected channel holds its password, and the key that opens that.

use std::str::FromStr;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use percent_encoding::percent_decode_str;
use pombal_proto::StreamId;
use serde::{Deserialize, Serialize};

use super::{cipher, json, streams::Role};

const APP: &str = "https://app.pombo.cc/";
const CHANNEL: &str = "#/channel/";
const INVITE: &str = "#/invite/";

/// It has no `Debug`, which would show the password.
#[derive(Clone)]
pub struct Invitation {
    /// The conversation's stream.
    pub channel: StreamId,
    pub name: Option<String>,
    pub password: Option<String>,
}

/// It never quotes the link.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidInvitation {
    #[error("the invite link is cut short or damaged; copy all of it")]
    Link,
    #[error("a channel's id is its owner's address, a slash, and a name that ends in -1")]
    Id,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    s: String,
    n: Option<String>,
    t: Option<String>,
    p: Option<String>,
}

fn channel_id(text: &str) -> Result<StreamId, InvalidInvitation> {
    let is_channel = text.contains('/') && !text.contains("://") && Role::of(text) == Some(Role::Conversation);
    text.parse::<StreamId>().ok().filter(|_| is_channel).map(|id| id.canonical()).ok_or(InvalidInvitation::Id)
}

fn open(token: &str) -> Option<Contents> {
    let parts: Vec<_> = token.split('.').map(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok()).collect::<Option<_>>()?;
    let [iv, ciphertext, key] = &parts[..] else { return None };
    json::parse(str::from_utf8(&cipher::decrypt(key[..].try_into().ok()?, iv, ciphertext)?).ok()?)
}

/// From a channel's id, or either kind of link.
impl FromStr for Invitation {
    type Err = InvalidInvitation;

    fn from_str(text: &str) -> Result<Invitation, InvalidInvitation> {
        let text = text.trim();
        if let Some((_, token)) = text.split_once(INVITE) {
            let Contents { s, n, p, .. } = open(token).ok_or(InvalidInvitation::Link)?;
            return Ok(Invitation { channel: channel_id(&s)?, name: n, password: p });
        }
        let id = text.split_once(CHANNEL).map_or(text.into(), |(_, id)| percent_decode_str(id).decode_utf8_lossy());
        Ok(Invitation { channel: channel_id(&id)?, name: None, password: None })
    }
}

impl Invitation {
    pub fn link(&self) -> String {
        if self.password.is_none() {
            return format!("{APP}{CHANNEL}{}", self.channel);
        }
        let contents = Contents {
            s: self.channel.to_string(),
            n: self.name.clone(),
            t: Some("password".into()),
            p: self.password.clone(),
        };
        let (key, iv) = (rand::random(), rand::random());
        let ciphertext = cipher::encrypt(&key, &iv, &serde_json::to_vec(&contents).expect("it has only text"));
        let parts = [&iv[..], &ciphertext, &key].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part));
        format!("{APP}{INVITE}{}", parts.join("."))
    }
}
