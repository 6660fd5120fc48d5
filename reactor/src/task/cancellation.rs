//! Cooperative cancellation.
//!
//! Cancelling sets a flag, and ends only the waits that were declared `Wait::cancellable`. Those
//! are Tambour's own: a hooked call never gets a result that it could not have had on a thread.
//!
//! Each spawned task has a token, and the *current token* is a thread-local, so code that runs
//! under none, such as a plain request, pays nothing. A token forwards its cancellation to the
//! tokens that are *linked* to it. A scoped task links its token to its scope's for as long as it
//! runs, so checking the flag is one load at any depth, and a wait registers under one key.
//!
//! `cancel` stores the flag and then drains the listeners; a registration checks the flag under the
//! listeners' lock. So each listener is notified exactly once, by one side or the other.

use crate::sync::wait_table::{self, WaitEntry};
use slab::Slab;
use std::cell::Cell;
use std::mem::{self, DropGuard};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::{error, fmt, io, ptr};

thread_local! {
    /// Borrowed by the innermost [`run_with_token`], or null.
    static CURRENT_TOKEN: Cell<*const CancellationToken> = const { Cell::new(ptr::null()) };
    /// Whether the caller is inside [`abort_io_on_cancel`].
    static ABORTS_IO: Cell<bool> = const { Cell::new(false) };
}

/// The error of a wait that ended because its task was cancelled.
///
/// It converts into an [`io::Error`] of kind `Other`, which is how body I/O reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cancelled;

impl Cancelled {
    /// Whether `error` was converted from `Cancelled`.
    pub fn is_cause_of(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Cancelled>())
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the task was cancelled")
    }
}

impl error::Error for Cancelled {}

impl From<Cancelled> for io::Error {
    /// The kind is not `Interrupted`, which std's loops would retry forever.
    fn from(cancelled: Cancelled) -> io::Error {
        io::Error::other(cancelled)
    }
}

/// A one-shot cancellation flag. Clones share the flag.
#[derive(Clone, Default)]
pub struct CancellationToken(Arc<TokenState>);

#[derive(Default)]
struct TokenState {
    is_cancelled: AtomicBool,
    /// Emptied by `cancel`, after which nothing is inserted.
    listeners: Mutex<Slab<Listener>>,
}

enum Listener {
    Token(CancellationToken),
    Waker(Waker),
}

/// Keeps a listener registered with a [`CancellationToken`] until it is dropped.
#[derive(Debug)]
#[must_use = "the listener is removed when this is dropped"]
pub struct CancellationListener(Option<(CancellationToken, usize)>);

impl CancellationToken {
    /// A token that is not cancelled.
    pub fn new() -> Self {
        Self::default()
    }

    /// The token that [`is_cancelled`] reads. `None` if nothing can cancel the caller.
    pub fn current() -> Option<Self> {
        with_current_token(|token| token.cloned())
    }

    /// Whether this token, or one that it is linked to, was cancelled.
    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.0.is_cancelled.load(Acquire)
    }

    /// Cancels this token and everything that runs under it. Wakers run on the calling thread.
    pub fn cancel(&self) {
        // A work list, because scopes may nest deeper than the caller's stack allows recursion.
        let (mut pending, mut wakers) = (vec![self.clone()], Vec::new());
        while let Some(token) = pending.pop() {
            token.0.is_cancelled.store(true, Release);
            wait_table::wake_all(token.get_wait_key());
            let listeners = mem::take(&mut *token.lock_listeners());
            for (_, listener) in listeners {
                match listener {
                    Listener::Token(linked) => pending.push(linked),
                    Listener::Waker(waker) => wakers.push(waker),
                }
            }
        }
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Runs `f`, which counts as cancelled once this token or the caller is.
    pub fn run<T>(&self, f: impl FnOnce() -> T) -> T {
        with_current_token(|current| {
            let Some(current) = current else {
                return run_with_token(Some(self), f);
            };
            let combined = Self::new();
            let _links = [self, current].map(|parent| parent.link_token(&combined));
            run_with_token(Some(&combined), f)
        })
    }

    /// Wakes `waker` when this token is cancelled, or now if it is already.
    pub fn register_waker(&self, waker: &Waker) -> CancellationListener {
        self.add_listener(Listener::Waker(waker.clone()))
    }

    fn link_token(&self, linked: &Self) -> CancellationListener {
        self.add_listener(Listener::Token(linked.clone()))
    }

    fn add_listener(&self, listener: Listener) -> CancellationListener {
        let mut listeners = self.lock_listeners();
        if !self.is_cancelled() {
            return CancellationListener(Some((self.clone(), listeners.insert(listener))));
        }
        drop(listeners);
        match listener {
            Listener::Token(linked) => linked.cancel(),
            Listener::Waker(waker) => waker.wake(),
        }
        CancellationListener(None)
    }

    fn lock_listeners(&self) -> MutexGuard<'_, Slab<Listener>> {
        self.0
            .listeners
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    fn get_wait_key(&self) -> usize {
        self.0.is_cancelled.as_ptr().addr()
    }

    /// An entry that [`CancellationToken::cancel`] wakes.
    pub(crate) fn to_wait_entry(&self) -> WaitEntry {
        WaitEntry::new(self.get_wait_key(), !0)
    }
}

