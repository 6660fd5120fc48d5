//! A stack with its own thread control block, and the switches into and out of it.
//!
//! An [`ExecutionContext`] holds two saved contexts: the coroutine's own while it is suspended, and
//! its resumer's while it runs. Switches are asymmetric: `switch_out` always returns to the last
//! `switch_in`. Both sides of a switch are inside a critical section, so the preemption handler
//! never sees one half done.

use super::directory;
use super::local::{self, Local};
use super::stack::Stack;
use super::state::{Label, StopReason};
use super::thread_state::{ThreadState, flag};
use crate::arch::{self, SavedContext};
use crate::glibc::control_block::ThreadControlBlock;
use crate::glibc::loader;
use crate::sys;
use std::cell::{Cell, UnsafeCell};
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};
use std::{io, ptr};

/// How many donor threads are tried before the control block's layout is declared unsupported.
const MAX_DONOR_ATTEMPTS: usize = 4;

pub(crate) struct ExecutionContext {
    own_context: UnsafeCell<SavedContext>,
    resumer_context: UnsafeCell<SavedContext>,
    stop_reason: Cell<StopReason>,
    label: AtomicPtr<Label>,
    /// A `fn()`, or null.
    resume_callback: AtomicPtr<()>,
    local: *const Local,
    /// The coroutine that resumed this one; null if a real thread did.
    pub(crate) parent: Cell<*const ExecutionContext>,
    id: u64,
    pub(crate) control_block: ThreadControlBlock,
    /// Leaked unless the control block is destroyed: glibc's list of threads points into it.
    stack: ManuallyDrop<Stack>,
}

/// The context of the coroutine that owns `local`; `None` on a real thread.
#[inline(always)]
pub(crate) fn get_current(local: &Local) -> Option<&ExecutionContext> {
    // SAFETY: only `start` stores a pointer, to a context that outlives the code that runs on it.
    unsafe { local.context.get().cast::<ExecutionContext>().as_ref() }
}

