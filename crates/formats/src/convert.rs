//! Field-by-field conversion, so that a field which one side lacks is a compile error.

use std::collections::{BTreeMap, BTreeSet};

use gpuyard_core::model::{
    id::{PodUid, Uuid},
    units::Mib,
    version::Version,
};

/// As `Into`, but also through options and collections.
pub trait Convert<T> {
    fn convert(self) -> T;
}

/// Converts a versioned type to `core`'s and back. `stored: own` is a field that `core` names otherwise.
macro_rules! convert {
    (enum $stored:ident = $own:ty { $($variant:ident),* }) => {
        impl $crate::Convert<$own> for $stored {
            fn convert(self) -> $own {
                match self { $(Self::$variant => <$own>::$variant),* }
            }
        }
        impl $crate::Convert<$stored> for $own {
            fn convert(self) -> $stored {
                match self { $(Self::$variant => $stored::$variant),* }
            }
        }
    };
    ($stored:ident = $own:path { $($field:ident $(: $renamed:ident)?),* }) => {
        impl $crate::Convert<$own> for $stored {
            fn convert(self) -> $own {
                type Own = $own;
                $(let $field = $crate::Convert::convert(self.$field);)*
                Own { $($($renamed:)? $field),* }
            }
        }
        impl $crate::Convert<$stored> for $own {
            fn convert(self) -> $stored {
                let Self { $($($renamed:)? $field),* } = self;
                $stored { $($field: $crate::Convert::convert($field)),* }
            }
        }
    };
}

macro_rules! by_into {
    ($($from:ty => $to:ty),*) => {$(
        impl Convert<$to> for $from {
            fn convert(self) -> $to {
                self.into()
            }
        }
    )*};
}

by_into!(bool => bool, u32 => u32, u64 => u64, i64 => i64, String => String, Version => Version);
by_into!([u32; 2] => [u32; 2], (u64, u32) => (u64, u32), u64 => Mib, Mib => u64);
by_into!(String => Uuid, Uuid => String, String => PodUid, PodUid => String);

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<B>, B: Ord> Convert<BTreeSet<B>> for BTreeSet<A> {
    fn convert(self) -> BTreeSet<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<K: Convert<L>, L: Ord, A: Convert<B>, B> Convert<BTreeMap<L, B>> for BTreeMap<K, A> {
    fn convert(self) -> BTreeMap<L, B> {
        self.into_iter().map(|(key, value)| (key.convert(), value.convert())).collect()
    }
}
