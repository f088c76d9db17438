//! A sorted table on libc's heap. `alloc`'s collections would abort where that is exhausted.

use core::{ptr, slice};

use crate::sys;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Pointer,
    Array,
    Physical,
    Mapping,
    Pool,
    Graph,
    /// By device.
    GraphMemory,
    Context,
    /// By device.
    PrimaryContext,
}

/// Something of the driver's that the process holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Entry {
    pub(crate) kind: Kind,
    pub(crate) key: u64,
    pub(crate) device: i32,
    pub(crate) bytes: u64,
    /// The context that it ends with, or for a mapping, its physical memory.
    pub(crate) owner: u64,
    /// Handles and mappings that keep it alive. For a graph, whether it has run.
    pub(crate) uses: u32,
    pub(crate) is_managed: bool,
}

impl Entry {
    pub(crate) fn new(kind: Kind, key: u64, device: i32) -> Self {
        Self { kind, key, device, bytes: 0, owner: 0, uses: 1, is_managed: false }
    }
}

pub(crate) struct Table {
    start: *mut Entry,
    length: usize,
    capacity: usize,
}

impl Table {
    pub(crate) const fn new() -> Self {
        Self { start: ptr::null_mut(), length: 0, capacity: 0 }
    }

    pub(crate) fn entries(&mut self) -> &mut [Entry] {
        if self.start.is_null() {
            return &mut [];
        }
        // SAFETY: the first `length` entries are initialised, and only this table points to them.
        unsafe { slice::from_raw_parts_mut(self.start, self.length) }
    }

    fn place(&mut self, kind: Kind, key: u64) -> usize {
        self.entries().partition_point(|entry| (entry.kind, entry.key) < (kind, key))
    }

    /// Those of the kind, from that key on.
    pub(crate) fn from(&mut self, kind: Kind, key: u64) -> impl Iterator<Item = &mut Entry> {
        let first = self.place(kind, key);
        self.entries().iter_mut().skip(first).take_while(move |entry| entry.kind == kind)
    }

    pub(crate) fn get(&mut self, kind: Kind, key: u64) -> Option<&mut Entry> {
        self.from(kind, key).next().filter(|entry| entry.key == key)
    }

    /// Returns the one that it replaces, or with no memory left, the new one itself.
    pub(crate) fn insert(&mut self, entry: Entry) -> Option<Entry> {
        if let Some(old) = self.get(entry.kind, entry.key) {
            return Some(core::mem::replace(old, entry));
        }
        let at = self.place(entry.kind, entry.key);
        // SAFETY: the block is this table's own. It has room for one more, and `at` is at most `length`.
        unsafe {
            if self.length == self.capacity {
                let capacity = self.capacity * 2 + 16;
                let start = sys::realloc(self.start.cast(), capacity * size_of::<Entry>());
                if start.is_null() {
                    return Some(entry);
                }
                (self.start, self.capacity) = (start.cast(), capacity);
            }
            self.start.add(at).copy_to(self.start.add(at + 1), self.length - at);
            self.start.add(at).write(entry);
        }
        self.length += 1;
        None
    }

    pub(crate) fn remove(&mut self, kind: Kind, key: u64) -> Option<Entry> {
        let (entry, at) = (*self.get(kind, key)?, self.place(kind, key));
        self.length -= 1;
        // SAFETY: there was an entry at `at`, so those after it are within the block.
        unsafe { self.start.add(at + 1).copy_to(self.start.add(at), self.length - at) };
        Some(entry)
    }

    pub(crate) fn retain(&mut self, mut keeps: impl FnMut(&Entry) -> bool) {
        let (entries, mut kept) = (self.entries(), 0);
        for at in 0..entries.len() {
            if let Some(entry) = entries.get(at).copied().filter(&mut keeps)
                && let Some(place) = entries.get_mut(kept)
            {
                (*place, kept) = (entry, kept + 1);
            }
        }
        self.length = kept;
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        // SAFETY: it is null, or came from `realloc`.
        unsafe { sys::free(self.start.cast()) };
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::{collections::BTreeMap, vec::Vec};

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn behaves_as_a_map(steps in prop::collection::vec((0..20, any::<bool>(), 0..60_u64, any::<u64>()), 0..300)) {
            let (mut table, mut model) = (Table::new(), BTreeMap::new());
            for (action, is_pool, key, bytes) in steps {
                let kind = if is_pool { Kind::Pool } else { Kind::Pointer };
                let entry = Entry { bytes, ..Entry::new(kind, key, 0) };
                match action {
                    0 => {
                        table.retain(|entry| entry.key % 7 != key % 7);
                        model.retain(|_, entry: &mut Entry| entry.key % 7 != key % 7);
                    }
                    1..6 => prop_assert_eq!(table.remove(kind, key), model.remove(&(kind, key))),
                    _ => prop_assert_eq!(table.insert(entry), model.insert((kind, key), entry)),
                }
                prop_assert_eq!(table.entries().to_vec(), Vec::from_iter(model.values().copied()));
            }
        }
    }
}
