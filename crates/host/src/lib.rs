//! The machine under a root path. Knows nothing of Kubernetes.

pub mod agent_socket;
pub mod cdi;
pub mod cuda;
pub mod device_nodes;
pub mod doctor;
pub mod driver_files;
pub mod engine;
pub mod governor;
pub mod installer;
pub mod kernel;
pub mod kernel_log;
pub mod ledger;
pub mod limits;
pub mod namespaces;
pub mod nvml;
pub mod output;
pub mod process;
pub mod remedy;
pub mod root;
pub mod selftest;
pub mod shim;
pub mod stage;
pub mod validator;
pub mod worker;

mod elf;
mod pci;
mod programs;
mod selinux;

use std::path::Path;

use gpuyard_core::{
    container::capability::Capabilities,
    diagnosis::module,
    driver::{
        files::Driver,
        resources::{self, DriverResources},
    },
    model::{
        cause::{self, Finding},
        gpu::Inventory,
        pci::PciCard,
    },
};

use crate::worker::{Worker, WorkerPool};

pub use crate::{
    pci::{cards, has_nvswitch},
    root::Root,
};

/// Looks at the driver without calling it. Changes nothing.
pub fn observe(
    root: &Root,
    cards: &[PciCard],
    driver_root: Option<&Path>,
) -> Result<DriverResources, Finding> {
    let search = driver_files::Search::new(root, driver_root);
    let Some(loaded) = kernel::loaded_version(root) else {
        return Err(module::absent(cards, &search.installed_versions(), &kernel::survey(root)));
    };
    let Some(driver) = search.driver(&loaded) else {
        return Err(resources::no_libraries(&loaded, &search.installed_versions(), driver_root));
    };
    Ok(DriverResources {
        driver,
        nodes: device_nodes::present(root),
        cards: cards.to_vec(),
        mig_nodes: Default::default(),
        open_nodes: Default::default(),
    })
}

/// Asks NVML once, in a worker of its own. Leaves out the links, which take hundreds of calls.
pub fn inventory(root: &Root, driver: &Driver) -> Result<Inventory, Finding> {
    inventory_while(root, driver, |_| ())
}

fn inventory_while(
    root: &Root,
    driver: &Driver,
    meanwhile: impl FnOnce(&Driver),
) -> Result<Inventory, Finding> {
    let libraries = stage::borrow_libraries(root, driver)
        .map_err(|error| cause::NVML_FAILED.found(format!("{error:#}")))?;
    let pool = WorkerPool::default();
    let _worker = Worker::start(libraries.path(), &pool)?;
    meanwhile(driver);
    pool.connect(worker::DEADLINE).cards()
}

/// Readies a machine that has no agent for a container with those capabilities.
pub fn prepare(
    root: &Root,
    driver_root: Option<&Path>,
    wanted: Capabilities,
) -> Result<(DriverResources, Inventory), Finding> {
    prepare_while(root, driver_root, wanted, |_| ())
}

/// Works as [`prepare`], and does `meanwhile` in the time that NVML takes to start.
pub(crate) fn prepare_while(
    root: &Root,
    driver_root: Option<&Path>,
    wanted: Capabilities,
    meanwhile: impl FnOnce(&Driver),
) -> Result<(DriverResources, Inventory), Finding> {
    let mut resources = observe(root, &cards(root), driver_root)?;
    let needs_cuda = wanted.has_any(Capabilities::COMPUTE);
    match device_nodes::ensure(root, &resources.driver.root, &[]) {
        Ok(nodes) => resources.nodes = nodes,
        Err(finding) if needs_cuda => return Err(finding),
        Err(_) => {}
    }
    if needs_cuda {
        resources::check_cuda(&resources)?;
    }
    let inventory = inventory_while(root, &resources.driver, meanwhile)?;
    device_nodes::complete(root, &mut resources, &inventory)?;
    Ok((resources, inventory))
}
