//! Streams, with nothing of Pombo's in them: reading their rows, following them, publishing, and changing them on the chain.

mod backwards;
mod connection;
mod forwards;
mod peer;
mod providers;
mod publish;
mod rows;
mod transactions;

pub use self::transactions::{AnyCost, Payer};
pub(crate) use self::{
    backwards::Backwards,
    connection::Network,
    forwards::Forwards,
    peer::{Heard, Subscription},
    providers::{Endpoints, Provider},
    publish::{Audience, Proof},
    rows::{Stream, Verifier},
};
pub use self::{publish::Delivery, rows::Row};
