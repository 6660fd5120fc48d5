//! Safepoints: the instructions at which a coroutine may be preempted.
//!
//! Every instruction is one, except in *restricted* objects, which take locks that no hook sees or
//! depend on the current CPU: libc, the loader, libgcc_s, the vDSO and a preloaded `malloc`.
//!
//! A loop that copies, allocates or reads the clock spends nearly all its time in those objects. So
//! the handler unwinds to the outermost restricted frame, and classifies that frame's function. A
//! *stateless* function may be preempted immediately, and a *divertible* one as it returns.
//!
//! A tail call leaves no frame of the caller, and glibc's internal functions have no symbols. So
//! the divertible set also holds every function that a member's machine code jumps to.

use super::unwind_table::UnwindTable;
use crate::arch;
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::{ptr, slice};

/// Functions that take no lock and keep no per-thread or per-CPU state.
const STATELESS_FUNCTIONS: &[&CStr] = &[
    c"memcpy",
    c"memmove",
    c"mempcpy",
    c"memset",
    c"memcmp",
    c"bcmp",
    c"memchr",
    c"memrchr",
    c"strlen",
    c"strnlen",
    c"strchr",
    c"strrchr",
    c"strcmp",
    c"strncmp",
    c"strcpy",
    c"strncpy",
    c"clock_gettime",
    c"gettimeofday",
];

/// Functions whose return address may be replaced: each returns an integer, returns once, takes no
/// callback and does not inspect its caller.
const DIVERTIBLE_FUNCTIONS: &[&CStr] = &[
    c"malloc",
    c"calloc",
    c"realloc",
    c"free",
    c"posix_memalign",
    c"aligned_alloc",
    c"strdup",
    c"read",
    c"write",
    c"pread64",
    c"pwrite64",
    c"recv",
    c"send",
    c"mmap",
    c"munmap",
    c"statx",
    c"getrandom",
];

/// No function listed above uses more nested frames.
const MAX_UNWIND_DEPTH: usize = 12;

pub(super) enum SafepointKind {
    Immediate,
    /// Preemption is safe once the function returns through the address in this slot.
    OnReturn(*mut usize),
    Unsafe,
}

struct LoadedObject {
    addresses: Range<usize>,
    unwind_table: Option<UnwindTable>,
}

struct ObjectMap {
    restricted_objects: Vec<LoadedObject>,
    stateless_functions: Vec<usize>,
    divertible_functions: Vec<usize>,
    /// An address in libgcc_s, and one in the loader, whose tables it reads.
    unwinder_addresses: [usize; 2],
}

static OBJECT_MAP: OnceLock<ObjectMap> = OnceLock::new();

/// Classifies the instruction that `frame` interrupted, which runs on `stack`.
pub(super) fn classify_safepoint(
    frame: &mut libc::ucontext_t,
    stack: Range<usize>,
) -> SafepointKind {
    OBJECT_MAP
        .get()
        .and_then(|map| map.classify_safepoint(frame, stack))
        .unwrap_or(SafepointKind::Unsafe)
}

pub(super) fn is_in_unwinder(address: usize) -> bool {
    OBJECT_MAP.get().is_none_or(|map| {
        map.find_restricted_object(address)
            .is_some_and(|object| object.contains_any(&map.unwinder_addresses))
    })
}

impl LoadedObject {
    fn contains_any(&self, addresses: &[usize]) -> bool {
        addresses
            .iter()
            .any(|address| self.addresses.contains(address))
    }
}

impl ObjectMap {
    fn find_restricted_object(&self, address: usize) -> Option<&LoadedObject> {
        self.restricted_objects
            .iter()
            .find(|object| object.addresses.contains(&address))
    }

    /// Extends `divertible_functions` to its transitive closure under tail calls.
    fn add_tail_call_targets(&mut self) {
        let mut index = 0;
        while let Some(&function) = self.divertible_functions.get(index) {
            for target in self.find_tail_call_targets(function).unwrap_or_default() {
                if !self.divertible_functions.contains(&target) {
                    self.divertible_functions.push(target);
                }
            }
            index += 1;
        }
    }

    fn find_tail_call_targets(&self, function: usize) -> Option<Vec<usize>> {
        let table = self.find_restricted_object(function)?.unwind_table?;
        let entry = table.find_frame_layout(function)?;
        // SAFETY: the function's code is readable, and restricted objects are never unloaded.
        let code = unsafe {
            slice::from_raw_parts(entry.function_start as *const u8, entry.function_size)
        };
        // Every offset is decoded. Bytes that only resemble a jump are rejected: a real tail call
        // lands on a function's first instruction, with the frame that it expects there.
        let find_target = |offset: usize| {
            let source = entry.function_start + offset;
            let target = source.wrapping_add_signed(arch::decode_jump_offset(&code[offset..])?);
            let (caller, callee) = (
                table.find_frame_layout(source)?,
                table.find_frame_layout(target)?,
            );
            (callee.function_start == target
                && (caller.base_register, caller.frame_size)
                    == (callee.base_register, callee.frame_size))
                .then_some(target)
        };
        Some((0..code.len()).filter_map(find_target).collect())
    }

