//! A real glibc thread control block, with its thread-local storage, that no OS thread owns.
//!
//! To create one, a *donor* thread is started on the coroutine's stack, so that glibc builds the
//! block at the top. The donor exits by the raw `exit` system call, so glibc frees nothing. The
//! block's thread id is then replaced by a *synthetic* one, outside the kernel's range, so that
//! owner-checked locks distinguish coroutines.
//!
//! To destroy it, a new thread resumes the donor's saved context and returns into glibc, which runs
//! the thread-local destructors and unlinks the block.
//!
//! ```text
//! top    control block, static thread-locals
//!        the donor's frames
//!        the coroutine's frames, growing down
//! bottom guard
//! ```
//!
//! The donor is detached, and the kernel reports its exit through `is_alive`, so nothing depends on
//! how a glibc version implements `pthread_join`.

use crate::arch::{self, SavedContext};
use crate::sys::thread::{create_thread, with_signals_blocked};
use crate::sys::{self, ThreadStack};
use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicIsize, AtomicU32, Ordering::*};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

/// Above the kernel's highest pid, and within the 28 bits that a CPU clock id has for its thread.
const SYNTHETIC_TIDS: Range<i32> = 1 << 23..1 << 28;
/// The thread id field lies within this many bytes of the control block's start.
const MAX_TID_OFFSET: usize = 1024;
const RSEQ_CPU_ID_REGISTRATION_FAILED: i32 = -2;

/// The offset of the rseq area from the thread pointer; zero if glibc has none.
static RSEQ_OFFSET: AtomicIsize = AtomicIsize::new(0);

/// glibc's list of threads points into the stack, which must stay mapped until
/// [`ThreadControlBlock::wait_until_destroyed`] returns.
pub(crate) struct ThreadControlBlock {
    donor_context: SavedContext,
    pthread_id: libc::pthread_t,
    tid_field: *mut i32,
    /// The kernel clears this when the donor, or the thread that resumes it, has exited.
    is_alive: AtomicU32,
}

/// The argument of the donor thread.
struct DonorRequest<'a> {
    block: ThreadControlBlock,
    initialize: &'a mut dyn FnMut(),
}

/// A lock that a forked child can reset, since its holder may not exist there.
struct DonorLock(UnsafeCell<Mutex<()>>);

// SAFETY: it is overwritten only in a forked child, which has one thread.
unsafe impl Sync for DonorLock {}

static DONOR_LOCK: DonorLock = DonorLock(UnsafeCell::new(Mutex::new(())));

/// Excludes donor threads. `setuid` waits for an acknowledgement from each thread that it
/// signalled, and an exiting donor sends none. In a coroutine, the caller must be inside a critical
/// section.
pub(crate) fn lock_donors() -> MutexGuard<'static, ()> {
    // SAFETY: see `DonorLock`.
    let lock = unsafe { &*DONOR_LOCK.0.get() };
    lock.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// The caller is the only thread of a forked child, and does not hold the lock.
pub(crate) unsafe fn reset_donor_lock() {
    // SAFETY: the caller guarantees exclusive access.
    unsafe { DONOR_LOCK.0.get().write(Mutex::new(())) };
}

/// Whether `tid` is in the range of the ids that coroutines have.
#[inline]
pub fn is_synthetic_tid(tid: i32) -> bool {
    SYNTHETIC_TIDS.contains(&tid)
}

pub(crate) fn detect_rseq() {
    // SAFETY: where glibc defines these symbols, they have these types.
    unsafe {
        let offset = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_offset".as_ptr()).cast::<isize>();
        let size = libc::dlsym(libc::RTLD_DEFAULT, c"__rseq_size".as_ptr()).cast::<u32>();
        if !offset.is_null() && !size.is_null() && *size != 0 {
            RSEQ_OFFSET.store(*offset, Relaxed);
        }
    }
}

extern "C" fn run_donor(request: *mut c_void) -> *mut c_void {
    let request = request.cast::<DonorRequest<'_>>();
    // SAFETY: the creator does not access `request` until this thread has exited, and it is not
    // used after `exit_donor_thread`. The control block is larger than `MAX_TID_OFFSET`.
    unsafe {
        let block = &raw mut (*request).block;
        let tid = sys::syscall(
            libc::SYS_set_tid_address,
            [&raw mut (*block).is_alive as usize],
        );
        let tid = tid.map_or(0, |tid| tid as i32);
        let first_word = libc::pthread_self() as *mut i32;
        let mut matches = (0..MAX_TID_OFFSET / 4)
            .map(|index| first_word.add(index))
            .filter(|field| field.read() == tid);
        // Half of a pointer can equal `tid` by chance; the creator then retries with another donor.
        let (Some(tid_field), None) = (matches.next(), matches.next()) else {
            return ptr::null_mut();
        };
        ((*request).initialize)();
        (*block).tid_field = tid_field;
        (*block).donor_context.thread_pointer = arch::thread_pointer();
        arch::exit_donor_thread(&raw mut (*block).donor_context.stack_pointer);
    }
    ptr::null_mut()
}

