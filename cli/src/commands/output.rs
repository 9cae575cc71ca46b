//! The flag that several commands share.

use clap::Args;

#[derive(Args)]
pub struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
