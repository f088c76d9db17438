//! The chain from a PCI card to a GPU pod, and where it breaks.

pub mod engines;

use serde::Serialize;

use crate::model::cause::{self, Finding, Severity};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Link {
    PciDevice,
    KernelModule,
    Libraries,
    DeviceNodes,
    Nvml,
    Health,
    Daemons,
    Cuda,
    Engine,
    Kubelet,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Step {
    pub link: Link,
    pub result: Outcome,
    pub detail: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Warning,
    Broken,
    Skipped,
}

#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub chain: Vec<Step>,
    /// The root cause first.
    pub findings: Vec<Finding>,
}

/// What the catalogue's commands are filled in with.
#[derive(Debug, Clone, Default)]
pub struct System {
    pub family: Option<&'static str>,
    pub kernel: String,
    pub branch: String,
    pub flavour: &'static str,
    pub engine: &'static str,
}

/// Reads the distribution's family from `/etc/os-release`.
pub fn family(os_release: &str) -> Option<&'static str> {
    let names = os_release
        .lines()
        .filter_map(|line| line.strip_prefix("ID=").or(line.strip_prefix("ID_LIKE=")));
    let names = Vec::from_iter(names.flat_map(|names| names.split(['"', '\'', ' ', '\r'])));
    let families = [
        ("ubuntu", "ubuntu"),
        ("debian", "debian"),
        ("rhel", "rhel"),
        ("fedora", "rhel"),
        ("centos", "rhel"),
    ];
    families.into_iter().find(|(name, _)| names.contains(name)).map(|(_, family)| family)
}

impl System {
    pub fn prescribe(&self, mut finding: Finding) -> Finding {
        let commands = cause::by_id(&finding.cause).map_or(&[][..], |cause| cause.commands);
        if let Some((_, line)) =
            commands.iter().find(|(family, _)| *family == "any" || Some(*family) == self.family)
        {
            let values = [
                ("{kernel}", &*self.kernel),
                ("{branch}", &self.branch),
                ("{flavour}", self.flavour),
                ("{engine}", self.engine),
            ];
            let line = values
                .into_iter()
                .fold(line.to_string(), |line, (name, value)| line.replace(name, value));
            finding.fix += &format!("{AS_ROOT}{line}");
        }
        finding
    }
}

/// Stands between a remedy and its commands.
pub const AS_ROOT: &str = ". As root: ";

impl Diagnosis {
    /// Tells whether the link holds. `detail` is for when nothing is found.
    pub fn record(
        &mut self,
        link: Link,
        detail: impl ToString,
        findings: impl IntoIterator<Item = Finding>,
    ) -> bool {
        let mut findings = Vec::from_iter(findings);
        findings.sort_by_key(|finding| finding.severity);
        let (result, detail) =
            findings.first().map_or((Outcome::Ok, detail.to_string()), |worst| {
                match worst.severity {
                    Severity::Error => (Outcome::Broken, worst.cause.clone()),
                    Severity::Warning => (Outcome::Warning, worst.cause.clone()),
                    Severity::Info => (Outcome::Skipped, worst.evidence.clone()),
                }
            });
        self.chain.push(Step { link, result, detail });
        self.findings.extend(findings);
        self.findings.sort_by_key(|finding| finding.severity);
        result != Outcome::Broken
    }

    /// Records a skip for every link up to `last` that has not been looked at.
    pub fn skip_to(&mut self, last: Link) {
        use Link::*;
        let all = [
            PciDevice,
            KernelModule,
            Libraries,
            DeviceNodes,
            Nvml,
            Health,
            Daemons,
            Cuda,
            Engine,
            Kubelet,
        ];
        let next = self.chain.last().map(|step| step.link);
        for link in all.into_iter().filter(|&link| Some(link) > next && link <= last) {
            self.chain.push(Step {
                link,
                result: Outcome::Skipped,
                detail: "needs what is broken above".into(),
            });
        }
    }

    pub fn has_problem(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity != Severity::Info)
    }
}
