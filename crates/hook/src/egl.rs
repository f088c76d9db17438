//! The application profile that keeps EGL and Vulkan from listing cards which the container cannot open.

use std::{fs, io, os::unix::fs::PermissionsExt};

pub const PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

/// One bit for each of those minor numbers. The driver's mask has 64.
pub fn mask(minors: impl IntoIterator<Item = u32>) -> u64 {
    minors.into_iter().filter_map(|minor| 1_u64.checked_shl(minor)).fold(0, |mask, bit| mask | bit)
}

/// The driver's JSON allows hexadecimal numbers.
pub fn profile(mask: u64) -> String {
    let profile =
        format!(r#"{{"name": "gpuyard", "settings": ["EGLVisibleDGPUDevices", {mask:#x}]}}"#);
    format!(r#"{{"profiles": [{profile}], "rules": [{{"pattern": [], "profile": "gpuyard"}}]}}"#)
}

/// A CDI spec cannot know which of its devices a container will combine, so this goes by `/dev`.
pub(crate) fn write_profile() -> io::Result<()> {
    let names = fs::read_dir("/dev")?.flatten().map(|entry| entry.file_name());
    let minors = names.filter_map(|name| name.to_str()?.strip_prefix("nvidia")?.parse().ok());
    fs::write(PROFILE, profile(mask(minors)))?;
    fs::set_permissions(PROFILE, fs::Permissions::from_mode(0o444))
}
