//! `NVIDIA_DRIVER_CAPABILITIES`: which parts of the driver a container wants.

use crate::{
    driver::files::Role,
    model::cause::{self, Finding},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities(u8);

impl Capabilities {
    pub const COMPUTE: Self = Self(1);
    pub const UTILITY: Self = Self(2);
    pub const GRAPHICS: Self = Self(4);
    pub const VIDEO: Self = Self(8);
    pub const NGX: Self = Self(16);
    pub const ALL: Self = Self(31);
    pub const DEFAULT: Self = Self::COMPUTE.and(Self::UTILITY);

    pub(crate) const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has_any(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn parse(list: &str) -> Result<Self, Finding> {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        names.into_iter().try_fold(Self(0), |all, name| {
            Ok(all.and(match name.to_lowercase().as_str() {
                "compute" => Self::COMPUTE,
                "utility" => Self::UTILITY,
                "graphics" | "display" => Self::GRAPHICS,
                "video" => Self::VIDEO,
                "ngx" => Self::NGX,
                "all" => Self::ALL,
                // Images ask for it out of habit. No 32-bit library is given.
                "compat32" => Self(0),
                _ => {
                    return Err(cause::BAD_NVIDIA_VARIABLE.found(format!(
                        "NVIDIA_DRIVER_CAPABILITIES has {name:?}, which is none of compute, utility, graphics, display, video, ngx, compat32 and all"
                    )));
                }
            }))
        })
    }

    pub fn served_by(role: &Role) -> Self {
        match role {
            Role::Library { soname } => {
                Self::of_library(soname.split(".so").next().unwrap_or_default())
            }
            Role::Program { name } if name.contains("-mps-") || name.contains("imex") => {
                Self::COMPUTE
            }
            Role::Program { name: "nvidia-xconfig" } => Self::GRAPHICS,
            Role::Program { .. } => Self::UTILITY,
            Role::Firmware { .. } => Self::ALL,
            Role::Fixed { target } if target.contains("OpenCL") => Self::COMPUTE,
            Role::Fixed { .. } => Self::GRAPHICS,
        }
    }

    fn of_library(stem: &str) -> Self {
        const FOR_DRAWING: [&str; 13] = [
            "GL", "egl", "glcore", "glsi", "glvk", "tls", "fbc", "ifr", "rtcore", "optix", "cbl",
            "vksc", "wayland",
        ];
        match stem.trim_start_matches("libnvidia-") {
            "ml" | "cfg" | "nscq" => Self::UTILITY,
            "libvdpau_nvidia" | "libnvcuvid" | "encode" | "opticalflow" => Self::VIDEO,
            "ngx" => Self::NGX,
            "gpucomp" | "allocator" | "ptxjitcompiler" | "nvvm" => {
                Self::COMPUTE.and(Self::GRAPHICS)
            }
            "api" | "present" => Self::GRAPHICS,
            name if FOR_DRAWING.iter().any(|part| name.contains(part)) => Self::GRAPHICS,
            // Compute also gets whatever a later driver adds, since a missing library is the worse mistake.
            _ => Self::COMPUTE,
        }
    }
}
