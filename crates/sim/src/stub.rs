//! Writes the smallest shared library that the loader accepts: a name and its dependencies.

const HEADERS: u64 = 64 + 3 * 56;

pub(crate) fn library(soname: &str, needed: &[String]) -> Vec<u8> {
    const DT_NEEDED: u64 = 1;
    const DT_SONAME: u64 = 14;
    let (mut names, mut dynamic) = (vec![0], Vec::new());
    for (tag, name) in
        needed.iter().map(|name| (DT_NEEDED, name.as_str())).chain([(DT_SONAME, soname)])
    {
        dynamic.extend([tag, names.len() as u64]);
        names.extend(name.bytes().chain([0]));
    }
    // A hash table of one empty bucket, the null symbol, the dynamic section, the names.
    let (hash_at, symbols_at, dynamic_at) = (HEADERS, HEADERS + 16, HEADERS + 40);
    let dynamic_size = (dynamic.len() as u64 + 12) * 8;
    let names_at = dynamic_at + dynamic_size;
    // DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT, DT_NULL.
    dynamic.extend([4, hash_at, 5, names_at, 6, symbols_at, 10, names.len() as u64, 11, 24, 0, 0]);
    let size = names_at + names.len() as u64;

    let machine = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
    // A little-endian 64-bit ET_DYN with three program headers and no sections.
    let header = [
        0x0001_0102_464c_457f,
        0,
        1 << 32 | machine << 16 | 3,
        0,
        64,
        0,
        56 << 48 | 64 << 32,
        64 << 16 | 3,
    ];
    let segment = |kind: u64, at, size, align| [6 << 32 | kind, at, at, at, size, size, align];
    // PT_LOAD, PT_DYNAMIC, PT_GNU_STACK.
    let segments = [
        segment(1, 0, size, 0x10000),
        segment(2, dynamic_at, dynamic_size, 8),
        segment(0x6474_e551, 0, 0, 16),
    ];
    let words = [&header, segments.as_flattened(), &[1 << 32 | 1, 0, 0, 0, 0], &dynamic].concat();
    words.into_iter().flat_map(u64::to_le_bytes).chain(names).collect()
}
