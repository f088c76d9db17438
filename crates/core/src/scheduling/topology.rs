//! Chooses the cards that talk to each other fastest.

use std::cmp::Reverse;

use crate::model::gpu::Inventory;

/// Up to this many candidates, every combination is tried.
const EXHAUSTIVE: usize = 16;

/// Picks `size` of `available`, with all of `required`. Among equally close sets it takes the one
/// least tied to the cards left over, which keeps good sets whole for later pods.
///
/// An error would fail the pod, so odd input (unknown ids, too few) gets the nearest answer.
pub fn closest(
    inventory: &Inventory,
    available: &[String],
    required: &[String],
    size: usize,
) -> Vec<String> {
    let index = |id: &str| inventory.gpu(id).map(|gpu| gpu.index);
    let mut ids: Vec<&String> = required.iter().chain(available).collect();
    // The kubelet's order is random.
    ids.sort_by_cached_key(|&id| (!required.contains(id), index(id).unwrap_or(u32::MAX), id));
    ids.dedup();
    let fixed = ids.iter().take_while(|id| required.contains(id)).count();
    let size = size.clamp(fixed, ids.len());

    let indexes: Vec<_> = ids.iter().map(|id| index(id)).collect();
    let mut weights = vec![vec![0; ids.len()]; ids.len()];
    for link in &inventory.links {
        let place = |end| indexes.iter().position(|&index| index == Some(end));
        if let [Some(a), Some(b)] = link.between.map(place) {
            // One NVLink beats any PCIe path.
            weights[a][b] = u64::from(link.nvlinks) * 10 + link.pcie as u64;
            weights[b][a] = weights[a][b];
        }
    }
    let ties = |from: &[usize], to: &[usize]| -> u64 {
        from.iter().flat_map(|&a| to.iter().map(move |&b| (a, b))).map(|(a, b)| weights[a][b]).sum()
    };

    let all: Vec<usize> = (0..ids.len()).collect();
    let mut pool = all.clone();
    while pool.len() > size.max(fixed + EXHAUSTIVE) {
        let loosest = (fixed..pool.len()).rev().min_by_key(|&at| ties(&pool[at..=at], &pool));
        pool.remove(loosest.unwrap_or(fixed));
    }
    let (kept, optional) = pool.split_at(fixed);
    let best = if pool.len() == size {
        pool.clone()
    } else {
        (0..1u32 << optional.len())
            .filter(|mask| mask.count_ones() as usize == size - fixed)
            .map(|mask| {
                let chosen = optional.iter().enumerate().filter(|(bit, _)| mask >> bit & 1 == 1);
                kept.iter().chain(chosen.map(|(_, at)| at)).copied().collect::<Vec<_>>()
            })
            .min_by_key(|set| (Reverse(ties(set, set)), ties(set, &all)))
            .unwrap_or_default()
    };
    best.into_iter().map(|at| ids[at].clone()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{
        fixtures::{inventory, seeded},
        model::gpu::{Link, PciePath},
    };

    fn ids(indexes: &[u32]) -> Vec<String> {
        indexes.iter().map(|index| format!("GPU-{index}")).collect()
    }

    /// Two sockets with two switches each, and one NVLink bridge between cards 5 and 6.
    fn machine(count: u32) -> Inventory {
        let link = |a: u32, b: u32| Link {
            between: [a, b],
            pcie: match (a / 2 == b / 2, a / 4 == b / 4) {
                (true, _) => PciePath::OneSwitch,
                (_, true) => PciePath::HostBridge,
                _ => PciePath::Sockets,
            },
            nvlinks: u32::from([a, b] == [5, 6]),
        };
        let links = (0..count).flat_map(|b| (0..b).map(move |a| link(a, b))).collect();
        Inventory { links, ..inventory(count) }
    }

    #[track_caller]
    fn check(available: &[u32], required: &[u32], size: usize, expected: &[u32]) {
        assert_eq!(closest(&machine(8), &ids(available), &ids(required), size), ids(expected));
    }

    #[test]
    fn nvlink_beats_a_switch_which_beats_a_socket() {
        check(&[7, 6, 5, 4, 3, 2, 1, 0], &[], 2, &[5, 6]);
        check(&[0, 2, 3, 4], &[], 2, &[2, 3]);
        check(&[0, 4, 7], &[], 2, &[4, 7]);
    }

    #[test]
    fn builds_around_required_cards() {
        check(&[0, 1, 2, 5, 6], &[1], 2, &[1, 0]);
    }

    #[test]
    fn a_single_card_breaks_no_pair() {
        check(&[0, 1, 2], &[], 1, &[2]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn always_gives_a_valid_answer(
            available in vec(0..24u32, 0..30), required in vec(0..24u32, 0..3), size in 0..26usize,
        ) {
            let (available, required) = (ids(&available), ids(&required));
            let chosen = closest(&machine(20), &available, &required, size);
            let offered: BTreeSet<_> = available.iter().chain(&required).collect();
            let (set, required) = (BTreeSet::from_iter(&chosen), BTreeSet::from_iter(&required));
            prop_assert!(set.is_subset(&offered) && set.is_superset(&required));
            prop_assert_eq!([set.len(), chosen.len()], [size.clamp(required.len(), offered.len()); 2]);
        }
    }
}
