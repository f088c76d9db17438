//! Whether a container engine can give its containers a GPU.

use crate::model::cause::{self, Finding, Severity};

/// One engine, as its config and its process show it.
#[derive(Debug, Clone, Default)]
pub struct Engine {
    /// The engine's name, as `--engine` and systemd call it.
    pub name: &'static str,
    pub config: String,
    /// The program of its runtime `nvidia`, and whether that exists.
    pub runtime: Option<(String, bool)>,
    pub is_default: bool,
    /// Whether that program is gpuyard's.
    pub is_shim: bool,
    pub started_before_config: bool,
}

/// What the machine has besides.
#[derive(Debug, Clone, Copy, Default)]
pub struct Surroundings {
    pub has_toolkit: bool,
    pub has_cdi_spec: bool,
    /// gpuyard's agent needs no runtime.
    pub has_agent: bool,
    pub runs_pods: bool,
    /// A plugin that serves has got its GPUs somehow: by a RuntimeClass, or CDI.
    pub has_plugin: bool,
}

impl Engine {
    pub fn judge(&self, around: Surroundings) -> Option<Finding> {
        let Self { name, config, .. } = self;
        let is_docker = *name == "docker";
        let is_needed =
            !around.has_agent && (is_docker || (around.runs_pods && !around.has_plugin));
        let warning = |finding| Finding { severity: Severity::Warning, ..finding };
        Some(match &self.runtime {
            Some((program, false)) if self.is_default => Finding {
                severity: Severity::Error,
                ..cause::LEFTOVER_DEFAULT_RUNTIME_AFTER_UNINSTALL.found(format!(
                    "{config} makes {program} the default runtime, and that does not exist"
                ))
            },
            Some(_) if self.started_before_config => cause::ENGINE_NOT_RESTARTED
                .found(format!("{name} was started before {config} last changed")),
            _ if !is_needed => return None,
            Some((program, false)) => cause::TOOLKIT_NOT_INSTALLED
                .found(format!("{config} names {program}, which does not exist")),
            // `--gpus` calls NVIDIA's hook under any runtime.
            _ if self.is_default || (is_docker && around.has_toolkit && !self.is_shim) => {
                return None;
            }
            Some(_) => warning(
                cause::RUNTIME_NOT_DEFAULT
                    .found(format!("{config} has the runtime nvidia, but not as the default")),
            ),
            None if around.has_cdi_spec => return None,
            None if around.has_toolkit => {
                cause::RUNTIME_NOT_REGISTERED.found(format!("{config} has no runtime nvidia"))
            }
            None => cause::TOOLKIT_NOT_INSTALLED
                .found(format!("{name} has no runtime nvidia, and there is no toolkit")),
        })
    }
}
