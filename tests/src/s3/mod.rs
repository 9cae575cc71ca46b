//! A real S3 server, a front with the manners of a distant one, and a look at what a provider has put there.

mod contents;
mod front;
mod server;

pub use self::{
    contents::Contents,
    front::{Call, Front, Held, Manners, Moment},
    server::{Prefix, S3},
};