fn wait_for_exit(is_alive: &AtomicU32) {
    while is_alive.load(Acquire) != 0 {
        // The kernel wakes this word as a shared futex.
        let _ = sys::futex(is_alive, libc::FUTEX_WAIT, 1, None);
    }
}

impl ThreadControlBlock {
    /// Builds a control block at the top of `stack`, with a thread id derived from `serial`, and
    /// calls `initialize` with its thread-locals. Returns `None` if the id field is ambiguous; the
    /// stack is then unused, and a retry at another address may succeed.
    ///
    /// # Safety
    /// `stack` is unused, writable memory. In a coroutine, the caller is inside a critical section.
    pub(crate) unsafe fn create(
        stack: Range<usize>,
        serial: u64,
        initialize: &mut (dyn FnMut() + Send),
    ) -> io::Result<Option<ThreadControlBlock>> {
        let block = ThreadControlBlock {
            donor_context: SavedContext::default(),
            pthread_id: 0,
            tid_field: ptr::null_mut(),
            is_alive: AtomicU32::new(1),
        };
        let mut request = DonorRequest { block, initialize };
        let shared = &raw mut request;
        let stack = ThreadStack::Provided(stack.start as _, stack.len());
        // Held until the donor's id is overwritten: the kernel reports a thread's exit shortly
        // before it stops accepting signals for that thread.
        let _donor_guard = lock_donors();
        // SAFETY: `request` and the stack outlive the donor, whose exit is awaited here.
        request.block.pthread_id = unsafe {
            let pthread_id = create_thread(stack, run_donor, shared.cast())?;
            wait_for_exit(&(*shared).block.is_alive);
            pthread_id
        };
        let block = request.block;
        if block.tid_field.is_null() {
            return Ok(None);
        }
        // Each process starts at a different id, so that ids in logs and file names rarely collide.
        let index =
            (u64::from(std::process::id()) * 0x9e37_79b9 + serial) % SYNTHETIC_TIDS.len() as u64;
        block.replace_tid(SYNTHETIC_TIDS.start + index as i32);
        block.invalidate_rseq_area();
        Ok(Some(block))
    }

    /// The kernel no longer updates `cpu_id`, so this makes `sched_getcpu` use the vDSO.
    fn invalidate_rseq_area(&self) {
        let offset = RSEQ_OFFSET.load(Relaxed);
        if offset != 0 {
            let thread_pointer = self.donor_context.thread_pointer;
            let area = thread_pointer.wrapping_add_signed(offset) as *mut i32;
            // SAFETY: glibc put the area there, and `cpu_id` is its second field.
            unsafe { area.add(1).write(RSEQ_CPU_ID_REGISTRATION_FAILED) };
        }
    }

    /// Sets the id that owner-checked locks see, and returns the previous one.
    pub(crate) fn replace_tid(&self, tid: i32) -> i32 {
        // SAFETY: the field lies in the control block, which lives as long as `self`.
        unsafe { self.tid_field.replace(tid) }
    }

    pub(crate) fn tid(&self) -> i32 {
        // SAFETY: the field lies in the control block, which lives as long as `self`.
        unsafe { self.tid_field.read() }
    }

    pub(crate) fn pthread_id(&self) -> libc::pthread_t {
        self.pthread_id
    }

    /// The thread pointer, and the top of the stack below the donor's frames.
    pub(crate) fn initial_context(&self) -> SavedContext {
        // `exit_donor_thread` pushes to the stack, so its caller keeps nothing in the red zone.
        self.donor_context
    }

    /// Starts the thread that runs the thread-local destructors.
    ///
    /// # Safety
    /// Nothing runs on the stack again, and `self` does not move until it is destroyed. In a
    /// coroutine, the caller is inside a critical section.
    pub(crate) unsafe fn begin_destruction(&self) -> io::Result<()> {
        self.is_alive.store(1, Relaxed);
        // SAFETY: `exit_donor_thread` saved the context; the caller guarantees the rest.
        let result = with_signals_blocked(|| unsafe {
            arch::resume_donor_thread(self.donor_context, self.tid_field, self.is_alive.as_ptr())
        });
        match result {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            _ => Ok(()),
        }
    }

    /// Meaningful after [`Self::begin_destruction`] has succeeded.
    pub(crate) fn is_destroyed(&self) -> bool {
        self.is_alive.load(Acquire) == 0
    }

    pub(crate) fn wait_until_destroyed(&self) {
        wait_for_exit(&self.is_alive);
    }
}
