//! Small machines for unit tests.

use proptest::test_runner::{Config, RngSeed};

use crate::{
    driver::{
        device_nodes::{DeviceNumber, card_node},
        files::{CUDA, Driver, DriverFile, NVML, Role},
        resources::DriverResources,
    },
    model::{
        allocation::Steps,
        device::Device,
        gpu::{Gpu, Inventory, MigInstance, MigShape},
        mig::{Geometry, GpuInstance, InstanceRequest, Partition, Profile},
        pci::PciCard,
        units::Mib,
        version::Version,
    },
    node::{
        state::{MigStep, NodeState, RunningPod, Settings},
        status::Via,
    },
    request::{
        Memory, Part, PodRequest, Request, ShareRequest, dialect::Quantities, gpu_pod::GpuPod,
    },
    scheduling::capacity::FreeCapacity,
};

pub(crate) fn seeded() -> Config {
    Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// H100s whose minors run against their indexes.
pub(crate) fn inventory(count: u32) -> Inventory {
    let gpu = |index| Gpu {
        index,
        uuid: format!("GPU-{index}").into(),
        name: "NVIDIA H100 80GB HBM3".into(),
        minor: count - 1 - index,
        memory: Some(Mib(81559)),
        reserved: Some(Mib(480)),
        pci: format!("0000:0{index}:00.0"),
        compute_capability: Some(Version::new(9, 0)),
        mig_enabled: Some(false),
        clique: None,
        brand: Some("nvidia".into()),
        mig_instances: Vec::new(),
        mig: Geometry { profiles: mig_profiles(), ..Geometry::default() },
        compute_mode: Default::default(),
    };
    Inventory {
        driver_version: Version::parse("550.163.01").unwrap(),
        cuda_version: Some(Version::new(12, 4)),
        gpus: (0..count).map(gpu).collect(),
        links: Vec::new(),
        unreadable: Vec::new(),
    }
}

/// An H100's.
pub(crate) fn mig_profiles() -> Vec<Profile> {
    let profile = |name: &str, id, mib, size, starts: &[u32]| Profile {
        name: name.parse().unwrap(),
        id,
        memory: Mib(mib),
        size,
        starts: starts.into(),
    };
    vec![
        profile("1g.10gb", 19, 9984, 1, &[0, 1, 2, 3, 4, 5, 6]),
        profile("2g.20gb", 14, 20096, 2, &[0, 2, 4]),
        profile("3g.40gb", 9, 40448, 4, &[0, 4]),
        profile("4g.40gb", 5, 40448, 4, &[0]),
        profile("7g.80gb", 0, 81152, 8, &[0]),
        profile("1g.10gb+me", 20, 9984, 1, &[0, 1, 2, 3, 4, 5, 6]),
        profile("1g.20gb", 15, 20096, 2, &[0, 2, 4, 6]),
    ]
}

pub(crate) fn partition(gpu: &mut Gpu, profiles: &[&str]) {
    let instance = |(index, profile): (u32, &&str)| MigInstance {
        index,
        uuid: format!("MIG-{}-{index}", gpu.index).into(),
        gpu_instance: index + 1,
        compute_instance: 0,
        profile: (*profile).into(),
        shape: MigShape { memory: Mib(9984), gpu_slices: 1, ..MigShape::default() },
    };
    (gpu.mig_enabled, gpu.mig_instances) =
        (Some(true), (0..).zip(profiles).map(instance).collect());
}

/// Does to a card what its driver would. Ampere's wait for a reset is left out.
pub(crate) fn take_mig_step(gpu: &mut Gpu, step: MigStep) {
    let others = Partition::union(gpu.mig.gpu_instances.iter().map(|it| it.partition));
    match step {
        MigStep::SetMode(is_on) => {
            assert_eq!(others, 0, "instances stand in the way of a change of mode");
            gpu.mig_enabled = Some(is_on);
        }
        MigStep::Reset => {
            (gpu.mig_enabled, gpu.mig.is_switch_pending) = (gpu.mig_enabled.map(|it| !it), false)
        }
        MigStep::Create(partition) => {
            let id = partition.start;
            if !gpu.mig.gpu_instances.contains(&GpuInstance { id, partition }) {
                assert!(
                    gpu.is_in_mig_mode() && others & partition.mask() == 0,
                    "no room for {partition}"
                );
                gpu.mig.gpu_instances.push(GpuInstance { id, partition });
            }
            let (uuid, profile) =
                (format!("MIG-{}-{id}", gpu.index).into(), partition.profile.to_string());
            let shape = MigShape { memory: partition.memory, ..MigShape::default() };
            gpu.mig_instances.push(MigInstance {
                index: id,
                uuid,
                gpu_instance: id,
                compute_instance: 0,
                profile,
                shape,
            });
        }
        MigStep::Destroy(partition) => {
            gpu.mig.gpu_instances.retain(|it| it.partition != partition);
            gpu.mig_instances.retain(|mig| mig.gpu_instance != partition.start);
        }
    }
}

/// One container, with that many MIG instances of the profile.
pub(crate) fn instances(profile: &str, count: u32) -> Request {
    let mut request = shares(&[0]);
    request.parts[0].share = ShareRequest {
        cards: count,
        memory: Memory::Instance(InstanceRequest::Profile(profile.parse().unwrap())),
        compute: 0,
    };
    request
}

pub(crate) fn driver(version: &str) -> Driver {
    let file = |path: String, role| DriverFile { path: path.into(), role, identity: 0 };
    let library = |stem: &str, soname: &str| {
        file(format!("/usr/lib64/{stem}.so.{version}"), Role::Library { soname: soname.into() })
    };
    let firmware = |name: &str| {
        file(format!("/lib/firmware/nvidia/{version}/{name}"), Role::Firmware { name: name.into() })
    };
    let icd = "/etc/vulkan/icd.d/nvidia_icd.json";
    Driver {
        version: Version::parse(version).unwrap(),
        root: "/".into(),
        files: vec![
            library("libcuda", CUDA),
            library("libnvidia-ml", NVML),
            library("libnvidia-glsi", &format!("libnvidia-glsi.so.{version}")),
            file("/usr/bin/nvidia-smi".into(), Role::Program { name: "nvidia-smi" }),
            firmware("gsp_ga10x.bin"),
            firmware("gsp_tu10x.bin"),
            file(icd.into(), Role::Fixed { target: icd }),
        ],
        sockets: Vec::new(),
    }
}

/// The machine of `inventory(2)`.
pub(crate) fn driver_resources(version: &str) -> DriverResources {
    let nodes = "nvidiactl nvidia-uvm nvidia0 nvidia1 dri/renderD128 dri/renderD129 gdrdrv \
                 infiniband/uverbs0 infiniband/umad0";
    let node = |(name, minor)| (format!("/dev/{name}"), DeviceNumber { major: 195, minor });
    let card = |index| PciCard {
        address: format!("0000:0{index}:00.0"),
        class: PciCard::CLASS_3D,
        drm_nodes: vec![format!("renderD{}", 128 + index)],
        ..PciCard::default()
    };
    DriverResources {
        driver: driver(version),
        nodes: nodes.split(' ').zip(0..).map(node).collect(),
        cards: (0..2).map(card).collect(),
        mig_nodes: Default::default(),
        open_nodes: Default::default(),
    }
}

/// Reads quantities from `name=value name=value`.
pub(crate) fn quantities(text: &str) -> Quantities {
    text.split(' ')
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.into(), value.into()))
        .collect()
}

