//! Writes a 64-bit little-endian shared object that has names and addresses, but no code.

use std::ffi::CStr;

use super::EntryPoint;

const FILE_HEADER_BYTES: usize = 64;
const SEGMENT_HEADER_BYTES: usize = 56;
const SEGMENTS: usize = 3;
const SYMBOL_BYTES: usize = 24;
/// A multiple of every page size in use.
const SEGMENT_ALIGNMENT: usize = 1 << 16;

const ET_DYN: u16 = 3;
const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;
const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_STACK: u32 = 0x6474_e551;
const READ_WRITE: u32 = 6;
const GLOBAL_FUNCTION: u8 = 0x12;
const SHN_ABS: u16 = 0xfff1;
const DT_NULL: usize = 0;
const DT_NEEDED: usize = 1;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_STRSZ: usize = 10;
const DT_SYMENT: usize = 11;
const DT_SONAME: usize = 14;

/// A shared object without code. A lookup on its handle tries `symbols`, then `needed` in order.
#[derive(Clone, Copy, Debug)]
pub struct Object<'a> {
    /// The name under which the loader finds the object once it is loaded.
    pub soname: &'a CStr,
    /// The libraries that it depends on, by name or path.
    pub needed: &'a [&'a CStr],
    /// Functions at absolute addresses of the process that will load it.
    pub symbols: &'a [EntryPoint],
}

impl Object<'_> {
    /// The object's file, for the processor that this program runs on.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut strings = vec![0];
        let mut intern = |text: &CStr| {
            let offset = strings.len();
            strings.extend(text.to_bytes_with_nul());
            offset
        };
        let mut dynamic = vec![(DT_SONAME, intern(self.soname))];
        dynamic.extend(self.needed.iter().map(|name| (DT_NEEDED, intern(name))));
        let symbols = symbol_table(self.symbols, intern);

        let mut file = vec![0; FILE_HEADER_BYTES + SEGMENTS * SEGMENT_HEADER_BYTES];
        dynamic.extend([
            (DT_HASH, append(&mut file, &hash_table(self.symbols.len()))),
            (DT_SYMTAB, append(&mut file, &symbols)),
            (DT_SYMENT, SYMBOL_BYTES),
            (DT_STRTAB, append(&mut file, &strings)),
            (DT_STRSZ, strings.len()),
            (DT_NULL, 0),
        ]);
        let dynamic = words(dynamic.into_iter().flat_map(<[usize; 2]>::from));
        let dynamic_start = append(&mut file, &dynamic);

        let headers = [
            file_header(),
            segment(PT_LOAD, 0, file.len(), SEGMENT_ALIGNMENT),
            segment(PT_DYNAMIC, dynamic_start, dynamic.len(), 8),
            // Without this one the loader would make every stack executable.
            segment(PT_GNU_STACK, 0, 0, 16),
        ]
        .concat();
        file[..headers.len()].copy_from_slice(&headers);
        file
    }
}

/// Adds `table` at the next aligned offset, and returns that.
fn append(file: &mut Vec<u8>, table: &[u8]) -> usize {
    let start = file.len().next_multiple_of(8);
    file.resize(start, 0);
    file.extend(table);
    start
}

fn words(values: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let bytes = |value| (value as u64).to_le_bytes();
    values.into_iter().flat_map(bytes).collect()
}

fn file_header() -> Vec<u8> {
    let machine = match std::env::consts::ARCH {
        "aarch64" => EM_AARCH64,
        _ => EM_X86_64,
    };
    let (entry, segments_start, sections_start) = (0, FILE_HEADER_BYTES, 0);
    let (version, flags) = (1_u32, 0_u32);

    // 64-bit, little-endian, version 1.
    let mut header = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    header.extend(ET_DYN.to_le_bytes());
    header.extend(machine.to_le_bytes());
    header.extend(version.to_le_bytes());
    header.extend(words([entry, segments_start, sections_start]));
    header.extend(flags.to_le_bytes());
    for size in [FILE_HEADER_BYTES, SEGMENT_HEADER_BYTES, SEGMENTS] {
        header.extend((size as u16).to_le_bytes());
    }
    // The remaining fields describe sections, of which there are none.
    header.resize(FILE_HEADER_BYTES, 0);
    header
}

/// A segment whose address is its offset in the file.
fn segment(kind: u32, start: usize, bytes: usize, alignment: usize) -> Vec<u8> {
    let mut header = [kind, READ_WRITE].map(u32::to_le_bytes).concat();
    header.extend(words([start, start, start, bytes, bytes, alignment]));
    header
}

fn symbol_table(symbols: &[EntryPoint], mut intern: impl FnMut(&CStr) -> usize) -> Vec<u8> {
    // Symbol 0 is reserved.
    let mut table = vec![0; SYMBOL_BYTES];
    for &(name, address) in symbols {
        table.extend((intern(name) as u32).to_le_bytes());
        table.extend([GLOBAL_FUNCTION, 0]);
        table.extend(SHN_ABS.to_le_bytes());
        table.extend(words([address, 0]));
    }
    table
}

/// One bucket, whose chain runs from the last symbol down to 0, so that no name needs hashing.
fn hash_table(symbols: usize) -> Vec<u8> {
    let last = symbols as u32;
    let (buckets, links) = (1, last + 1);
    let chain = (0..links).map(|symbol| symbol.saturating_sub(1));
    let table = [buckets, links, last].into_iter().chain(chain);
    table.flat_map(u32::to_le_bytes).collect()
}
