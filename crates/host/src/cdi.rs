//! The CDI specs on a machine.

use std::{fs, path::PathBuf};

use anyhow::Result;
use gpuyard_core::{
    container::{
        capability::Capabilities,
        cdi::{self, Author},
    },
    driver::resources::DriverResources,
    model::gpu::Inventory,
};

use crate::{Root, stage};

const PATTERNS: [&str; 4] =
    ["/etc/cdi/*.json", "/etc/cdi/*.yaml", "/run/cdi/*.json", "/run/cdi/*.yaml"];
const AGENTS_OWN: &str = "/run/cdi/gpuyard.json";

/// Every spec of `nvidia.com/gpu` devices that engines will read.
pub fn specs(root: &Root) -> Vec<(PathBuf, Author, String)> {
    let read = |path: PathBuf| {
        let text = root.read(&path).ok()?;
        Some((path, cdi::author(&text)?, text))
    };
    PATTERNS.iter().flat_map(|pattern| root.glob(pattern)).filter_map(read).collect()
}

/// The spec's text, once the folder that it mounts is ready.
pub fn generate(root: &Root, resources: &DriverResources, inventory: &Inventory) -> Result<String> {
    stage::link(root, &resources.driver, Capabilities::ALL, &root.resolve(cdi::FOLDER))?;
    Ok(cdi::spec(resources, inventory, true))
}

/// Removes the agent's own spec at an uninstall, and the folder unless an admin's spec needs it.
pub fn withdraw(root: &Root) {
    _ = fs::remove_file(root.local(AGENTS_OWN));
    if specs(root).iter().all(|(_, author, _)| *author != Author::Gpuyard) {
        _ = fs::remove_dir_all(root.local(cdi::FOLDER));
    }
}

/// Rewrites the specs that gpuyard wrote. Keeps one of its own only where there is no other, since a
/// name that two files of a folder have is unusable.
pub fn refresh(root: &Root, resources: &DriverResources, inventory: &Inventory) -> Result<()> {
    let (current, mut specs) = (generate(root, resources, inventory)?, specs(root));
    let own = specs.extract_if(.., |(path, ..)| path == AGENTS_OWN).next();
    match own {
        Some(_) if !specs.is_empty() => fs::remove_file(root.local(AGENTS_OWN))?,
        None if specs.is_empty() => return root.write(AGENTS_OWN, &current),
        own => specs.extend(own),
    }
    let mut stale =
        specs.iter().filter(|(_, author, text)| *author == Author::Gpuyard && *text != current);
    stale.try_for_each(|(path, ..)| root.write(path, &current))
}
