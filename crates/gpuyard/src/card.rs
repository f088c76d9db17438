//! `gpuyard card`

use std::io::{self, Write};

use anyhow::Result;
use gpuyard_client::{
    Target,
    card::{self, Change},
};

const MAX_REASON_CHARS: usize = 200;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Keep a card from new pods until it is released
    Isolate {
        /// Why, for whoever sees it next
        #[arg(long, value_name = "TEXT", default_value = "an admin asked for it", value_parser = reason)]
        reason: String,
        #[command(flatten)]
        card: Card,
    },
    /// Offer an isolated card again, whatever its fault, and with no test
    Release(Card),
    /// Reset a faulty card that no pod holds, test it, and offer it again
    Reset(Card),
}

#[derive(clap::Args)]
pub(crate) struct Card {
    node: String,
    /// Its index or UUID
    gpu: String,
    #[command(flatten)]
    target: Target,
}

fn reason(text: &str) -> Result<String, String> {
    let fits = (1..=MAX_REASON_CHARS).contains(&text.trim().chars().count());
    fits.then(|| text.trim().into()).ok_or(format!("give 1 to {MAX_REASON_CHARS} characters"))
}

pub(crate) fn run(command: Command) -> Result<()> {
    let (Card { node, gpu, target }, wanted) = match command {
        Command::Isolate { card, reason } => (card, Change::Isolate(reason)),
        Command::Release(card) => (card, Change::Release),
        Command::Reset(card) => (card, Change::Reset),
    };
    Ok(writeln!(io::stdout(), "{}", card::ask(&target, &node, &gpu, &wanted)?)?)
}
