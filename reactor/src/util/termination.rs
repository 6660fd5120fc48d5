//! SIGTERM and SIGINT, handled only while a server wants them.
//!
//! The first [`TerminationSignals`] installs one handler for both signals. It writes to a socket
//! that every server polls, and then calls the handler that it replaced. Dropping the last one
//! restores the previous actions, so the signals do what the program configured, or their default.
//!
//! A program may install its own handler in between, and that one usually calls ours in turn. It is
//! left in place, and ours then only forwards.

use libc::{SIG_DFL, SIG_IGN, SIGINT, SIGTERM, c_int, c_void, siginfo_t};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::{mem, process, ptr};

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

const SIGNALS: [c_int; 2] = [SIGTERM, SIGINT];

/// The process in which a server wants the signals, or 0. A forked child inherits the handler, and
/// must not stop its parent.
static ACTIVE_PID: AtomicU32 = AtomicU32::new(0);
static SENDER_FD: AtomicI32 = AtomicI32::new(-1);
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// By index in [`SIGNALS`]: the replaced handler, and whether a call to it is in progress.
static PREVIOUS_HANDLERS: [AtomicUsize; 2] = [const { AtomicUsize::new(SIG_DFL) }; 2];
static IS_FORWARDING: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];

static REGISTRY: Mutex<Option<Registry>> = Mutex::new(None);

struct Registry {
    pid: u32,
    /// Never closed, nor is its peer: a handler may still be running on another thread.
    receiver: &'static UnixStream,
    user_count: usize,
    previous_actions: [libc::sigaction; 2],
}

/// While this exists, SIGTERM and SIGINT end [`wait`](Self::wait), and a second SIGINT ends the
/// process.
#[derive(Debug)]
pub struct TerminationSignals(&'static UnixStream);

impl TerminationSignals {
    /// Installs the handler, unless another instance has.
    pub fn install() -> io::Result<Self> {
        let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
        let registry = match &mut *registry {
            Some(registry) if registry.pid == process::id() => registry,
            slot => slot.insert(Registry::new()?),
        };
        if registry.user_count == 0 {
            registry.activate();
        }
        registry.user_count += 1;
        Ok(Self(registry.receiver))
    }

    /// Waits until one of the signals has arrived, or `other` is readable.
    pub fn wait(&self, other: BorrowedFd<'_>) -> io::Result<()> {
        let mut entries = [self.0.as_raw_fd(), other.as_raw_fd()].map(|fd| libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
        // SAFETY: `entries` has two elements.
        while unsafe { libc::poll(entries.as_mut_ptr(), 2, -1) } < 0 {
            let error = io::Error::last_os_error();
            if error.kind() != ErrorKind::Interrupted {
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for TerminationSignals {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(registry) = registry
            .as_mut()
            .filter(|registry| ptr::eq(registry.receiver, self.0))
        {
            registry.user_count -= 1;
            if registry.user_count == 0 {
                registry.deactivate();
            }
        }
    }
}

impl Registry {
    fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        sender.set_nonblocking(true)?;
        receiver.set_nonblocking(true)?;
        SENDER_FD.store(sender.into_raw_fd(), SeqCst);
        Ok(Self {
            pid: process::id(),
            receiver: Box::leak(Box::new(receiver)),
            user_count: 0,
            previous_actions: [create_action(SIG_DFL); 2],
        })
    }

    fn activate(&mut self) {
        // Discard the signals that stopped earlier servers.
        while matches!(self.receiver.read(&mut [0; 64]), Ok(1..)) {}
        IS_INTERRUPTED.store(false, SeqCst);
        ACTIVE_PID.store(self.pid, SeqCst);
        for (index, signal) in SIGNALS.into_iter().enumerate() {
            if !is_installed(signal) {
                self.previous_actions[index] = swap_action(signal, None);
                PREVIOUS_HANDLERS[index].store(self.previous_actions[index].sa_sigaction, SeqCst);
                swap_action(
                    signal,
                    Some(&create_action(handle_signal as Handler as usize)),
                );
            }
        }
    }

    fn deactivate(&self) {
        for (signal, previous_action) in SIGNALS.into_iter().zip(&self.previous_actions) {
            if is_installed(signal) {
                swap_action(signal, Some(previous_action));
            }
        }
        ACTIVE_PID.store(0, SeqCst);
    }
}

fn create_action(handler: usize) -> libc::sigaction {
    // SAFETY: `sigaction` is plain data, and zero is an empty mask.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    action.sa_sigaction = handler;
    action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
    action
}

/// Returns the action of `signal`, and replaces it if `new_action` is given.
fn swap_action(signal: c_int, new_action: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old_action = create_action(SIG_DFL);
    // SAFETY: the pointers are valid or null, and `new_action` is ours or came from this call.
    unsafe {
        libc::sigaction(
            signal,
            new_action.map_or(ptr::null(), ptr::from_ref),
            &mut old_action,
        )
    };
    old_action
}

fn is_installed(signal: c_int) -> bool {
    swap_action(signal, None).sa_sigaction == handle_signal as Handler as usize
}

extern "C" fn handle_signal(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let index = usize::from(signal == SIGINT);
    // The handler that ours replaced may itself have replaced ours, and call it back.
    if IS_FORWARDING[index].swap(true, SeqCst) {
        return;
    }
    let is_active = ACTIVE_PID.load(SeqCst) == process::id();
    if is_active {
        if signal == SIGINT && IS_INTERRUPTED.swap(true, SeqCst) {
            terminate_process(signal);
        }
        let saved_errno = errno::errno();
        // SAFETY: the buffer has one byte, and the descriptor is never closed.
        unsafe { libc::write(SENDER_FD.load(SeqCst), [0u8].as_ptr().cast(), 1) };
        errno::set_errno(saved_errno);
    }
    match PREVIOUS_HANDLERS[index].load(SeqCst) {
        // In a forked child, which has no server and no other handler.
        SIG_DFL if !is_active && is_installed(signal) => terminate_process(signal),
        SIG_DFL | SIG_IGN => {}
        // SAFETY: `address` was this signal's handler. One that takes only `signal` ignores the
        // other two arguments.
        address => unsafe { mem::transmute::<usize, Handler>(address)(signal, info, context) },
    }
    IS_FORWARDING[index].store(false, SeqCst);
}

/// Performs the default action of `signal`. The kernel ignores that for PID 1, which exits with the
/// status that a shell would report.
fn terminate_process(signal: c_int) -> ! {
    swap_action(signal, Some(&create_action(SIG_DFL)));
    // SAFETY: `set` is plain data, and each call is async-signal-safe.
    unsafe {
        let mut set: libc::sigset_t = mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, ptr::null_mut());
        libc::kill(libc::getpid(), signal);
        libc::_exit(128 + signal)
    }
}
