//! `nvidia-smi --query-gpu=FIELD,... --format=csv,noheader,nounits -i UUID`

use anyhow::{Context, Result, bail};
use nvml_wrapper::{
    Device, Nvml,
    enum_wrappers::device::{Clock, TemperatureSensor},
};

pub(crate) fn run(option: &str, card: &str) -> Result<()> {
    let fields = option.strip_prefix("--query-gpu=").context("give --query-gpu=FIELD,...")?;
    let nvml = Nvml::init().context("Failed to initialize NVML")?;
    let device = nvml.device_by_uuid(card)?;
    let values = fields.split(',').map(|field| value(&device, field));
    println!("{}", values.collect::<Result<Vec<_>>>()?.join(", "));
    Ok(())
}

fn value(device: &Device, field: &str) -> Result<String> {
    let mib = |bytes: u64| (bytes >> 20).to_string();
    let value = match field {
        "index" => device.index().map(|index| index.to_string()),
        "uuid" => device.uuid(),
        "name" => device.name(),
        "pci.bus_id" => device.pci_info().map(|pci| pci.bus_id),
        "driver_version" => device.nvml().sys_driver_version(),
        "compute_cap" => {
            device.cuda_compute_capability().map(|cc| format!("{}.{}", cc.major, cc.minor))
        }
        "memory.total" => device.memory_info().map(|memory| mib(memory.total)),
        "memory.reserved" => device.memory_info().map(|memory| mib(memory.reserved)),
        "memory.used" => device.memory_info().map(|memory| mib(memory.used)),
        "memory.free" => device.memory_info().map(|memory| mib(memory.free)),
        "utilization.gpu" => device.utilization_rates().map(|busy| busy.gpu.to_string()),
        "temperature.gpu" => {
            device.temperature(TemperatureSensor::Gpu).map(|celsius| celsius.to_string())
        }
        "power.draw" => device.power_usage().map(|milli| format!("{:.2}", f64::from(milli) / 1e3)),
        "clocks.sm" => device.clock_info(Clock::SM).map(|mhz| mhz.to_string()),
        "clocks.mem" => device.clock_info(Clock::Memory).map(|mhz| mhz.to_string()),
        _ => bail!("Field {field:?} is not a valid field to query."),
    };
    Ok(value.unwrap_or("[N/A]".into()))
}
