//! `gpuyard runtime`

use std::{
    io::{self, Write},
    path::{PathBuf, absolute},
};

use anyhow::Result;
use gpuyard_host::{
    Root,
    engine::{self, Change, Goal, Plan, Program},
};
use similar::TextDiff;

use crate::options;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add the runtime `nvidia` to an engine's config
    Configure {
        #[command(flatten)]
        args: Args,
        /// Also run containers that name no runtime on it; `docker run --gpus` needs this
        #[arg(long)]
        set_as_default: bool,
    },
    /// Take out what `configure` added
    Remove(Args),
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// containerd also finds k3s, RKE2 and MicroK8s
    #[arg(long, ignore_case = true)]
    engine: Engine,
    /// The engine's config on the machine [default: its usual place]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print a diff, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// After a change, restart the engine, and roll back unless it comes up healthy
    #[arg(long)]
    restart: bool,
    /// Where the machine's file system is mounted
    #[arg(long, value_name = "DIR", default_value = "/", value_parser = options::root)]
    root: Root,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    Containerd,
    Docker,
    #[value(alias = "cri-o")]
    Crio,
    K3s,
    Rke2,
    Microk8s,
}

pub(crate) fn run(command: Command) -> Result<()> {
    let (args, goal) = match command {
        Command::Configure { args, set_as_default } => {
            (args, Goal::Configure { as_default: set_as_default })
        }
        Command::Remove(args) => (args, Goal::Remove),
    };
    let engine = match args.engine {
        Engine::Containerd => engine::Engine::Containerd,
        Engine::Docker => engine::Engine::Docker,
        Engine::Crio => engine::Engine::Crio,
        Engine::K3s => engine::Engine::K3s,
        Engine::Rke2 => engine::Engine::Rke2,
        Engine::Microk8s => engine::Engine::Microk8s,
    };
    let config = args.config.map(absolute).transpose()?.map(|path| args.root.own_path(&path));
    let plan = engine::plan(&args.root, engine, config.as_deref(), goal)?;

    let mut notes = plan.notes.clone();
    let text = if plan.is_empty() {
        "Nothing to change.\n".into()
    } else if args.dry_run {
        plan.programs
            .iter()
            .map(|program| format!("# {}\n", describe(program)))
            .chain(visible(&plan).map(diff))
            .collect()
    } else {
        notes.extend(plan.apply(&args.root, args.restart)?);
        let files =
            visible(&plan).map(|change| format!("{} {}", verb(change), change.path.display()));
        let last = if args.restart {
            "The engine has restarted and is healthy."
        } else {
            "Restart the engine for this to take effect."
        };
        plan.programs
            .iter()
            .map(describe)
            .chain(files)
            .map(|step| format!("done: {step}\n"))
            .collect::<String>()
            + last
            + "\n"
    };
    io::stdout().write_all(text.as_bytes())?;
    notes.iter().for_each(|note| eprintln!("note: {note}"));
    Ok(())
}

fn visible(plan: &Plan) -> impl Iterator<Item = &Change> {
    plan.changes.iter().filter(|change| !change.is_backup)
}

fn verb(change: &Change) -> &'static str {
    match (&change.before, &change.after) {
        (None, _) => "create",
        (_, None) => "delete",
        _ => "edit",
    }
}

fn describe(program: &Program) -> String {
    match program {
        Program::Copy { path } => format!("copy gpuyard to {}", path.display()),
        Program::Link { path, target } => {
            format!("link {} to {}", path.display(), target.display())
        }
        Program::Unlink { path, .. } => format!("delete {}", path.display()),
    }
}

fn diff(change: &Change) -> String {
    let [before, after] = [&change.before, &change.after].map(Option::as_deref);
    let name =
        |text: Option<&str>| text.map_or("/dev/null".into(), |_| change.path.to_string_lossy());
    let diff = TextDiff::from_lines(before.unwrap_or_default(), after.unwrap_or_default());
    diff.unified_diff().header(&name(before), &name(after)).to_string()
}
