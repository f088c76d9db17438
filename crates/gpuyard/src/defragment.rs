//! `gpuyard defragment`

use std::io::{self, Write};

use anyhow::{Result, ensure};
use gpuyard_client::{
    Target,
    defragment::{self, Goal, Outcome},
};
use gpuyard_core::model::id::PodName;

use crate::table;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print the plan, and move nothing
    #[arg(long)]
    dry_run: bool,
    /// Empty this node instead, or without a name the least used one, so that an autoscaler can remove it
    #[arg(long, value_name = "NODE")]
    empty: Option<Option<String>>,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(Args { dry_run, empty, target }: Args) -> Result<()> {
    let is_emptying = empty.is_some();
    let Outcome { plans, waiting } =
        defragment::run(&target, empty.map_or(Goal::Place, Goal::Empty), dry_run)?;
    ensure!(
        !is_emptying || !plans.is_empty(),
        "nothing can be emptied: that takes a node with GPU pods that all may be moved, and room for them on other nodes that are in use"
    );
    let name = |pod: &PodName| format!("{}/{}", pod.namespace, pod.name);
    let rows = Vec::from_iter(plans.iter().flat_map(|plan| {
        let purpose = plan.pod.as_ref().map_or(format!("emptying {}", plan.node), |pod| {
            format!("{} on {}", name(pod), plan.node)
        });
        plan.victims.iter().map(move |it| {
            [name(&it.pod), it.from.clone(), it.to.clone().unwrap_or_default(), purpose.clone()]
        })
    }));
    let (moves, will) = (rows.len(), if dry_run { "would" } else { "will" });
    let gain = match plans.first() {
        None if waiting == 0 => "No GPU pod waits.".into(),
        None => format!(
            "No move would let any of the {waiting} waiting pod(s) run; `gpuyard why POD` says what each waits for."
        ),
        Some(plan) if is_emptying => {
            format!("\n{moves} move(s) {will} leave {} with no GPU pod.", plan.node)
        }
        Some(_) => {
            format!("\n{moves} move(s) {will} let {} of {waiting} waiting pod(s) run.", plans.len())
        }
    };
    Ok(writeln!(io::stdout(), "{}{gain}", table::render(["MOVE", "FROM", "TO", "FOR"], rows))?)
}
