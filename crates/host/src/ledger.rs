//! The ledger's file.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use gpuyard_core::node::checkpoint::Checkpoint;
use gpuyard_formats::{
    Convert,
    ledger::{FORMAT, Stored},
};
use rustix::fs::{StatVfsMountFlags, statvfs};
use serde::Deserialize;

use crate::Root;

/// This is several times the largest ledger.
const ROOM_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
struct Header {
    version: u32,
}

#[derive(Debug, Clone)]
pub struct LedgerFile {
    root: Root,
    path: PathBuf,
}

impl LedgerFile {
    pub fn new(root: &Root, state_dir: &Path) -> Self {
        Self { root: root.clone(), path: state_dir.join("ledger.json") }
    }

    pub fn exists(&self) -> bool {
        self.root.exists(&self.path)
    }

    pub fn modified(&self) -> Option<SystemTime> {
        fs::metadata(self.root.local(&self.path)).ok()?.modified().ok()
    }

    /// Fails if the next write would, so that the node can stop taking shares before one is stuck.
    pub fn check_room(&self) -> Result<()> {
        let folder = self.path.with_file_name("");
        let Ok(disk) = statvfs(self.root.local(&folder)) else { return Ok(()) };
        ensure!(
            !disk.f_flag.contains(StatVfsMountFlags::RDONLY),
            "{} is read-only",
            folder.display()
        );
        // btrfs counts no inodes.
        let has_inodes = disk.f_files == 0 || disk.f_ffree > 0;
        ensure!(
            has_inodes && disk.f_bfree.saturating_mul(disk.f_frsize) >= ROOM_BYTES,
            "the file system of {} is full",
            folder.display()
        );
        Ok(())
    }

    /// Reads the ledger for those who only look.
    pub fn peek(&self) -> Option<Checkpoint> {
        let stored: Stored =
            serde_json::from_str(self.root.read(&self.path).ok()?.trim_start_matches('\u{feff}'))
                .ok()?;
        Some(stored.convert())
    }

    /// A damaged file is set aside and reads as empty. After an error, the file must not be replaced.
    pub fn load(&self) -> Result<Checkpoint> {
        let path = self.path.display();
        let text = match self.root.read(&self.path) {
            Ok(text) => text,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Checkpoint::default()),
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::FileTooLarge) =>
            {
                String::new()
            }
            Err(error) => return Err(error).context(format!("cannot read {path}")),
        };
        let text = text.trim_start_matches('\u{feff}');
        if let Ok(Header { version }) = serde_json::from_str(text) {
            ensure!(
                version <= FORMAT,
                "{path} has format {version}, and this release reads up to {FORMAT}"
            );
        }
        serde_json::from_str(text).map(Stored::convert).or_else(|error| {
            let local = self.root.local(&self.path);
            fs::rename(&local, local.with_extension("json.damaged"))
                .context(format!("cannot set {path} aside"))?;
            tracing::warn!(
                "{path} is damaged ({error}); it is kept as {path}.damaged and will be rebuilt"
            );
            Ok(Checkpoint::default())
        })
    }

    pub fn save(&self, ledger: &Checkpoint) -> Result<()> {
        let stored: Stored = ledger.clone().convert();
        self.root.write(&self.path, &serde_json::to_string_pretty(&stored)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::root::tests::machine;

    const FORMAT_1: &str = include_str!("../testdata/ledger-1.json");

    #[test]
    fn format_1_opens_whole() {
        for text in [FORMAT_1.to_owned(), format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"))] {
            let (_dir, root) = machine(&[("/state/ledger.json", &text)]);
            let file = LedgerFile::new(&root, "/state".as_ref());
            let ledger = file.load().unwrap();
            assert_eq!(
                (
                    &*ledger.allocations[0].owner.pod,
                    ledger.inventory.as_ref().unwrap().gpus[0].minor
                ),
                ("train", 1)
            );
            file.save(&ledger).unwrap();
            assert_eq!(file.load().unwrap(), ledger);
        }
    }

    #[test]
    fn cards_that_served_before_there_were_proofs_count_as_proven() {
        let is_proven = |text: &str| {
            let (_dir, root) = machine(&[("/ledger.json", text)]);
            let Checkpoint { inventory, health, .. } =
                LedgerFile::new(&root, "/".as_ref()).load().unwrap();
            let inventory = inventory.unwrap();
            health.is_tried(&inventory.gpus[0].uuid, &inventory.driver_version.to_string())
        };
        assert!(is_proven(FORMAT_1));
        assert!(!is_proven(&FORMAT_1.replacen('{', r#"{"hasProofs": true,"#, 1)));
    }

    #[test]
    fn a_damaged_file_is_kept_aside() {
        let (_dir, root) = machine(&[("/ledger.json", &FORMAT_1[..99])]);
        assert_eq!(LedgerFile::new(&root, "/".as_ref()).load().unwrap(), Checkpoint::default());
        assert_eq!(root.read("/ledger.json.damaged").unwrap(), FORMAT_1[..99]);
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let (_dir, root) = machine(&[("/ledger.json", r#"{"version": 2, "grants": 7}"#)]);
        let error = LedgerFile::new(&root, "/".as_ref()).load().unwrap_err();
        assert!(error.to_string().contains("has format 2"), "{error}");
        assert_eq!(root.list("/"), ["ledger.json"]);
    }
}
