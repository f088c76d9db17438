//! The remedies that are safe to apply. None of them reboots, or restarts an engine.

use std::{fmt, path::PathBuf};

use anyhow::{Context, Result};
use gpuyard_core::{
    container::{capability::Capabilities, cdi},
    diagnosis::doctor::Diagnosis,
    model::cause,
};

use super::{Subject, engines::surroundings};
use crate::{
    device_nodes,
    engine::{self, Engine, Goal},
    kernel, programs,
};

const BLACKLIST: &str = "/etc/modprobe.d/gpuyard-blacklist.conf";

#[derive(Debug, Clone, PartialEq)]
pub enum Remedy {
    Blacklist,
    LoadModule,
    MakeNodes,
    RewriteSpec(PathBuf),
    Configure(Engine),
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Blacklist => write!(
                f,
                "blacklist nouveau and nova in {BLACKLIST}, and rebuild the initramfs; this takes effect when you reboot"
            ),
            Self::LoadModule => write!(f, "load the module nvidia"),
            Self::MakeNodes => write!(f, "load nvidia-uvm, and make the device nodes"),
            Self::RewriteSpec(path) => {
                write!(f, "write {} anew, and keep the old one as .old", path.display())
            }
            Self::Configure(engine) => {
                write!(
                    f,
                    "make gpuyard's shim the default runtime of {}; this takes effect when you restart that",
                    format!("{engine:?}").to_lowercase()
                )
            }
        }
    }
}

impl Subject<'_> {
    pub fn plan(self, diagnosis: &Diagnosis) -> Vec<Remedy> {
        let has = |causes: &[cause::Cause]| {
            diagnosis
                .findings
                .iter()
                .any(|finding| causes.iter().any(|cause| cause.id == finding.cause))
        };
        let mut plan = Vec::new();
        if has(&[cause::NOUVEAU_HOLDS_GPU, cause::NOVA_HOLDS_GPU]) {
            plan.push(Remedy::Blacklist);
        }
        if has(&[cause::KERNEL_UPGRADED_MODULE_MISSING])
            && kernel::survey(self.root).has_module != Some(false)
        {
            plan.extend([Remedy::LoadModule, Remedy::MakeNodes]);
        }
        if has(&[cause::DEVICE_NODES_MISSING, cause::UVM_DEVICE_NODES_MISSING]) {
            plan.push(Remedy::MakeNodes);
        }
        if has(&[cause::CDI_SPEC_STALE]) {
            let stale = crate::cdi::specs(self.root)
                .into_iter()
                .filter(|(.., text)| cdi::host_paths(text).any(|path| !self.root.exists(path)));
            plan.extend(stale.map(|(path, ..)| Remedy::RewriteSpec(path)));
        }
        let curable = [
            cause::TOOLKIT_NOT_INSTALLED,
            cause::RUNTIME_NOT_REGISTERED,
            cause::RUNTIME_NOT_DEFAULT,
            cause::LEFTOVER_DEFAULT_RUNTIME_AFTER_UNINSTALL,
        ];
        if has(&curable) {
            for seen in engine::survey(self.root).0 {
                let is_curable = seen
                    .judge(surroundings(self.root))
                    .is_some_and(|finding| curable.iter().any(|cause| cause.id == finding.cause));
                let engine = match seen.name {
                    "docker" => Engine::Docker,
                    "crio" => Engine::Crio,
                    _ => Engine::Containerd,
                };
                plan.extend(is_curable.then_some(Remedy::Configure(engine)));
            }
        }
        plan
    }

    pub fn apply(self, remedy: &Remedy) -> Result<()> {
        let Self { root, driver_root, .. } = self;
        match remedy {
            Remedy::Blacklist => {
                let tools =
                    [("update-initramfs", "-u"), ("dracut", "--force"), ("mkinitcpio", "-P")];
                let found = tools
                    .into_iter()
                    .find_map(|(name, option)| Some((programs::find(root, name)?, option)));
                let (tool, option) =
                    found.context("there is no update-initramfs, dracut or mkinitcpio")?;
                let lines = ["nouveau", "nova", "nova_core", "nova_drm"]
                    .map(|module| format!("blacklist {module}\n"));
                root.write(BLACKLIST, &(lines.concat() + "options nouveau modeset=0\n"))?;
                programs::run(root, &tool, &[option]).map(drop)
            }
            Remedy::LoadModule => {
                kernel::load_module(root, driver_root.unwrap_or("/".as_ref()), "nvidia")
            }
            Remedy::MakeNodes => {
                let resources = crate::observe(root, &crate::cards(root), driver_root)?;
                Ok(device_nodes::ensure(root, &resources.driver.root, &[]).map(drop)?)
            }
            Remedy::RewriteSpec(path) => {
                let (resources, inventory) = crate::prepare(root, driver_root, Capabilities::ALL)?;
                root.write(path.with_added_extension("old"), &root.read(path)?)?;
                root.write(path, &crate::cdi::generate(root, &resources, &inventory)?)
            }
            Remedy::Configure(engine) => {
                engine::plan(root, *engine, None, Goal::Configure { as_default: true })?
                    .apply(root, false)
                    .map(drop)
            }
        }
    }
}
