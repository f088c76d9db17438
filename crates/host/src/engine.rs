//! Sets up container engines to use the shim: plan the change, then apply it with a way back.

mod defaults;
mod files;
mod install;
mod plan;
mod service;
mod survey;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};

use self::service::Verdict;
pub(crate) use self::{
    defaults::trust,
    install::{WRAPPED, is_ours},
    survey::survey,
};
pub use self::{
    defaults::{default_is_shim, leftover_default_runtime},
    install::Program,
    plan::plan,
};
use crate::Root;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Engine {
    Containerd,
    Docker,
    Crio,
    K3s,
    Rke2,
    Microk8s,
    K0s,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Goal {
    Configure { as_default: bool },
    Remove,
}

#[derive(Debug)]
pub struct Plan {
    pub engine: Engine,
    pub goal: Goal,
    /// The file that the engine is pointed at.
    pub config: PathBuf,
    pub programs: Vec<Program>,
    pub changes: Vec<Change>,
    /// What the admin should know.
    pub notes: Vec<String>,
}

/// An absent text is an absent file.
#[derive(Debug)]
pub struct Change {
    pub path: PathBuf,
    pub before: Option<String>,
    pub after: Option<String>,
    /// The file is kept only for the undo's sake.
    pub is_backup: bool,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.programs.is_empty()
    }

    /// Leaves the engine's files as they were unless it succeeds. Returns what the admin should know.
    pub fn apply(&self, root: &Root, restart: bool) -> Result<Vec<String>> {
        ensure!(
            !restart || root.is_running_machine(),
            "--restart works only on this machine, not with --root"
        );
        let service =
            restart.then(|| service::Service::find(root, self.engine, &self.config)).transpose()?;
        let mut notes = Vec::new();

        let mut steps = || {
            self.programs.iter().try_for_each(|program| program.apply(root))?;
            self.changes.iter().try_for_each(|change| change.put(root, change.after.as_deref()))?;
            let config = self.config.display();
            match (service::check(root, self.engine, &self.config), self.goal) {
                (Verdict::Refused(why), Goal::Configure { .. }) => bail!("the engine refuses {config}: {why}"),
                (Verdict::Refused(why), Goal::Remove) => notes.push(format!("without gpuyard's settings the engine refuses {config}; mend that before it restarts: {why}")),
                (Verdict::LacksRuntime, Goal::Configure { .. }) => notes.push(format!(
                    "containerd reads {config}, but ignores its CRI settings, ours too; bring it to this containerd's config version"
                )),
                (Verdict::Unchecked, Goal::Configure { .. }) => notes.push("the engine's own parser could not check the result here".into()),
                _ => {}
            }
            Ok(())
        };
        if let Err(error) = steps() {
            return Err(self.roll_back(root).err().unwrap_or(error.context("nothing was changed")));
        }

        if let Some(service) = service
            && let Err(error) = service.restart()
        {
            self.roll_back(root)?;
            service.restart().with_context(|| {
                format!("{error:#}; the change was rolled back, but that did not help")
            })?;
            bail!("{error:#}; the change was rolled back, and the engine runs again");
        }
        Ok(notes)
    }

    fn roll_back(&self, root: &Root) -> Result<()> {
        for change in self.changes.iter().rev() {
            // One that failed to be written needs no undoing, and could not have it.
            if root.read(&change.path).ok() != change.before {
                change
                    .put(root, change.before.as_deref())
                    .context("the change failed, and so did rolling it back")?;
            }
        }
        self.programs.iter().for_each(|program| program.undo(root));
        Ok(())
    }
}

impl Change {
    fn put(&self, root: &Root, text: Option<&str>) -> Result<()> {
        match text {
            // A daemon.json can hold a proxy's password.
            Some(text) => root.write_with_mode(
                &self.path,
                text.as_bytes(),
                if self.is_backup { 0o600 } else { 0o644 },
            ),
            None => remove(&root.local(&self.path)),
        }
    }
}

fn remove(path: &Path) -> Result<()> {
    fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
}
