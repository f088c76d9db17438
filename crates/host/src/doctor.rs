//! Walks the chain from a PCI card to a GPU pod. It changes nothing; `fix` does.

pub mod bundle;
pub mod fix;

mod cards;
mod engines;
mod files;

use std::path::Path;

use gpuyard_core::{
    diagnosis::doctor::{Diagnosis, Link, Outcome, System, family},
    driver::{
        module,
        resources::{self, DriverResources},
    },
    model::{
        cause::{self, Finding, Severity},
        pci::PciCard,
    },
};

use crate::{Root, driver_files::Search, kernel};

/// Where to look. The paths are the machine's.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub root: &'a Root,
    pub driver_root: Option<&'a Path>,
    pub state_dir: &'a Path,
}

/// For what only root may see. Root itself is kept from it by something else.
fn unchecked(what: &str) -> Finding {
    match rustix::process::geteuid().is_root() {
        true => skipped(what, "mend that, and run it again on the machine itself"),
        false => cause::NOT_CHECKED.found(what),
    }
}

fn skipped(what: &str, fix: &str) -> Finding {
    Finding { fix: fix.into(), ..cause::NOT_CHECKED.found(what) }
}

impl Subject<'_> {
    pub fn examine(self) -> Diagnosis {
        let (mut diagnosis, cards) = (Diagnosis::default(), crate::cards(self.root));
        if let Some(resources) = self.driver(&cards, &mut diagnosis) {
            cards::examine(self, &resources, &mut diagnosis);
        }
        let system = self.system(&cards);
        diagnosis.findings =
            diagnosis.findings.into_iter().map(|finding| system.prescribe(finding)).collect();
        // With a broken driver, the engine's errors and the plugin's absence are only consequences.
        if diagnosis
            .chain
            .last()
            .is_some_and(|step| step.link == Link::Cuda && step.result != Outcome::Broken)
        {
            engines::examine(self, &system, &mut diagnosis);
        }
        diagnosis.skip_to(Link::Kubelet);
        diagnosis
    }

    /// The links that can be seen without calling the driver.
    fn driver(self, cards: &[PciCard], diagnosis: &mut Diagnosis) -> Option<DriverResources> {
        let Self { root, driver_root, .. } = self;
        let passed_on = crate::pci::all_cards(root).next().map(|card| {
            cause::GPU_PASSED_TO_VFIO.found(format!(
                "{} holds the card at {}",
                card.driver.unwrap_or_default(),
                card.address
            ))
        });
        let missing = cards.is_empty().then(|| {
            passed_on.unwrap_or_else(|| cause::NO_GPU.found("the PCI bus has no NVIDIA card"))
        });
        diagnosis
            .record(Link::PciDevice, format!("{} card(s)", cards.len()), missing)
            .then_some(())?;

        let observed = crate::observe(root, cards, driver_root);
        let Some(loaded) = kernel::loaded_version(root) else {
            diagnosis.record(Link::KernelModule, "", observed.err());
            return None;
        };
        let obstacles = Vec::from_iter(
            cards
                .iter()
                .filter_map(|card| module::obstacle(card, Some(&loaded), kernel::is_open(root))),
        );
        let drives_none = obstacles.len() == cards.len();
        // An old card for the display is often left aside on purpose.
        let weigh =
            |finding: Finding| match drives_none || finding.cause == cause::GPU_FALLEN_OFF_BUS.id {
                true => finding,
                false => Finding { severity: Severity::Warning, ..finding },
            };
        diagnosis.record(
            Link::KernelModule,
            format!("nvidia {loaded}"),
            obstacles.into_iter().map(weigh),
        );
        (!drives_none).then_some(())?;

        let resources =
            observed.and_then(|resources| files::libraries(root, &resources).map(|()| resources));
        let resources = resources.and_then(|resources| match resources::check_cuda(&resources) {
            Err(finding) if finding.cause == cause::LIBCUDA_MISSING_ON_HOST.id => Err(finding),
            _ => Ok(resources),
        });
        let place = resources
            .as_ref()
            .map(|resources| format!("{loaded} under {}", resources.driver.root.display()));
        diagnosis.record(
            Link::Libraries,
            place.unwrap_or_default(),
            resources.as_ref().err().cloned(),
        );
        let resources = resources.ok()?;
        diagnosis
            .record(Link::DeviceNodes, "all there", files::device_nodes(root, &resources))
            .then_some(resources)
    }

    fn system(self, cards: &[PciCard]) -> System {
        let installed = || Search::new(self.root, self.driver_root).installed_versions().pop();
        let version = kernel::loaded_version(self.root).or_else(installed);
        let release = ["/etc/os-release", "/usr/lib/os-release"]
            .iter()
            .find_map(|path| self.root.read(path).ok());
        System {
            family: family(&release.unwrap_or_default()),
            kernel: kernel::release(self.root).unwrap_or("$(uname -r)".into()),
            branch: version.map_or("580".into(), |version| version.number(0).to_string()),
            flavour: module::flavour(cards),
            engine: "",
        }
    }
}
