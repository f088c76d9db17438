//! Configs that their system writes anew, so that an edit would be lost.

use std::path::Path;

use anyhow::{Result, bail};

use crate::driver::installer::Platform;

const K0S_MARK: &str = "# k0s_managed=true";

/// Refuses such a config, with what to do instead. `text` is the file's at `path`.
pub fn check(os_release: &str, path: &Path, text: &str) -> Result<()> {
    let (os, path) = (Platform::parse(os_release, "").os, path.display());
    if os.starts_with("talos") {
        bail!(
            "Talos's files are read-only; gpuyard needs no shim there once the machine config turns on containerd's NRI"
        );
    }
    if os.starts_with("bottlerocket") {
        bail!(
            "Bottlerocket's files are read-only; gpuyard needs no shim there with a variant whose containerd has NRI on"
        );
    }
    if text.lines().any(|line| line.trim_start_matches('\u{feff}').starts_with(K0S_MARK)) {
        bail!(
            "k0s writes {path} anew at each start; for shares, turn on containerd's NRI in a file in /etc/k0s/containerd.d, or take the config over by removing its line `{K0S_MARK}`"
        );
    }
    Ok(())
}
