//! The folders that an overlay file system, such as a container's root, is made of.

use std::path::{Path, PathBuf};

/// The layers of the overlay at `point`, topmost first, from the text of `/proc/PID/mountinfo`.
/// They are named as its mounter saw them, so what they hold must be checked.
pub fn layers(mountinfo: &str, point: &Path) -> Vec<PathBuf> {
    let is_there = |line: &&str| line.split(' ').nth(4).is_some_and(|own| point == own);
    let Some((_, rest)) =
        mountinfo.lines().rfind(is_there).and_then(|line| line.split_once(" - overlay "))
    else {
        return Vec::new();
    };
    let options = rest.split([' ', ',']).filter_map(|option| option.split_once('='));
    let named = |names: &'static [&str]| {
        options.clone().filter(|(name, _)| names.contains(name)).flat_map(|(_, all)| all.split(':'))
    };
    named(&["upperdir"]).chain(named(&["lowerdir", "lowerdir+"])).map(PathBuf::from).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    const MOUNTS: &str = "\
22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
90 25 0:50 / /run/driver rw - overlay overlay rw,lowerdir=/old,upperdir=/older
91 90 0:51 / /run/driver rw shared:9 - overlay overlay rw,lowerdir=/s/2/fs:/s/1/fs,upperdir=/s/3/fs,workdir=/s/3/work
92 25 0:52 / /run/new rw - overlay none ro,lowerdir+=/b,lowerdir+=/a,redirect_dir=on
";

    #[test]
    fn the_last_mount_counts_and_its_upper_layer_comes_first() {
        let at = |point: &str| layers(MOUNTS, point.as_ref());
        assert_eq!(at("/run/driver"), ["/s/3/fs", "/s/2/fs", "/s/1/fs"].map(Path::new));
        assert_eq!(at("/run/new"), ["/b", "/a"].map(Path::new));
        assert!(at("/").is_empty() && at("/run").is_empty());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_layers_are_read_back(all in prop::collection::vec("(/[a-z0-9=.-]{1,9}){1,4}", 2..9)) {
            let line = format!("1 0 0:9 / /m rw - overlay x rw,lowerdir={},upperdir={}", all[1..].join(":"), all[0]);
            prop_assert_eq!(layers(&line, "/m".as_ref()), Vec::from_iter(all.iter().map(PathBuf::from)));
        }
    }
}