impl ExecutionContext {
    /// # Safety
    /// In a coroutine, the caller is inside a critical section.
    pub(crate) unsafe fn new(stack_size: usize) -> io::Result<ExecutionContext> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        // The stacks of failed attempts stay mapped, so that the next attempt has other addresses.
        let mut rejected_stacks: [Option<Stack>; MAX_DONOR_ATTEMPTS] = Default::default();
        for rejected_stack in &mut rejected_stacks {
            let stack = Stack::new(stack_size)?;
            let mut local_address = 0;
            let mut locate = || local_address = local::with(|local| ptr::from_ref(local) as usize);
            // SAFETY: the stack is new, and the caller guarantees the critical section.
            let block =
                unsafe { ThreadControlBlock::create(stack.usable_range(), id, &mut locate) };
            let Some(control_block) = block? else {
                *rejected_stack = Some(stack);
                continue;
            };
            if stack.usable_range().contains(&local_address) {
                let state_address = local_address + mem::offset_of!(Local, state);
                directory::set_state_offset(
                    state_address.wrapping_sub(control_block.pthread_id() as usize) as isize,
                );
            }
            return Ok(ExecutionContext {
                own_context: UnsafeCell::default(),
                resumer_context: UnsafeCell::default(),
                stop_reason: Cell::new(StopReason::Suspended),
                label: AtomicPtr::default(),
                resume_callback: AtomicPtr::default(),
                local: local_address as *const Local,
                parent: Cell::new(ptr::null()),
                id,
                control_block,
                stack: ManuallyDrop::new(stack),
            });
        }
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "cannot locate the thread id field in this libc's thread control block",
        ))
    }

    /// Makes the first `switch_in` call `entry(argument)`, inside a critical section.
    ///
    /// # Safety
    /// Called once, and `self` does not move afterwards. In a coroutine, the caller is inside a
    /// critical section.
    pub(crate) unsafe fn start(&self, entry: extern "C" fn(usize) -> !, argument: usize) {
        self.local().context.set(ptr::from_ref(self).cast());
        self.local().section_depth.increment();
        let mut context = self.control_block.initial_context();
        // SAFETY: nothing runs on the stack yet.
        unsafe {
            context.stack_pointer = arch::build_entry_frame(context.stack_pointer, entry, argument);
            self.own_context.get().write(context);
        }
        // SAFETY: the state lives until `begin_teardown`, which removes it.
        unsafe { directory::insert(self.state(), self.control_block.tid()) };
    }

    /// Runs the coroutine on the calling thread until it calls `switch_out`.
    ///
    /// # Safety
    /// It is started and suspended, the caller is its only resumer and is inside a critical section.
    #[inline(always)]
    pub(crate) unsafe fn switch_in(&self) -> StopReason {
        // SAFETY: the caller has exclusive access, and a suspended coroutine is in a critical section.
        unsafe {
            (*self.resumer_context.get()).thread_pointer = arch::thread_pointer();
            arch::switch_context(self.resumer_context.get(), self.own_context.get());
        }
        self.stop_reason.get()
    }

    /// Returns `reason` from `switch_in`, and itself returns when the coroutine is resumed.
    ///
    /// # Safety
    /// The caller runs on this context, inside a critical section.
    #[inline(always)]
    pub(crate) unsafe fn switch_out(&self, reason: StopReason) {
        self.stop_reason.set(reason);
        // SAFETY: the resumer is suspended in `switch_in`, inside its own critical section.
        unsafe { arch::switch_context(self.own_context.get(), self.resumer_context.get()) };
    }

    pub(crate) fn set_resume_callback(&self, callback: fn()) {
        self.resume_callback.store(callback as *mut (), Release);
        self.state().set_flags(flag::RESUME_CALLBACK);
    }

    #[inline(always)]
    pub(crate) fn has_resume_callback(&self) -> bool {
        !self.resume_callback.load(Relaxed).is_null()
    }

    pub(crate) fn run_resume_callback(&self) {
        let callback = self.resume_callback.swap(ptr::null_mut(), Acquire);
        if !callback.is_null() {
            // SAFETY: `set_resume_callback` stored it.
            unsafe { mem::transmute::<*mut (), fn()>(callback)() };
        }
    }

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    pub(crate) fn label(&self) -> Option<&'static str> {
        // SAFETY: only `&'static Label` and null are stored.
        unsafe { self.label.load(Relaxed).as_ref() }.map(|label| label.0)
    }

    #[inline]
    pub(crate) fn set_label(&self, label: Option<&'static Label>) {
        let label = label.map_or(ptr::null(), ptr::from_ref);
        self.label.store(label.cast_mut(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn local(&self) -> &Local {
        // SAFETY: the thread-locals live as long as the control block.
        unsafe { &*self.local }
    }

    #[inline(always)]
    pub(crate) fn state(&self) -> &ThreadState {
        // SAFETY: the thread-locals live as long as the control block.
        unsafe { &(*self.local).state }
    }

    pub(crate) fn is_outermost(&self) -> bool {
        self.parent.get().is_null()
    }

    /// The coroutine that a real thread resumed, inside which this running one is nested.
    pub(crate) fn find_outermost(&self) -> &ExecutionContext {
        // SAFETY: the parent of a running coroutine is suspended in `switch_in`.
        unsafe { self.parent.get().as_ref() }.map_or(self, ExecutionContext::find_outermost)
    }

    pub(crate) fn stack(&self) -> &Stack {
        &self.stack
    }

    pub(crate) fn holds_loader_lock(&self) -> bool {
        loader::is_locked_by(self.control_block.tid())
    }

    /// # Safety
    /// The coroutine is suspended for the duration of the call.
    #[inline]
    pub(crate) unsafe fn prefetch(&self) {
        const STACK_BYTES: usize = 2048;
        const THREAD_LOCAL_BYTES: usize = 512;
        // SAFETY: nothing writes the saved context of a suspended coroutine.
        let SavedContext {
            stack_pointer,
            thread_pointer,
        } = unsafe { *self.own_context.get() };
        sys::prefetch(stack_pointer..stack_pointer + STACK_BYTES);
        sys::prefetch(thread_pointer - THREAD_LOCAL_BYTES..thread_pointer + 64);
    }

    /// # Safety
    /// The coroutine is suspended for the duration of the call.
    pub(crate) unsafe fn any_stack_word(
        &self,
        max_bytes: usize,
        predicate: impl Fn(usize) -> bool,
    ) -> bool {
        // SAFETY: the range is mapped and aligned. The reads are volatile since the words may be
        // padding, or borrowed by another thread.
        unsafe {
            let start = (*self.own_context.get()).stack_pointer;
            let stack_top = self.control_block.initial_context().stack_pointer;
            (start..stack_top.min(start.saturating_add(max_bytes)))
                .step_by(size_of::<usize>())
                .any(|address| predicate((address as *const usize).read_volatile()))
        }
    }

    /// Starts the thread-local destructors on a new thread, which sees itself as a real thread.
    /// On failure nothing changes.
    ///
    /// # Safety
    /// As for [`ThreadControlBlock::begin_destruction`].
    pub(crate) unsafe fn begin_teardown(&self) -> io::Result<()> {
        let local = self.local();
        let context = local.context.replace(ptr::null());
        let section_depth = local.section_depth.replace(0);
        directory::remove(&local.state);
        local.state.pending_signals.drain(|_, _| {});
        local.state.take_flags(!0);
        let tid = self.control_block.tid();
        // SAFETY: this function has the same requirements.
        unsafe { self.control_block.begin_destruction() }.inspect_err(|_| {
            local.context.set(context);
            local.section_depth.replace(section_depth);
            // SAFETY: the state was removed above, and lives until the next attempt.
            unsafe { directory::insert(&local.state, tid) };
        })
    }

    /// Waits for the destructors and unmaps the stack.
    ///
    /// # Safety
    /// `begin_teardown` succeeded, and `this` is not used again except to be dropped.
    pub(crate) unsafe fn finish_teardown(this: *mut ExecutionContext) {
        // SAFETY: once the destructors' thread has exited, nothing points into the stack.
        unsafe {
            (*this).control_block.wait_until_destroyed();
            ManuallyDrop::drop(&mut (*this).stack);
        }
    }
}
