//! `gpuyard top`

mod screen;
mod tables;

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use gpuyard_client::{Target, live, scope::Scope};
use serde_json::json;

use self::tables::Sort;
use crate::{options::Output, status, table};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What to order cards and pods by
    #[arg(long, value_name = "KEY", default_value = "name")]
    sort: Sort,
    /// Print it once in this format [default: live in a terminal, else table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Output>,
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { sort, output, scope, target }: Args) -> Result<()> {
    let first = live::load(&target, &scope)?;
    let text = match output {
        None if io::stdout().is_terminal() && io::stdin().is_terminal() => {
            return screen::run(first, sort, target, scope);
        }
        Some(Output::Json) => format!("{:#}\n", json!(first)),
        None | Some(Output::Table) => {
            first.overview.gaps.iter().for_each(|gap| eprintln!("gpuyard: {gap}"));
            let cards =
                table::render(tables::CARDS, tables::cards(&first, sort).map(|row| row.cells));
            let pods = table::render(tables::PODS, tables::pods(&first, sort).map(|row| row.cells));
            [tables::summary(&first) + "\n", cards, pods, status::quotas(&first.overview)]
                .join("\n")
                .trim_end()
                .to_owned()
                + "\n"
        }
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
