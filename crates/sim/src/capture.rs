//! Reads `nvidia-smi -q -x` output, schemas 9 to 13. What a capture lacks is made up or unsupported.

use anyhow::{Context, Result, ensure};
use roxmltree::{Document, Node};

use crate::{
    health::{EXCLUSIVE_PROCESS, Health, PROHIBITED},
    machine::{DEFAULT_DRIVER, Gpu, MAX_GPUS, Machine, MigInstance, Pci, brand, made_up_uuid},
    readings::Readings,
};

pub fn parse(bytes: &[u8]) -> Result<Machine> {
    let text = decode(bytes);
    // People save the prompt and the command along with the output.
    let start = text.find("<nvidia_smi_log").context("it has no <nvidia_smi_log>")?;
    let length = text[start..]
        .find("</nvidia_smi_log>")
        .context("it is cut off before </nvidia_smi_log>")?;
    // The blank lines keep the line numbers of errors right.
    let xml = "\n".repeat(text[..start].matches('\n').count())
        + &text[start..start + length]
        + "</nvidia_smi_log>";
    let document = Document::parse(&xml)?;
    let log = document.root_element();

    let nodes: Vec<_> = log.children().filter(|node| node.has_tag_name("gpu")).collect();
    ensure!(!nodes.is_empty(), "it lists no GPU");
    ensure!(nodes.len() <= MAX_GPUS as usize, "it lists more than {MAX_GPUS} GPUs");
    let mut gpus: Vec<Gpu> = Vec::new();
    for (index, &node) in (0..).zip(&nodes) {
        let mut gpu = gpu(index, node).with_context(|| format!("GPU {index}"))?;
        // Captures get their UUIDs masked, and those from Windows have no minors.
        if !gpu.uuid.starts_with("GPU-") || gpus.iter().any(|other| other.uuid == gpu.uuid) {
            gpu.uuid = made_up_uuid((&gpu.name, index));
        }
        ensure!(
            gpus.iter().all(|other| other.minor != gpu.minor),
            "two GPUs have minor {}",
            gpu.minor
        );
        gpus.push(gpu);
    }

    let version = |names: [&str; 2]| {
        let mut versions = names.into_iter().filter_map(|name| field(log, name));
        versions.find(|text| {
            text.contains('.') && text.split('.').all(|part| part.parse::<u16>().is_ok())
        })
    };
    let cuda_version = version(["cuda_version", "cuda_umd_version"]).and_then(|text| {
        let (major, minor) = text.split_once('.')?;
        Some(major.parse::<i32>().ok()? * 1000 + minor.parse::<i32>().ok()? * 10)
    });
    let driver_version =
        version(["driver_version", "kmd_version"]).unwrap_or(DEFAULT_DRIVER).into();
    Ok(Machine { driver_version, cuda_version, gpus })
}

/// PowerShell redirects in UTF-16.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into_owned(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

/// The text at a path such as `pci/pci_bus_id`, unless it is `N/A`.
fn field<'a>(node: Node<'a, '_>, path: &str) -> Option<&'a str> {
    let node = path
        .split('/')
        .try_fold(node, |node, name| node.children().find(|child| child.has_tag_name(name)))?;
    node.text().map(str::trim).filter(|text| !["N/A", ""].contains(text))
}

fn gpu(index: u32, node: Node) -> Result<Gpu> {
    let text = |path| field(node, path);
    let mib = |path| {
        let parse = |text: &str| text.trim_end_matches("MiB").trim().parse::<u32>().map(u64::from);
        // A field that the driver failed to read holds words.
        let number = text(path).filter(|text| text.starts_with(|c: char| c.is_ascii_digit()));
        number
            .map(|text| {
                parse(text).with_context(|| format!("{path} is {text:?}, not a number of MiB"))
            })
            .transpose()
    };
    let name = text("product_name").context("it has no <product_name>")?;
    let address =
        node.attribute("id").or(text("pci/pci_bus_id")).context("it has no PCI address")?;
    let parts: Vec<_> =
        address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let [Some(domain), Some(bus), Some(device), _] = parts[..] else {
        anyhow::bail!("{address} is no PCI address")
    };
    let product = text("pci/pci_device_id").and_then(|id| u32::from_str_radix(id, 16).ok());
    let is_desktop = ["GeForce", "Quadro", "RTX"].iter().any(|brand| name.contains(brand));
    let is_vga = text("pci/pci_sub_class").map_or(is_desktop, |class| class == "0");
    let fabric =
        text("fabric/clusterUuid").zip(text("fabric/cliqueId").and_then(|id| id.parse().ok()));
    Ok(Gpu {
        name: name.into(),
        uuid: text("uuid").unwrap_or_default().into(),
        minor: text("minor_number").and_then(|minor| minor.parse().ok()).unwrap_or(index),
        pci: Pci { domain, bus, device, product: product.unwrap_or(0) >> 16, is_vga },
        memory_mib: mib("fb_memory_usage/total")?,
        reserved_mib: mib("fb_memory_usage/reserved")?,
        compute_capability: compute_capability(name, text("product_architecture")),
        mig_enabled: text("mig_mode/current_mig").map(|mode| mode == "Enabled"),
        gpu_instances: Vec::new(),
        is_mig_switch_pending: false,
        mig_instances: node
            .descendants()
            .filter(|node| node.has_tag_name("mig_device"))
            .filter_map(|node| mig_instance(index, node))
            .collect(),
        brand: brand(text("product_brand").unwrap_or_default()),
        // A capture has no topology, but a card on a fabric has all its links up.
        nvlinks: if fabric.is_some() { 18 } else { 0 },
        numa_node: None,
        pcie_switch: index,
        fabric: fabric.map(|(cluster, clique)| (cluster.into(), clique)),
        health: health(node),
        readings: readings(node),
    })
}

