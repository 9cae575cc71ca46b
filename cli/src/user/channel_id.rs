//! A channel as an argument: its id, or a link to it.

use std::ffi::OsStr;

use clap::{
    Arg, Command,
    builder::{TypedValueParser, ValueParserFactory},
    error::ErrorKind,
};
use pombal_client::{Invitation, StreamId};

#[derive(Clone)]
pub struct ChannelId(pub StreamId);

/// clap's own would print the value that it refuses, and a link may hold a password.
#[derive(Clone)]
pub struct Parser;

impl ValueParserFactory for ChannelId {
    type Parser = Parser;

    fn value_parser() -> Parser {
        Parser
    }
}

impl TypedValueParser for Parser {
    type Value = ChannelId;

    fn parse_ref(&self, command: &Command, _: Option<&Arg>, value: &OsStr) -> Result<ChannelId, clap::Error> {
        let invitation = value.to_string_lossy().parse::<Invitation>();
        invitation
            .map(|it| ChannelId(it.channel))
            .map_err(|cause| command.clone().error(ErrorKind::ValueValidation, cause))
    }
}
