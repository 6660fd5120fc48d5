//! A bare coroutine: one closure, resumed by hand, with no runtime.

use crate::context::state::{Change, Listener, State, StopReason};
use crate::preempt::section::CriticalSection;
#[cfg(native)]
use crate::preempt::{
    carrier::Carrier, fiber::Fiber, fiber::suspend, registration::run_on_current_thread,
};
#[cfg(not(native))]
use crate::unsupported::{Carrier, Fiber, run_on_current_thread, suspend};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::time::Duration;
use std::{fmt, io, thread};

/// The default stack size: that of a Rust thread.
pub const DEFAULT_STACK_SIZE: usize = 2 << 20;

/// The default time slice: how long a coroutine runs before it is preempted.
pub const DEFAULT_SLICE: Duration = Duration::from_millis(1);

/// A closure on its own stack, with its own thread-locals, that runs only inside [`resume`].
///
/// Blocking calls in it block the thread that resumed it. While it is suspended it keeps its locks,
/// which may be stdout's or those of an allocator other than glibc's, so whoever must resume it
/// should not wait for one of them.
///
/// Dropping one that has finished, or never ran, runs its thread-local destructors and frees its
/// stack. Dropping one that is suspended leaks the stack and every value on it, like a
/// thread that is never scheduled again: locks that it holds stay held.
///
/// [`resume`]: Coroutine::resume
pub struct Coroutine<T = ()> {
    shared: NonNull<SharedState<T>>,
    state: State,
    slice: Duration,
    listener: Option<Box<dyn Listener>>,
}

/// The state that the coroutine and its resumer access alternately.
struct SharedState<T> {
    fiber: Fiber,
    body: Cell<Option<Box<dyn FnOnce() -> T + Send>>>,
    result: Cell<Option<thread::Result<T>>>,
    /// Set in the final critical section, since the coroutine can be preempted while it stores its result.
    final_state: Cell<Option<State>>,
}

// SAFETY: the closure and the result are `Send`, and so is a fiber.
unsafe impl<T: Send> Send for Coroutine<T> {}

fn run_body<T>(mut section: CriticalSection, shared: *const ()) -> ! {
    // SAFETY: `with_stack_size` passed it, and it is freed only when the fiber can no longer run.
    let shared = unsafe { &*shared.cast::<SharedState<T>>() };
    let final_state = section.run_outside(|| {
        let body = shared.body.take().expect("a coroutine starts once");
        let result = panic::catch_unwind(AssertUnwindSafe(body));
        let final_state = if result.is_ok() {
            State::Complete
        } else {
            State::Error
        };
        shared.result.set(Some(result));
        final_state
    });
    shared.final_state.set(Some(final_state));
    loop {
        suspend(&section);
    }
}

impl<T: Send + 'static> Coroutine<T> {
    /// Creates a coroutine in [`State::Ready`], with a 2 MiB stack.
    ///
    /// Fails with [`io::ErrorKind::Unsupported`] on targets where handlers run on OS threads, since a
    /// thread cannot be stopped safely.
    pub fn new(body: impl FnOnce() -> T + Send + 'static) -> io::Result<Coroutine<T>> {
        Coroutine::with_stack_size(DEFAULT_STACK_SIZE, body)
    }

    /// As [`Coroutine::new`], with a stack of at least `stack_size` bytes.
    pub fn with_stack_size(
        stack_size: usize,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<Coroutine<T>> {
        let shared = NonNull::from(Box::leak(Box::new(SharedState {
            fiber: Fiber::new(stack_size, run_body::<T>)?,
            body: Cell::new(Some(Box::new(body))),
            result: Cell::new(None),
            final_state: Cell::new(None),
        })));
        // SAFETY: the box does not move.
        unsafe { shared.as_ref().fiber.start(shared.as_ptr().cast()) };
        Ok(Coroutine {
            shared,
            state: State::Ready,
            slice: DEFAULT_SLICE,
            listener: None,
        })
    }
}

impl<T> Coroutine<T> {
    /// Sets how long one `resume` may run (default 1 ms). Inside another coroutine, that one's
    /// slice holds for both.
    pub fn slice(mut self, slice: Duration) -> Coroutine<T> {
        self.slice = slice;
        self
    }

    /// Reports every later state transition to `listener`.
    pub fn listener(mut self, listener: impl Listener) -> Coroutine<T> {
        self.listener = Some(Box::new(listener));
        self
    }

    /// Its serial number within the process.
    pub fn id(&self) -> u64 {
        self.shared().fiber.id()
    }

    /// The state in which the last `resume` left it.
    pub fn state(&self) -> State {
        self.state
    }

    /// Runs it until it yields, is preempted or ends. Once it has ended, this does nothing.
    pub fn resume(&mut self) -> State {
        if !self.has_ended() {
            self.transition_to(State::Running);
            let preempted = self.switch_in() == StopReason::Preempted;
            self.transition_to(
                self.shared()
                    .final_state
                    .get()
                    .unwrap_or(State::Suspended { preempted }),
            );
        }
        self.state
    }

    /// Resumes it to its end, and returns its value or its panic.
    pub fn join(mut self) -> thread::Result<T> {
        while !self.has_ended() {
            self.resume();
        }
        self.shared()
            .result
            .take()
            .expect("an ended coroutine has a result")
    }

    fn switch_in(&mut self) -> StopReason {
        let fiber = &self.shared().fiber;
        let section = CriticalSection::enter();
        // SAFETY: `&mut self` guarantees a single resumer, and the carrier is this thread's.
        let resume = |carrier: &'static Carrier| unsafe { fiber.resume(&section, carrier) };
        fiber.set_parent_to_caller();
        match section.carrier().filter(|carrier| !carrier.is_locked()) {
            Some(carrier) => resume(carrier),
            None => run_on_current_thread(self.slice, resume),
        }
    }

    fn shared(&self) -> &SharedState<T> {
        // SAFETY: only `drop` frees it.
        unsafe { self.shared.as_ref() }
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, State::Complete | State::Error)
    }

    fn transition_to(&mut self, to: State) {
        let from = std::mem::replace(&mut self.state, to);
        if let Some(listener) = &self.listener {
            let fiber = &self.shared().fiber;
            listener.on_change(Change {
                id: fiber.id(),
                label: fiber.label(),
                from,
                to,
            });
        }
    }
}

impl<T> Drop for Coroutine<T> {
    fn drop(&mut self) {
        if self.state != State::Ready && !self.has_ended() {
            return;
        }
        let shared = self.shared.as_ptr();
        // SAFETY: no frame of the closure is left, and the box stays until the destructors have run.
        unsafe {
            if Fiber::begin_teardown(NonNull::new_unchecked(&raw mut (*shared).fiber)).is_ok() {
                // The `FiberTeardown` was dropped with the condition, which waited for the destructors.
                drop(Box::from_raw(shared));
            }
        }
    }
}

impl<T> fmt::Debug for Coroutine<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Coroutine")
            .field("id", &self.id())
            .field("state", &self.state)
            .finish()
    }
}

/// Suspends the calling coroutine until it is resumed; on a real thread it does nothing.
pub fn yield_now() {
    suspend(&CriticalSection::enter());
}