pub(crate) fn t4s(sizes: &[u64]) -> Vec<Device> {
    let card = |(index, &size)| Device::card(format!("GPU-{index}").into(), "Tesla T4", Mib(size));
    (0..).zip(sizes).map(card).collect()
}

/// T4s, each with its size and what is free of it.
pub(crate) fn free_t4s(cards: &[(u64, u64)]) -> FreeCapacity {
    let mut capacity =
        FreeCapacity::new(&t4s(&Vec::from_iter(cards.iter().map(|card| card.0))), &[]);
    for (card, (size, free)) in
        capacity.devices.iter_mut().zip(cards).filter(|(_, card)| card.1 < card.0)
    {
        card.take_share(Mib(size - free), 0);
    }
    capacity
}

/// Containers that run together, each with that many MiB.
pub(crate) fn shares(mib: &[u64]) -> Request {
    let part = |&mib| Part {
        share: ShareRequest { cards: 1, memory: Memory::Mib(mib), compute: 0 },
        steps: Steps { first: 0, last: 0 },
    };
    Request { parts: mib.iter().map(part).collect(), ..Request::default() }
}

pub(crate) fn pod_request(name: &str, request: Request) -> PodRequest {
    let containers = (0..request.parts.len()).map(|number| format!("c{number}")).collect();
    PodRequest {
        uid: name.into(),
        namespace: "default".into(),
        name: name.into(),
        resources: request,
        containers,
        plan: Default::default(),
    }
}

pub(crate) fn gpu_pod(name: &str, request: Request) -> GpuPod {
    GpuPod { request: pod_request(name, request), ..GpuPod::default() }
}

/// An agent that has started on `inventory(count)`, and offers all of it.
pub(crate) fn ready_node(count: u32) -> NodeState {
    let (inventory, mut node) = (inventory(count), NodeState::default());
    let mut resources = driver_resources("550.163.01");
    let number = DeviceNumber { major: 195, minor: 0 };
    resources.nodes.extend((0..count).map(|minor| (card_node(minor), number)));
    resources.cards.clear();
    for gpu in &inventory.gpus {
        node.checkpoint.health.record_proof(&gpu.uuid, "550.163.01", None, 0);
    }
    (node.checkpoint.inventory, node.checkpoint.health.is_examined) = (Some(inventory), true);
    (node.observed.driver, node.observed.runtime) = (Some(Ok(resources)), Some(Ok(Via::Nri)));
    (node.observed.pods, node.observed.kubelet.has_listed) = (Some(Vec::new()), true);
    node.observed.reshaping.has_asked_driver = true;
    node.desired.settings = Some(Settings::default());
    node.replan();
    node
}

/// The API server tells the agent of those pods, all of which are starting.
pub(crate) fn hear(node: &mut NodeState, pods: &[PodRequest]) {
    let starting = |request| RunningPod { request, is_pending: true, ..RunningPod::default() };
    node.observed.pods = Some(pods.iter().cloned().map(starting).collect());
    node.replan();
}
