//! Arrays. The driver does not tell their size, so it is worked out; a measurement adds their padding.

use crate::{
    abi::{Array2d, Array3d, Handle, Out, Status},
    allocations::{Word, admit, in_context},
    table::Kind,
};

const LAYERED_OR_CUBE: u32 = 0x01 | 0x04;
/// These get their memory from `cuMemCreate`.
const SPARSE_OR_DEFERRED: u32 = 0x40 | 0x80;

pub(crate) fn flat<W: Word>(
    array: Out<Handle>,
    shape: Option<&Array2d<W>>,
    call: impl FnOnce() -> Status,
) -> Status {
    let shape = shape.map(|&Array2d { width, height, format, channels }| Array3d {
        width,
        height,
        depth: W::default(),
        format,
        channels,
        flags: 0,
    });
    deep(array, shape.as_ref(), 1, call)
}

pub(crate) fn deep<W: Word>(
    array: Out<Handle>,
    shape: Option<&Array3d<W>>,
    levels: u32,
    call: impl FnOnce() -> Status,
) -> Status {
    let shape = shape.filter(|shape| shape.flags & SPARSE_OR_DEFERRED == 0);
    let entry = shape.and_then(|shape| in_context(Kind::Array, bytes(shape, levels)));
    admit(entry, call, |entry| entry.key = array.get() as u64)
}

fn bytes<W: Word>(shape: &Array3d<W>, levels: u32) -> u64 {
    let channel = match shape.format {
        0x03 | 0x0a | 0x20 => 4,
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2,
        _ => 1,
    };
    let level = |level: u32| {
        let depth_level = if shape.flags & LAYERED_OR_CUBE == 0 { level } else { 0 };
        let sides = [
            shape.width.into() >> level,
            shape.height.into() >> level,
            shape.depth.into() >> depth_level,
        ];
        sides.iter().fold(channel * u64::from(shape.channels), |bytes, &side| {
            bytes.saturating_mul(side.max(1))
        })
    };
    (0..levels.clamp(1, 32)).map(level).fold(0, u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_shrink_in_every_direction_but_layers() {
        let floats = |flags| Array3d::<u64> {
            width: 4,
            height: 4,
            depth: 4,
            format: 0x20,
            channels: 2,
            flags,
        };
        assert_eq!(
            [bytes(&floats(0), 3), bytes(&floats(1), 3)],
            [8 * (64 + 8 + 1), 8 * 4 * (16 + 4 + 1)]
        );
    }
}