impl fmt::Debug for CancellationToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("CancellationToken");
        fields.field("is_cancelled", &self.is_cancelled()).finish()
    }
}

impl Drop for CancellationListener {
    fn drop(&mut self) {
        if let Some((token, key)) = &self.0 {
            // Dropped after the lock is released, because a waker's destructor is the user's code.
            let listener = token.lock_listeners().try_remove(*key);
            drop(listener);
        }
    }
}

/// What a task inherits from the code that owns it.
pub(crate) struct CancellationParent {
    token: Option<CancellationToken>,
    aborts_io: bool,
}

impl CancellationParent {
    pub(crate) fn capture() -> Self {
        Self {
            token: CancellationToken::current(),
            aborts_io: ABORTS_IO.get(),
        }
    }

    /// Runs `f` with the calling task's token linked to the parent's.
    #[inline]
    pub(crate) fn run_linked<T>(&self, f: impl FnOnce() -> T) -> T {
        let _link = with_current_token(|token| Some(self.token.as_ref()?.link_token(token?)));
        run_with_io_abort(self.aborts_io, f)
    }
}

#[inline]
pub(crate) fn with_current_token<T>(f: impl FnOnce(Option<&CancellationToken>) -> T) -> T {
    // SAFETY: the `run_with_token` call that stored the pointer still borrows the token, and it
    // encloses this call.
    f(unsafe { CURRENT_TOKEN.get().as_ref() })
}

#[inline]
pub(crate) fn run_with_token<T>(token: Option<&CancellationToken>, f: impl FnOnce() -> T) -> T {
    let previous = CURRENT_TOKEN.replace(token.map_or(ptr::null(), ptr::from_ref));
    let _restore = DropGuard::new(previous, |previous| CURRENT_TOKEN.set(previous));
    f()
}

#[inline]
fn run_with_io_abort<T>(aborts_io: bool, f: impl FnOnce() -> T) -> T {
    let previous = ABORTS_IO.replace(aborts_io);
    let _restore = DropGuard::new(previous, |previous| ABORTS_IO.set(previous));
    f()
}

/// For a forked child, whose sockets are shared with the parent and must not be reset.
pub(crate) fn reset_after_fork() {
    CURRENT_TOKEN.set(ptr::null());
    ABORTS_IO.set(false);
}

/// Runs `f` as if nothing could cancel the caller.
pub fn run_uncancellable<T>(f: impl FnOnce() -> T) -> T {
    run_with_token(None, f)
}

/// Whether the caller's task was cancelled: by [`JoinHandle::cancel`](crate::JoinHandle::cancel), by
/// a timeout, by shutdown, or together with the owner of its [`scope`](crate::scope).
#[inline]
pub fn is_cancelled() -> bool {
    with_current_token(|token| token.is_some_and(CancellationToken::is_cancelled))
}

/// Runs `f`, and lets cancellation reset the connection that `f` waits on.
///
/// Cancellation normally leaves a driver's calls alone, so a query runs to its end. Inside `f`, once
/// the task is cancelled, a wait on a TCP or Unix stream connection resets that connection
/// permanently. The driver sees `ECONNRESET`, as if the peer had reset it, and its pool discards the
/// connection. This extends to the tasks of a [`scope`](crate::scope) inside `f`.
///
/// Calls that need not wait are unaffected, and so are listeners, datagram sockets, socket pairs,
/// pipes, files and locks. A reset does not undo a request that the peer has already received.
///
/// ```
/// use std::io::Read;
/// use std::net::{TcpListener, TcpStream};
/// # let task = tambour_reactor::spawn(|| -> std::io::Result<()> {
/// # let database = TcpListener::bind("127.0.0.1:0")?;
/// # let mut connection = TcpStream::connect(database.local_addr()?)?;
/// # connection.set_read_timeout(Some(std::time::Duration::from_millis(10)))?;
///
/// let result = tambour_reactor::abort_io_on_cancel(|| connection.read(&mut [0; 64]));
/// # Ok(()) });
/// # task.cancel();
/// # task.join().unwrap().unwrap();
/// ```
pub fn abort_io_on_cancel<T>(f: impl FnOnce() -> T) -> T {
    run_with_io_abort(true, f)
}

/// Whether a hook must reset the connection that it waits on when the caller is cancelled.
#[inline]
pub fn is_io_abortable() -> bool {
    ABORTS_IO.get() && !CURRENT_TOKEN.get().is_null() && !tambour_coroutine::in_critical_section()
}