    fn classify_safepoint(
        &self,
        frame: &mut libc::ucontext_t,
        stack: Range<usize>,
    ) -> Option<SafepointKind> {
        let mut address = arch::program_counter(frame);
        let Some(mut object) = self.find_restricted_object(address) else {
            return Some(SafepointKind::Immediate);
        };
        let mut stack_pointer = arch::stack_pointer(frame);
        let mut frame_pointer = arch::frame_pointer(frame);
        for depth in 0..MAX_UNWIND_DEPTH {
            let layout = object.unwind_table?.find_frame_layout(address)?;
            let base = match layout.base_register {
                arch::DWARF_STACK_POINTER => stack_pointer,
                arch::DWARF_FRAME_POINTER => frame_pointer,
                _ => return None,
            };
            stack_pointer = base.checked_add(layout.frame_size)?;
            let locate_slot = |offset| {
                let slot = stack_pointer.wrapping_add_signed(offset);
                stack.contains(&slot).then_some(slot as *mut usize)
            };
            let return_slot = match layout.return_address {
                Some(offset) => locate_slot(offset)?,
                None => arch::link_register(frame).filter(|_| depth == 0)?,
            };
            if let Some(offset) = layout.frame_pointer {
                // SAFETY: the slot lies on the coroutine's stack.
                frame_pointer = unsafe { locate_slot(offset)?.read() };
            }
            // SAFETY: the slot lies on the coroutine's stack, or in the signal frame.
            let return_address = unsafe { return_slot.read() };
            match self.find_restricted_object(return_address) {
                // The call is the instruction before `return_address`.
                Some(caller) => (object, address) = (caller, return_address - 1),
                None if self.stateless_functions.contains(&layout.function_start) => {
                    return Some(SafepointKind::Immediate);
                }
                None => {
                    return self
                        .divertible_functions
                        .contains(&layout.function_start)
                        .then_some(SafepointKind::OnReturn(return_slot));
                }
            }
        }
        None
    }
}

/// The address of the definition of `name` that follows this object's, which may be a hook.
fn find_next_symbol(name: &CStr) -> usize {
    // SAFETY: `name` is NUL-terminated.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) as usize }
}

pub(super) fn load_object_map() {
    // SAFETY: `getauxval` has no preconditions.
    let [loader, vdso] =
        [libc::AT_BASE, libc::AT_SYSINFO_EHDR].map(|key| unsafe { libc::getauxval(key) } as usize);
    // One symbol of each restricted object. Before glibc 2.34, libpthread and libdl were separate.
    // An allocator that is linked into the program is not restricted: its locks are hooked.
    let symbols = [
        c"gnu_get_libc_version",
        c"pthread_attr_setstack",
        c"dlinfo",
        // In the loader, for a program that it ran as an argument and that has no `AT_BASE`.
        c"__tls_get_addr",
        c"_Unwind_Backtrace",
        c"malloc",
    ];
    let restricted_addresses = [&symbols.map(find_next_symbol)[..], &[loader, vdso]].concat();
    let mut restricted_objects = list_loaded_objects();
    restricted_objects.retain(|object| object.contains_any(&restricted_addresses));
    let [stateless_functions, divertible_functions] = [STATELESS_FUNCTIONS, DIVERTIBLE_FUNCTIONS]
        .map(|names| names.iter().copied().map(find_next_symbol).collect());
    let mut map = ObjectMap {
        restricted_objects,
        stateless_functions,
        divertible_functions,
        unwinder_addresses: [find_next_symbol(c"_Unwind_Backtrace"), loader],
    };
    map.add_tail_call_targets();
    let _ = OBJECT_MAP.set(map);
}

fn list_loaded_objects() -> Vec<LoadedObject> {
    unsafe extern "C" fn add_object(
        info: *mut libc::dl_phdr_info,
        _: usize,
        objects: *mut c_void,
    ) -> i32 {
        // SAFETY: the loader passes a valid `info`, and `list_loaded_objects` its vector.
        let (info, objects) = unsafe { (&*info, &mut *objects.cast::<Vec<LoadedObject>>()) };
        // SAFETY: the object has `dlpi_phnum` program headers.
        let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let find_segments = |segment_type| {
            headers
                .iter()
                .filter(move |header| header.p_type == segment_type)
                .map(|header| {
                    let start = (info.dlpi_addr as usize).wrapping_add(header.p_vaddr as usize);
                    start..start + header.p_memsz as usize
                })
        };
        // SAFETY: that segment is `.eh_frame_hdr`, and restricted objects are never unloaded.
        let unwind_table = find_segments(libc::PT_GNU_EH_FRAME)
            .find_map(|segment| unsafe { UnwindTable::from_header(segment.start) });
        let addresses =
            find_segments(libc::PT_LOAD).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        objects.extend(addresses.map(|addresses| LoadedObject {
            addresses,
            unwind_table,
        }));
        0
    }
    let mut objects = Vec::new();
    // SAFETY: `add_object` expects this vector.
    unsafe { libc::dl_iterate_phdr(Some(add_object), ptr::from_mut(&mut objects).cast()) };
    objects
}