fn health(gpu: Node) -> Health {
    let number = |path: &str| field(gpu, path)?.parse::<u32>().ok().map(u64::from);
    let says = |path: &str, word: &str| field(gpu, path) == Some(word);
    let pair = |paths: [&str; 2]| Some([number(paths[0])?, number(paths[1])?]);
    let errors = |counter: &str| {
        let sum = |names: &[&str]| {
            names
                .iter()
                .filter_map(|name| number(&format!("ecc_errors/{counter}/{name}")))
                .reduce(|a, b| a + b)
        };
        let double = [
            "double_bit/total",
            "dram_uncorrectable",
            "sram_uncorrectable",
            "sram_uncorrectable_parity",
            "sram_uncorrectable_secded",
        ];
        Some([sum(&["single_bit/total", "dram_correctable", "sram_correctable"])?, sum(&double)?])
    };
    let reasons = [
        ("sw_power_cap", 4),
        ("hw_slowdown", 8),
        ("sw_thermal_slowdown", 0x20),
        ("hw_thermal_slowdown", 0x40),
        ("hw_power_brake_slowdown", 0x80),
    ];
    let is_active = |name: &str| {
        ["throttle", "event"].iter().any(|word| {
            says(&format!("clocks_{word}_reasons/clocks_{word}_reason_{name}"), "Active")
        })
    };
    Health {
        volatile: errors("volatile"),
        aggregate: errors("aggregate"),
        retired: pair([
            "retired_pages/multiple_single_bit_retirement/retired_count",
            "retired_pages/double_bit_retirement/retired_count",
        ]),
        remapped: pair(["remapped_rows/remapped_row_corr", "remapped_rows/remapped_row_unc"]),
        is_pending: [
            "retired_pages/pending_retirement",
            "retired_pages/pending_blacklist",
            "remapped_rows/remapped_row_pending",
        ]
        .iter()
        .any(|path| says(path, "Yes")),
        has_remap_failed: says("remapped_rows/remapped_row_failure", "Yes"),
        slowdowns: reasons.iter().filter(|(name, _)| is_active(name)).map(|(_, bit)| bit).sum(),
        recovery_action: [("Reset", 1), ("Reboot", 2)]
            .iter()
            .find(|(name, _)| says("gpu_recovery_action", name))
            .map_or(0, |action| action.1),
        compute_mode: [("Prohibited", PROHIBITED), ("Exclusive_Process", EXCLUSIVE_PROCESS)]
            .iter()
            .find(|(name, _)| says("compute_mode", name))
            .map_or(0, |mode| mode.1),
        is_lost: gpu.descendants().any(|node| node.text() == Some("GPU is lost")),
        is_fabric_down: ["In Progress", "Not Started"]
            .iter()
            .any(|word| says("fabric/state", word)),
        ..Health::default()
    }
}

