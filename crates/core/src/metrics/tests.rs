use super::*;
use crate::{
    fixtures::inventory,
    model::{allocation::Owner, device::AdvertisedDevice},
};

#[test]
fn a_reading_that_is_lacking_is_absent_and_any_name_stays_a_label() {
    let (mut gpu, xids) = (inventory(2).gpus.remove(0), BTreeMap::new());
    gpu.name = "a\"b\\\nc".into();
    let [namespace, pod, container] = ["ml", "train", "main"].map(String::from);
    let owner = Owner { namespace, pod, container };
    let allocation =
        Allocation::by_kubelet(owner, gpu.uuid.clone(), AdvertisedDevice::whole(&gpu.uuid));
    let readings = Readings {
        milliwatts: Some(70_250.0),
        total_bytes: Some(0.0),
        used_bytes: Some(0.0),
        ..Readings::default()
    };
    let holder = ContainerUse {
        allocation: &allocation,
        granted: Mib(1),
        gpus: 1.0,
        granted_percent: Some(100),
        used_bytes: None,
        used_percent: None,
        throttled_seconds: None,
        refusals: None,
    };
    let card = CardUse {
        gpu: &gpu,
        is_faulty: false,
        is_offered: true,
        is_partitioned: false,
        readings: &readings,
        read_at: None,
        is_stale: true,
        xids: &xids,
        last_xid: None,
        containers: vec![holder],
        processes: Vec::new(),
    };
    let snapshot = Snapshot { node: "n", driver_version: "550.1".into(), cards: vec![card] };
    let text = snapshot.render(true);
    let power = r#"DCGM_FI_DEV_POWER_USAGE{gpu="0",UUID="GPU-0",pci_bus_id="00000000:00:00.0",device="nvidia0",modelName="a\"b\\\nc",Hostname="n",hostname="n",DCGM_FI_DRIVER_VERSION="550.1",namespace="ml",pod="train",container="main"} 70.25"#;
    for line in [
        power,
        r#"cce_gpu_power_usage{gpu_index="0",node="n"} 70250"#,
        r#"gpu_schedule_policy{gpu_index="0",node="n"} 2"#,
    ] {
        assert!(text.lines().any(|own| own == line), "{text}");
    }
    for name in ["GPU_TEMP", "memory_used_bytes", "cce_gpu_memory_utilization", "xgpu_memory_total"]
    {
        assert!(!text.contains(name), "{name}");
    }
    assert!(!snapshot.render(false).contains("cce_"));
}
