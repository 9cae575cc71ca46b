//! The SDK's browser build in headless Chromium. `testbed/page.js` is the page.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Account, Provider, Testbed};

/// A message to publish in partition 0 and to read back.
#[derive(Serialize)]
pub struct Errand {
    pub stream: String,
    pub content: Value,
    /// The contract to publish as.
    pub gate: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// Of the message as published, in hex.
    pub signature: String,
    /// The answer to the read before it was signed.
    pub unsigned_status: u16,
    /// In the `object` format.
    pub row: Value,
}

/// The page reads from the provider's first member, which is another origin.
pub async fn run(testbed: &Testbed, provider: &Provider, user: &Account, errands: &[Errand]) -> Vec<Outcome> {
    let certificates: Vec<_> =
        provider.members.iter().map(|it| it.settings_file().with_file_name("cert.pem")).collect();
    let job = json!({ "certificates": certificates, "key": user.key, "url": provider.urls()[0], "errands": errands });
    testbed.sdk.call("browse", job).await
}
