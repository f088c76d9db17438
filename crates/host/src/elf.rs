//! Reads a shared library's SONAME the way the loader does, by its program headers.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use elf::{ElfStream, abi, dynamic::DynamicTable, endian::LittleEndian, file::Class};

/// Nothing for a file that is no 64-bit library, such as the 32-bit twins that drivers ship.
pub(crate) fn soname(path: &Path) -> Option<String> {
    let file = File::open(path).ok()?;
    let stream = ElfStream::<LittleEndian, _>::open_stream(&file).ok()?;
    let segments = stream.segments();
    if stream.ehdr.class != Class::ELF64 {
        return None;
    }
    let read = |offset: u64, limit: u64| {
        let mut bytes = vec![0; limit.min(4096) as usize];
        let length = file.read_at(&mut bytes, offset).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };

    let dynamic = segments.iter().find(|segment| segment.p_type == abi::PT_DYNAMIC)?;
    let bytes = read(dynamic.p_offset, dynamic.p_filesz)?;
    let table = DynamicTable::new(LittleEndian, Class::ELF64, &bytes);
    let value = |tag| table.iter().find(|entry| entry.d_tag == tag).map(|entry| entry.d_val());
    let address = value(abi::DT_STRTAB)?.checked_add(value(abi::DT_SONAME)?)?;
    let offset =
        segments.iter().filter(|segment| segment.p_type == abi::PT_LOAD).find_map(|segment| {
            let within =
                address.checked_sub(segment.p_vaddr).filter(|&at| at < segment.p_filesz)?;
            segment.p_offset.checked_add(within)
        })?;
    let bytes = read(offset, 256)?;
    let name = std::ffi::CStr::from_bytes_until_nul(&bytes).ok()?.to_str().ok()?;
    // It becomes a file name.
    (name.starts_with("lib") && !name.contains('/')).then(|| name.to_owned())
}

pub(crate) fn is_32_bit(path: &Path) -> bool {
    let mut start = [0; 5];
    File::open(path).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut start)).is_ok()
        && start == *b"\x7fELF\x01"
}
