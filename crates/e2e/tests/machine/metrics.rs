//! The readings against real captures, and the chart's rules.

use std::{fs, process::Command};

use gpuyard_core::metrics::{MIB, Readings};
use gpuyard_sim::install::Layout;
use testbed::{run::Run, tools, workspace};

use crate::{Sim, real_data};

/// The number in the first `<tag>` within `<section>`, found without the simulator's own reader.
fn stated(gpu: &str, section: &str, tag: &str) -> Option<f64> {
    let inside = |text: &str, name: &str| {
        Some(
            text.split_once(&format!("<{name}>"))?
                .1
                .split_once(&format!("</{name}>"))?
                .0
                .to_owned(),
        )
    };
    inside(&inside(gpu, section)?, tag)?.split_whitespace().next()?.parse().ok()
}

#[test]
#[cfg_attr(not(has_data), ignore = "needs the captures of GPUYARD_DATA")]
fn readings_are_those_of_the_real_captures() {
    for path in real_data("smi/xml") {
        let (sim, xml) =
            (Sim::new(path.to_str().unwrap(), Layout::Ubuntu), fs::read_to_string(&path).unwrap());
        let (_worker, mut nvml) = sim.worker();
        for (gpu, xml) in nvml.cards().unwrap().gpus.iter().zip(xml.split("<gpu id=").skip(1)) {
            // Its MIG instances come first, with sections of the same names.
            let xml = xml.rsplit("</mig_devices>").next().unwrap();
            let read: Readings = nvml.meter(&gpu.uuid).unwrap();
            let mib = |bytes: Option<f64>| bytes.map(|bytes| bytes / MIB);
            for (reading, section, tag) in [
                (read.sm_mhz, "clocks", "sm_clock"),
                (read.memory_mhz, "clocks", "mem_clock"),
                (read.graphics_mhz, "clocks", "graphics_clock"),
                (read.video_mhz, "clocks", "video_clock"),
                (read.celsius, "temperature", "gpu_temp"),
                (read.memory_celsius, "temperature", "memory_temp"),
                (read.busy_percent, "utilization", "gpu_util"),
                (read.memory_busy_percent, "utilization", "memory_util"),
                (read.encoder_percent, "utilization", "encoder_util"),
                (read.decoder_percent, "utilization", "decoder_util"),
                (mib(read.total_bytes), "fb_memory_usage", "total"),
                (mib(read.used_bytes), "fb_memory_usage", "used"),
                (mib(read.reserved_bytes), "fb_memory_usage", "reserved"),
                (mib(read.bar1_used_bytes), "bar1_memory_usage", "used"),
                (read.pcie_tx_kb_a_second, "pci", "tx_util"),
                (read.pcie_rx_kb_a_second, "pci", "rx_util"),
                (read.pcie_replays, "pci", "replay_counter"),
                (read.uncorrectable_pages, "double_bit_retirement", "retired_count"),
                (read.uncorrectable_rows, "remapped_rows", "remapped_row_unc"),
            ] {
                assert_eq!(reading, stated(xml, section, tag), "{path:?}: {section}/{tag}");
            }
            let places = [
                ("power_readings", "power_draw"),
                ("gpu_power_readings", "power_draw"),
                ("gpu_power_readings", "average_power_draw"),
                ("gpu_power_readings", "instant_power_draw"),
            ];
            let watts = places.into_iter().find_map(|(section, tag)| stated(xml, section, tag));
            assert_eq!(read.milliwatts, watts.map(|watts| (watts * 1000.0).round()), "{path:?}");
        }
    }
}

#[test]
fn the_alerts_fire_when_they_should() {
    let mut promtool = Command::new(tools::PROMTOOL.program("promtool").unwrap());
    let report = promtool
        .words("test rules")
        .arg(workspace().join("crates/e2e/tests/machine/alerts.yaml"))
        .read()
        .unwrap();
    assert!(report.contains("SUCCESS"), "{report}");
}

#[test]
fn the_chart_renders_the_operators_objects_in_place_of_the_annotations() {
    let mut helm = Command::new(tools::HELM.program("helm").unwrap());
    helm.words("template charts/gpuyard --set metrics.serviceMonitor=true,metrics.alerts=true,metrics.labels.release=mine");
    let text = helm.current_dir(workspace()).read().unwrap();
    for part in [
        "kind: ServiceMonitor",
        "alert: GpuFaulty",
        r#""release":"mine""#,
        r#"prometheus.io/scrape: "false""#,
    ] {
        assert!(text.contains(part), "{part}");
    }
}
