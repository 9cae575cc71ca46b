//! The operator's settings: read, checked and typed. Every error is one line that names the setting and the cure.
//!
//! `source` merges the file, the environment and a named network's defaults. `sections` turns the result into the
//! `types` that the program uses, and makes the checks that span several settings.

mod bucket;
mod load;
mod memory;
mod networks;
mod sections;
mod source;
#[cfg(test)]
mod tests;
mod types;
mod values;

pub use self::types::{
    Api, Certificate, Chain, Cluster, Config, Overlay, POLL_INTERVAL, Telemetry, TlsFiles, parse_key, read_key,
};
pub use self::{bucket::Bucket, load::client_settings};
