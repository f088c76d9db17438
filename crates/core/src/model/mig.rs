//! The ways in which a card can be cut into MIG instances. The driver tells them; no table does.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::units::Mib;

/// The bit of a mask that stands for the card's media engines, which only one small instance can have.
pub const MEDIA: u32 = 1 << 31;

/// Such as `3g.40gb` or `1g.10gb+me`.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct ProfileName {
    pub slices: u8,
    pub gigabytes: u16,
    pub has_media: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: ProfileName,
    /// The driver's number for it.
    pub id: u32,
    pub memory: Mib,
    /// The slices of the card's memory that it takes, and those at which it can begin.
    pub size: u32,
    pub starts: Vec<u32>,
}

/// A profile at an offset, whether or not an instance has been made there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Partition {
    pub start: u32,
    pub size: u32,
    pub profile: ProfileName,
    pub memory: Mib,
}

/// What the driver tells of a card that has MIG.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Geometry {
    pub profiles: Vec<Profile>,
    pub gpu_instances: Vec<GpuInstance>,
    /// The mode changes at the next reset.
    pub is_switch_pending: bool,
}

/// CUDA can use it only once it has a compute instance.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct GpuInstance {
    pub id: u32,
    pub partition: Partition,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum InstanceRequest {
    Profile(ProfileName),
    /// The smallest profile with that much memory.
    AtLeast(Mib),
}

/// A card on which instances are made as pods ask for them.
#[derive(Debug, Clone, PartialEq)]
pub struct Slices {
    pub profiles: Arc<[Profile]>,
    /// A mask, as [`Partition::mask`] gives.
    pub taken: u32,
}

impl FromStr for ProfileName {
    type Err = String;

    /// Resource names have a dot for the plus.
    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (slices, rest) = text.split_once("g.")?;
            let (gigabytes, extras) = rest.split_once("gb")?;
            let name = Self {
                slices: slices.parse().ok()?,
                gigabytes: gigabytes.parse().ok()?,
                has_media: !extras.is_empty(),
            };
            (name.to_string() == text || name.dotted() == text).then_some(name)
        };
        parse().ok_or_else(|| {
            format!("{text} is no MIG profile that gpuyard makes; write one such as 3g.40gb")
        })
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}g.{}gb{}",
            self.slices,
            self.gigabytes,
            if self.has_media { "+me" } else { "" }
        )
    }
}

impl ProfileName {
    /// As the names of resources and layouts have it.
    pub fn dotted(self) -> String {
        self.to_string().replace('+', ".")
    }
}

impl Profile {
    pub fn partitions(&self) -> impl DoubleEndedIterator<Item = Partition> + Clone {
        self.starts.iter().map(|&start| Partition {
            start,
            size: self.size,
            profile: self.name,
            memory: self.memory,
        })
    }

    /// The most that one card can have.
    pub fn most(&self) -> u32 {
        if self.name.has_media { 1 } else { self.starts.len() as u32 }
    }
}

impl Partition {
    /// A bit for each slice of memory. Two partitions go together if their masks have no bit in common.
    pub fn mask(&self) -> u32 {
        let below = |slice: u32| (1 << slice.min(31)) - 1;
        (below(self.start.saturating_add(self.size)) ^ below(self.start))
            | if self.profile.has_media { MEDIA } else { 0 }
    }

    pub fn union(all: impl IntoIterator<Item = Self>) -> u32 {
        all.into_iter().fold(0, |mask, it| mask | it.mask())
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at slice {}", self.profile, self.start)
    }
}

impl InstanceRequest {
    pub fn among(self, profiles: &[Profile]) -> Option<&Profile> {
        match self {
            Self::Profile(name) => profiles.iter().find(|it| it.name == name),
            Self::AtLeast(memory) => {
                let large = profiles.iter().filter(|it| it.memory >= memory && !it.name.has_media);
                large.min_by_key(|it| (it.size, it.name.slices))
            }
        }
    }
}

impl Slices {
    /// The slices of memory: those that are free, and all.
    pub fn count(&self) -> (u32, u32) {
        let all = Partition::union(self.profiles.iter().flat_map(Profile::partitions)) & !MEDIA;
        ((all & !self.taken).count_ones(), all.count_ones().max(1))
    }

    pub fn free(&self, profile: &Profile) -> impl Iterator<Item = Partition> {
        profile.partitions().filter(|it| it.mask() & self.taken == 0)
    }

    /// The free offset that leaves the most room for pods of every profile. The extender and the agent must
    /// agree on it, so it goes by no learnt mix.
    pub fn best(&self, profile: &Profile) -> Option<Partition> {
        self.free(profile).max_by_key(|it| self.room_beside(it))
    }

    pub fn room_beside(&self, partition: &Partition) -> u32 {
        self.room_without(self.taken | partition.mask())
    }

    /// The sizes of all partitions that are still possible, added up.
    pub fn room(&self) -> u32 {
        self.room_without(self.taken)
    }

    fn room_without(&self, taken: u32) -> u32 {
        let plain = self.profiles.iter().filter(|it| !it.name.has_media);
        plain
            .flat_map(Profile::partitions)
            .filter(|it| it.mask() & taken == 0)
            .map(|it| it.size)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::mig_profiles;

    #[test]
    fn names_are_read_in_both_spellings_and_no_other() {
        let read = |text: &str| text.parse::<ProfileName>().ok().map(|name| name.to_string());
        assert_eq!(read("1g.10gb.me").as_deref(), Some("1g.10gb+me"));
        assert_eq!(read("3g.40gb").as_deref(), Some("3g.40gb"));
        assert_eq!(
            ["1c.3g.40gb", "03g.40gb", "1g.10gb-me", "memory"].map(read),
            [const { None }; 4]
        );
    }

    #[test]
    fn small_instances_keep_out_of_the_way_of_large_ones() {
        let mut slices = Slices { profiles: mig_profiles().into(), taken: 0 };
        let mut place = |name: &str| {
            let best = slices
                .best(InstanceRequest::Profile(name.parse().unwrap()).among(&slices.profiles)?)?;
            slices.taken |= best.mask();
            Some(best.start)
        };
        assert_eq!(
            ["1g.10gb+me", "1g.10gb+me", "2g.20gb", "4g.40gb", "1g.10gb"].map(&mut place),
            [Some(6), None, Some(4), Some(0), None]
        );
    }

    #[test]
    fn a_size_gets_the_smallest_profile_that_really_has_it() {
        let name =
            |mib| Some(InstanceRequest::AtLeast(Mib(mib)).among(&mig_profiles())?.name.to_string());
        assert_eq!(
            [9984, 10240, 30000].map(|mib| name(mib).unwrap()),
            ["1g.10gb", "1g.20gb", "3g.40gb"]
        );
        assert_eq!(name(90000), None);
    }
}