fn readings(gpu: Node) -> Readings {
    let decimal = |path: &str| field(gpu, path)?.split([' ', 'x']).next()?.parse::<f64>().ok();
    let number = |path: &str| decimal(path).map(|number| number as u32);
    let watts = [
        "power_readings/power_draw",
        "gpu_power_readings/power_draw",
        "gpu_power_readings/average_power_draw",
        "gpu_power_readings/instant_power_draw",
    ];
    Readings {
        mhz: ["graphics", "sm", "mem", "video"].map(|name| number(&format!("clocks/{name}_clock"))),
        celsius: number("temperature/gpu_temp"),
        memory_celsius: number("temperature/memory_temp"),
        milliwatts: watts
            .into_iter()
            .find_map(decimal)
            .map(|watts| (watts * 1000.0).round() as u32),
        percents: ["gpu", "memory", "encoder", "decoder"]
            .map(|name| number(&format!("utilization/{name}_util"))),
        used_mib: number("fb_memory_usage/used").unwrap_or(0),
        bar1_mib: number("bar1_memory_usage/total").zip(number("bar1_memory_usage/used")),
        pcie_generation: number("pci/pci_gpu_link_info/pcie_gen/current_link_gen"),
        pcie_lanes: number("pci/pci_gpu_link_info/link_widths/current_link_width"),
        pcie_replays: number("pci/replay_counter"),
        pcie_kb: ["pci/tx_util", "pci/rx_util"].map(number),
    }
}

fn mig_instance(card: u32, node: Node) -> Option<MigInstance> {
    let id = |name| field(node, name)?.parse::<u8>().ok().map(u32::from);
    let (gpu_instance, compute_instance) = id("gpu_instance_id").zip(id("compute_instance_id"))?;
    let uuid = made_up_uuid((card, gpu_instance, compute_instance)).replace("GPU", "MIG");
    let number = |path: &str| field(node, path)?.split(' ').next()?.parse::<u32>().ok();
    let [multiprocessors, copy, decode, encode, jpeg, ofa] =
        ["multiprocessor", "copy_engine", "decoder", "encoder", "jpg", "ofa"]
            .map(|name| number(&format!("device_attributes/shared/{name}_count")).unwrap_or(0));
    // No capture states them. A slice has 14 to 18 multiprocessors.
    let slices = (multiprocessors / 14).clamp(1, 7);
    let [memory_mib, used_mib] = ["total", "used"]
        .map(|name| number(&format!("fb_memory_usage/{name}")).unwrap_or(0).into());
    let counts = [multiprocessors, copy, decode, encode, jpeg, ofa, slices, slices];
    Some(MigInstance { uuid, gpu_instance, compute_instance, counts, memory_mib, used_mib })
}

/// No capture states it, and old ones do not name the architecture either.
fn compute_capability(name: &str, architecture: Option<&str>) -> (i32, i32) {
    let named = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    match architecture.unwrap_or_default() {
        "Blackwell" if named(&["RTX"]) => (12, 0),
        "Blackwell" => (10, 0),
        "Hopper" => (9, 0),
        "Ada Lovelace" => (8, 9),
        _ if named(&["A100", "A30"]) => (8, 0),
        "Ampere" => (8, 6),
        "Turing" => (7, 5),
        _ if named(&["RTX 20", "T4"]) => (7, 5),
        _ if named(&["V100"]) => (7, 0),
        _ if named(&["GT 7", "Tesla K"]) => (3, 5),
        _ => (6, 1),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const CAPTURE: &str = r#"<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log><driver_version>535.54.03</driver_version><cuda_version>12.2</cuda_version>
<gpu id="00000000:3B:00.0"><product_name>Tesla T4</product_name><uuid>GPU-1</uuid><minor_number>3</minor_number>
<fb_memory_usage><total>15360 MiB</total><reserved>N/A</reserved></fb_memory_usage></gpu>
</nvidia_smi_log>"#;

    #[test]
    fn reads_a_capture_however_it_was_saved() {
        let machine = parse(CAPTURE.as_bytes()).unwrap();
        let gpu = &machine.gpus[0];
        assert_eq!(
            (machine.cuda_version, gpu.minor, gpu.memory_mib, gpu.reserved_mib),
            (Some(12020), 3, Some(15360), None)
        );
        assert_eq!(gpu.pci.address(), "0000:3b:00.0");

        let pasted = format!("\u{feff}$ nvidia-smi -q -x\n{CAPTURE}\n$ ").replace('\n', "\r\n");
        let utf16: Vec<u8> = pasted.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(
            [parse(pasted.as_bytes()).unwrap(), parse(&utf16).unwrap()],
            [machine.clone(), machine]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn a_damaged_capture_is_refused_or_has_its_card(at in 0..CAPTURE.len(), byte: u8) {
            let mut bytes = CAPTURE.as_bytes().to_vec();
            bytes[at] = byte;
            prop_assert!(parse(&bytes).map_or(true, |machine| machine.gpus.len() == 1));
        }
    }
}
