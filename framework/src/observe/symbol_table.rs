//! Function names from the ELF symbol tables of the program and its libraries.
//!
//! The `backtrace` crate also gives lines and inlined functions, but it takes 10 s of CPU time to
//! build where `elf` takes 0.4 s, so it comes with the `debuginfo` feature.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Mutex;

use elf::abi::{PT_LOAD, STT_FUNC};
use elf::endian::NativeEndian;
use elf::{ElfStream, ParseError};

use super::lock_ignoring_poison;

/// Each function's offsets from the object's base address and its mangled name, sorted by offset.
type SymbolTable = Vec<(Range<u64>, String)>;

/// The mangled name of the function that contains the instruction at `address`.
pub(super) fn find_symbol(address: usize) -> Option<String> {
    static TABLES: Mutex<BTreeMap<PathBuf, SymbolTable>> = Mutex::new(BTreeMap::new());
    let (base_address, mut path) = find_object(address)?;
    // The loader knows the program only by its first argument.
    if find_object(find_symbol as *const () as usize)?.0 == base_address {
        path = "/proc/self/exe".into();
    }
    let mut tables = lock_ignoring_poison(&TABLES);
    let table = match tables.entry(path) {
        Entry::Occupied(entry) => entry.into_mut(),
        Entry::Vacant(entry) => {
            // A failure may be temporary, such as `EMFILE`, so nothing is stored for it.
            let table = read_symbol_table(File::open(entry.key()).ok()?).ok()?;
            entry.insert(table)
        }
    };
    let offset = (address - base_address) as u64;
    let preceding = &table[..table.partition_point(|(range, _)| range.start <= offset)];
    let (range, name) = preceding.last()?;
    range.contains(&offset).then(|| name.clone())
}

/// The base address and the path of the loaded object that contains `address`.
fn find_object(address: usize) -> Option<(usize, PathBuf)> {
    // SAFETY: `Dl_info` is plain data, `dladdr` does not read through `address`, and the name is
    // copied at once.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as _, &mut info) != 0 && !info.dli_fname.is_null()).then(|| {
            let path = OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes());
            (info.dli_fbase as usize, path.into())
        })
    }
}

fn read_symbol_table(file: File) -> Result<SymbolTable, ParseError> {
    let mut object = ElfStream::<NativeEndian, _>::open_stream(file)?;
    let mut segments = object.segments().iter();
    let link_address = segments
        .find(|segment| segment.p_type == PT_LOAD)
        .map_or(0, |first| first.p_vaddr.saturating_sub(first.p_offset));
    let sections = match object.symbol_table()? {
        // A stripped library still names what it exports.
        None => object.dynamic_symbol_table()?,
        sections => sections,
    };
    let Some((symbols, names)) = sections else {
        return Ok(Vec::new());
    };
    let mut table: SymbolTable = symbols
        .iter()
        .filter(|symbol| symbol.st_symtype() == STT_FUNC && symbol.st_size != 0)
        .filter_map(|symbol| {
            let offset = symbol.st_value.checked_sub(link_address)?;
            let name = names.get(symbol.st_name as usize).ok()?;
            Some((offset..offset + symbol.st_size, name.to_owned()))
        })
        .collect();
    table.sort_unstable_by_key(|(range, _)| range.start);
    Ok(table)
}

#[cfg(all(test, native))]
mod tests {
    use super::*;

    #[test]
    fn functions_of_the_program_and_of_libc_are_named_and_other_addresses_are_not() {
        let find_name = |function: *const ()| {
            let symbol = find_symbol(function as usize + 2)?;
            Some(format!("{:#}", rustc_demangle::demangle(&symbol)))
        };
        assert_eq!(
            find_name(read_symbol_table as _).unwrap(),
            "tambour::observe::symbol_table::read_symbol_table"
        );
        assert!(find_name(libc::qsort as _).unwrap().contains("qsort"));
        // Writable data follows the last function.
        static DATA: Mutex<u8> = Mutex::new(1);
        assert_eq!(find_name(&raw const DATA as _), None);
        assert_eq!(find_symbol(1), None);
    }

    #[test]
    fn a_lookup_without_free_descriptors_does_not_affect_later_ones() {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        tambour_services::run_in_subprocess(&[], || {
            let (address, limit) = (
                find_object as *const () as usize,
                getrlimit(Resource::Nofile),
            );
            setrlimit(
                Resource::Nofile,
                Rlimit {
                    current: Some(0),
                    ..limit
                },
            )
            .unwrap();
            assert_eq!(find_symbol(address), None);
            setrlimit(Resource::Nofile, limit).unwrap();
            assert!(find_symbol(address).unwrap().contains("find_object"));
        });
    }
}
