//! Keeps the checkpoint on disk, and a copy of it in `/run`.
//!
//! The copy lasts as long as the kernel's log. So an agent whose ledger is damaged, or behind for a full
//! disk, still knows which of the log's Xids it has dealt with.

use anyhow::Result;
use gpuyard_core::{
    model::cause,
    node::{
        checkpoint::Checkpoint,
        state::{NodeState, Saved},
    },
};
use gpuyard_host::{Root, agent_socket, ledger::LedgerFile};
use tokio::{task::spawn_blocking, time::timeout};

use crate::{
    RESCAN,
    state::{self, Shared},
};

pub(crate) struct Ledger {
    file: LedgerFile,
    copy: LedgerFile,
    /// What the file has. Absent while it cannot be read, and so must not be replaced.
    saved: Option<Checkpoint>,
    copied: Option<Checkpoint>,
}

impl Ledger {
    /// Also gives the state to start from.
    pub(crate) fn open(root: &Root, file: LedgerFile) -> (Self, NodeState) {
        let (copy, loaded) = (LedgerFile::new(root, agent_socket::FOLDER.as_ref()), file.load());
        let mut state = NodeState::new(loaded.as_ref().cloned().unwrap_or_default());
        // Release 0.2.0 writes no copy, so after a rollback the file can be the later one.
        if loaded.is_err() || copy.modified() > file.modified() {
            state.checkpoint = copy.peek().unwrap_or(state.checkpoint);
        }
        state.observed.has_lost_ledger = state.checkpoint == Checkpoint::default();
        if let Err(error) = &loaded {
            let cause = &cause::LEDGER_NOT_SAVED;
            state.observed.reports.insert(cause.id, cause.found(format!("{error:#}")));
        }
        (Self { file, copy, saved: loaded.ok(), copied: None }, state)
    }

    /// Returns when gpuyard is leaving the node.
    pub(crate) async fn keep(mut self, shared: &Shared) {
        let mut changes = shared.subscribe();
        while let Some(checkpoint) =
            shared.read(|state| (!state.desired.is_leaving).then(|| state.checkpoint.clone()))
        {
            let (own, shared) = (checkpoint.clone(), shared.clone());
            let step = move || {
                let outcome = self.write(own, &shared);
                shared.report(
                    &cause::LEDGER_NOT_SAVED,
                    outcome.err().map(|error| format!("{error:#}")),
                );
                self
            };
            self = spawn_blocking(step).await.expect("a panic ends the process");
            let is_due =
                |state: &NodeState| state.checkpoint != checkpoint || state.desired.is_leaving;
            _ = timeout(RESCAN, state::until(&mut changes, is_due)).await;
        }
    }

    fn write(&mut self, checkpoint: Checkpoint, shared: &Shared) -> Result<()> {
        // A copy would count for more than a file that it knows nothing of.
        let is_complete = self.saved.is_some();
        let saved = self.save(&checkpoint, shared);
        if is_complete && self.copied.as_ref() != Some(&checkpoint) {
            // A share's own files go to `/run` too.
            self.copy.save(&checkpoint)?;
            self.copied = Some(checkpoint);
        }
        saved.and_then(|()| self.file.check_room()).and_then(|()| self.copy.check_room())
    }

    fn save(&mut self, checkpoint: &Checkpoint, shared: &Shared) -> Result<()> {
        if self.saved.is_none() {
            let found = self.file.load()?;
            shared.update(|state| {
                state.checkpoint.recover_faults(found.health.faults.clone());
                state.checkpoint.has_edited_runtime |= found.has_edited_runtime;
                state.observed.saved = Saved::of(&found);
            });
            // The next pass writes what has been merged.
            self.saved = Some(found);
            return Ok(());
        }
        if self.saved.as_ref() != Some(checkpoint) {
            self.file.save(checkpoint)?;
            shared.update(|state| state.observed.saved = Saved::of(checkpoint));
            self.saved = Some(checkpoint.clone());
        }
        Ok(())
    }
}
