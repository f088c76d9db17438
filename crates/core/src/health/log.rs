//! Reads the driver's lines in the kernel log.

use super::xid;
use crate::model::cause;

const MAX_TEXT_CHARS: usize = 200;

/// One line of `/dev/kmsg`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Record<'a> {
    pub number: u64,
    /// The time since the boot.
    pub micros: u64,
    pub message: &'a str,
}

/// One error that the driver has reported.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Report {
    /// The PCI address, as sysfs spells it, but without the function.
    pub device: String,
    /// An SXid, whose device is an NVSwitch.
    pub is_switch: bool,
    pub code: u32,
    pub pid: Option<u32>,
    /// Whether the line itself says so.
    pub is_fatal: bool,
    /// NVML's number for the recovery action that an Xid 154 asks for.
    pub action: Option<u64>,
    pub text: String,
}

impl<'a> Record<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let (head, message) = line.split_once(';')?;
        let mut fields = head.split(',').skip(1).map(str::parse);
        Some(Self { number: fields.next()?.ok()?, micros: fields.next()?.ok()?, message })
    }
}

impl Report {
    /// Only at a message's start: further on, the kernel quotes names that any user can choose.
    pub fn parse(message: &str) -> Option<Self> {
        if let Some(rest) = message.strip_prefix("NVRM: Xid (") {
            return Self::coded(rest);
        }
        if message.starts_with("nvidia-nvswitch") {
            let report = Self::coded(message.split_once(": SXid (")?.1)?;
            let is_fatal = report.text.starts_with("Fatal") || xid::is_fatal_sxid(report.code);
            // The others only add registers to one of these.
            let is_first = is_fatal || report.text.starts_with("Non-fatal");
            return is_first.then_some(Self { is_switch: true, is_fatal, ..report });
        }
        // A card can go with no Xid.
        let rest = message.strip_prefix("NVRM: ").filter(|rest| {
            ["GPU ", "The NVIDIA GPU "].iter().any(|start| rest.starts_with(start))
                && rest.contains("fallen off the bus")
        })?;
        let device = rest.split([' ', '\\', '\n']).find_map(device)?;
        Some(Self { device, code: 79, ..Self::default() })
    }

    fn coded(rest: &str) -> Option<Self> {
        let (place, rest) = rest.split_once("): ")?;
        let (code, text) = rest.split_once(',').unwrap_or((rest, ""));
        let (code, text) = (code.trim().parse().ok()?, text.trim());
        let pid = text.strip_prefix("pid=").and_then(|rest| rest.split(',').next()?.parse().ok());
        let severity = text.rsplit_once(" XC").map(|(before, _)| before.trim_end());
        let action = text.rsplit_once(" to 0x").filter(|_| code == xid::RECOVERY_ACTION);
        let text = text.trim_start_matches("pid='<unknown>', name=<unknown>, ");
        Some(Self {
            // A MIG instance may follow.
            device: device(place.split(' ').next()?)?,
            is_switch: false,
            code,
            pid,
            is_fatal: matches!(code, 144..=150)
                && severity.is_some_and(|text| text.ends_with(" Fatal")),
            action: action.and_then(|(_, to)| u64::from_str_radix(to.split(' ').next()?, 16).ok()),
            text: text.chars().filter(|c| !c.is_control()).take(MAX_TEXT_CHARS).collect(),
        })
    }
}

/// Makes a device's key from any spelling of a PCI address.
pub fn device(address: &str) -> Option<String> {
    let parts = address.trim_start_matches("PCI:").split([':', '.']);
    let mut numbers = parts.map(|part| u32::from_str_radix(part, 16).ok());
    Some(format!("{:04x}:{:02x}:{:02x}", numbers.next()??, numbers.next()??, numbers.next()??))
}

/// Whether the latest memory error that `log` has of the card at `address` was contained.
pub fn ends_contained(log: &str, address: &str) -> bool {
    let (own, mut reports) = (device(address), log.lines().rev().filter_map(Report::parse));
    let is_its_memorys = |report: &Report| {
        Some(&report.device) == own.as_ref()
            && xid::cause(report.code).id == cause::UNCORRECTABLE_ECC.id
    };
    reports.find(is_its_memorys).is_some_and(|report| report.code == xid::CONTAINED)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn brief(message: &str) -> Option<String> {
        let Report { device, code, pid, is_fatal, action, .. } = Report::parse(message)?;
        Some(format!("{device} {code} {pid:?} {is_fatal} {action:?}"))
    }

    #[test]
    fn reads_each_shape() {
        for (message, wanted) in [
            ("NVRM: Xid (0000:03:00): 14, Channel 1", "0000:03:00 14 None false None"),
            (
                "NVRM: Xid (PCI:0000:0A:00 GPU-I:05): 94, pid=71, x\r",
                "0000:0a:00 94 Some(71) false None",
            ),
            (
                "NVRM: Xid (PCI:0009:01:00): 149, EVT  Fatal   XC0 i0",
                "0009:01:00 149 None true None",
            ),
            (
                "NVRM: Xid (PCI:0:1:0): 145, pid=5, name=a Fatal XC, R Nonfatal XC1",
                "0000:01:00 145 Some(5) false None",
            ),
            (
                "NVRM: Xid (PCI:0:1:0): 154, from 0x0 (None) to 0x2 (Node Reboot Required)",
                "0000:01:00 154 None false Some(2)",
            ),
            (
                "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 4",
                "0000:06:00 20034 None true None",
            ),
            (
                "NVRM: GPU 0000:a1:00.0: GPU has fallen off the bus.",
                "0000:a1:00 79 None false None",
            ),
            (
                r"NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) has\x0aNVRM: fallen off the bus",
                "0000:b3:00 79 None false None",
            ),
        ] {
            assert_eq!(brief(message).as_deref(), Some(wanted), "{message}");
        }
    }

    #[test]
    fn a_users_file_name_is_no_report() {
        assert_eq!(brief(r#"audit: name="NVRM: Xid (PCI:0000:01:00): 79, ""#), None);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn any_text_leaves_the_card_and_the_code_alone(text: String, number: u64) {
            let line = format!("4,{number},7,-;NVRM: Xid (PCI:0000:01:00): 31, pid=9, name={text}");
            let record = Record::parse(&line).unwrap();
            let report = Report::parse(record.message).unwrap();
            prop_assert_eq!((record.number, &*report.device, report.code), (number, "0000:01:00", 31));
            prop_assert!(!report.is_fatal && report.action.is_none());
        }
    }
}
