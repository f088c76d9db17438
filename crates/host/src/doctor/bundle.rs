//! The evidence for a support ticket. It holds only what is named here: engines' configs can have
//! registry and proxy passwords, so they appear only as what `doctor` has read from them.

use std::collections::BTreeMap;

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use gpuyard_core::diagnosis::doctor::Diagnosis;
use gpuyard_formats::{Convert, v1alpha1::Fault};

use super::Subject;
use crate::{device_nodes, driver_files::Search, engine, kernel, kernel_log, ledger::LedgerFile};

const COPIED: [&str; 4] = [
    "/etc/os-release",
    "/proc/sys/kernel/osrelease",
    "/proc/driver/nvidia/version",
    "/proc/driver/nvidia/params",
];

impl Subject<'_> {
    /// The bundle, as a gzipped tar file.
    pub fn bundle(self, diagnosis: &Diagnosis) -> Result<Vec<u8>> {
        let root = self.root;
        let search = Search::new(root, self.driver_root);
        let driver = kernel::loaded_version(root).and_then(|version| search.driver(&version));
        let log = kernel_log::on_nvidia(root).unwrap_or_default();
        let faults: Option<BTreeMap<String, Fault>> = LedgerFile::new(root, self.state_dir)
            .peek()
            .map(|ledger| ledger.health.faults.convert());
        let mut files = vec![
            ("doctor.json".to_owned(), serde_json::to_string_pretty(diagnosis)?),
            ("gpuyard-version".into(), env!("CARGO_PKG_VERSION").into()),
            ("cards".into(), format!("{:#?}", Vec::from_iter(crate::pci::all_cards(root)))),
            ("driver".into(), format!("installed: {:?}\n{driver:#?}", search.installed_versions())),
            ("device-nodes".into(), format!("{:#?}", device_nodes::present(root))),
            ("engines".into(), format!("{:#?}", engine::survey(root).0)),
            ("faults.json".into(), serde_json::to_string_pretty(&faults)?),
            (
                "kernel.log".into(),
                Vec::from_iter(log.lines().filter(|line| !line.contains("Serial Number")))
                    .join("\n"),
            ),
        ];
        files.extend(
            COPIED.iter().filter_map(|path| Some((path[1..].into(), root.read(path).ok()?))),
        );

        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for (name, text) in files {
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            header.set_mode(0o644);
            header.set_mtime(std::time::SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            archive.append_data(&mut header, format!("gpuyard-doctor/{name}"), text.as_bytes())?;
        }
        Ok(archive.into_inner()?.finish()?)
    }
}
