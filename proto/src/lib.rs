pub mod limits;
pub mod overlay;
mod stream;
pub mod wire { include!(concat!(env!("OUT_DIR"), "/streamr.message.rs")); }
pub use stream::{InvalidStream, StreamId, StreamPart};
