//! `posix_spawn` with a resource limit, for which glibc has no attribute.
//!
//! A limit belongs to the whole process, so lowering it around glibc's call would make other threads
//! fail with `EMFILE`, and setting it afterwards races with the new program. It can only be set in
//! the child. So this module starts the child itself, with `CLONE_VM | CLONE_VFORK` as glibc does,
//! for the file actions and attributes that `std::process::Command` uses.
//!
//! The child shares the parent's memory and thread pointer until it execs. It therefore makes only
//! raw system calls, and keeps all signals blocked until it has removed the parent's handlers.

use crate::support::errno::{Errno, preserve_errno};
use crate::support::real;
use libc::*;
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::{env, io, mem, ptr, slice};
use tambour_reactor::coroutine::sys::{change_signal_mask, syscall};

pub type StringArray = *const *const c_char;

const CHILD_STACK_SIZE: usize = 64 * 1024;
const SUPPORTED_FLAGS: c_int = POSIX_SPAWN_SETPGROUP as c_int
    | POSIX_SPAWN_SETSIGDEF as c_int
    | POSIX_SPAWN_SETSIGMASK as c_int
    | POSIX_SPAWN_SETSID as c_int
    | POSIX_SPAWN_USEVFORK as c_int;

/// The start of `posix_spawn_file_actions_t`, as `<spawn.h>` declares it.
#[repr(C)]
struct RawActionList {
    _capacity: c_int,
    len: c_int,
    actions: *const RawAction,
}

/// glibc's private `struct __spawn_action`. [`IS_LAYOUT_KNOWN`] verifies it.
#[repr(C)]
struct RawAction {
    tag: c_int,
    arguments: RawArguments,
}

#[repr(C)]
union RawArguments {
    fd: c_int,
    fds: [c_int; 2],
    path: *const c_char,
    /// The largest member, which sets the size.
    _open: RawOpenArguments,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct RawOpenArguments(c_int, *const c_char, c_int, mode_t);

#[derive(PartialEq)]
enum FileAction {
    Close(c_int),
    Duplicate([c_int; 2]),
    ChangeDirectory(*const c_char),
}

/// Whether actions that glibc's own functions add are read back unchanged.
static IS_LAYOUT_KNOWN: LazyLock<bool> = LazyLock::new(|| {
    // SAFETY: `list` is initialized before use, and destroyed once.
    unsafe {
        let mut list = mem::zeroed();
        posix_spawn_file_actions_init(&mut list);
        posix_spawn_file_actions_adddup2(&mut list, 1, 2);
        posix_spawn_file_actions_addclose(&mut list, 3);
        let expected = [FileAction::Duplicate([1, 2]), FileAction::Close(3)];
        let is_known = parse_actions(&list).is_some_and(|actions| actions == expected);
        posix_spawn_file_actions_destroy(&mut list);
        is_known
    }
});

/// `None` if an action is not supported.
///
/// # Safety
/// `list` is initialized.
unsafe fn parse_actions(list: &posix_spawn_file_actions_t) -> Option<Vec<FileAction>> {
    // SAFETY: `list` starts with these fields, and each tag selects the member that glibc wrote.
    unsafe {
        let list = &*ptr::from_ref(list).cast::<RawActionList>();
        if list.len == 0 {
            return Some(Vec::new());
        }
        let parse_action = |action: &RawAction| match action.tag {
            0 => Some(FileAction::Close(action.arguments.fd)),
            1 => Some(FileAction::Duplicate(action.arguments.fds)),
            3 => Some(FileAction::ChangeDirectory(action.arguments.path)),
            _ => None,
        };
        slice::from_raw_parts(list.actions, list.len as usize)
            .iter()
            .map(parse_action)
            .collect()
    }
}

/// The paths at which `posix_spawnp` looks for `file`, in order.
pub fn list_path_candidates(file: &CStr) -> Vec<CString> {
    let name = file.to_bytes();
    if name.is_empty() || name.contains(&b'/') {
        return vec![file.into()];
    }
    let search_path = env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    let directories = search_path.as_bytes().split(|&byte| byte == b':');
    let join = |directory: &[u8]| match directory {
        [] => Some(file.into()),
        _ => CString::new([directory, b"/", name].concat()).ok(),
    };
    directories.filter_map(join).collect()
}

/// The file actions and attributes of one call. Bit `n - 1` of a signal set is signal `n`.
#[derive(Default)]
pub struct SpawnPlan {
    actions: Vec<FileAction>,
    creates_session: bool,
    process_group: Option<pid_t>,
    default_signals: u64,
    signal_mask: Option<u64>,
}

/// What the child reads, and where it writes its error.
struct ChildContext<'a> {
    plan: &'a SpawnPlan,
    paths: &'a [CString],
    argv: StringArray,
    envp: StringArray,
    limit: rlimit64,
    signal_mask: u64,
    error: c_int,
}

impl SpawnPlan {
    /// `None` if only glibc supports an action or an attribute.
    ///
    /// # Safety
    /// Both are initialized, and `actions` outlives the plan.
    pub unsafe fn new(
        actions: Option<&posix_spawn_file_actions_t>,
        attributes: Option<&posix_spawnattr_t>,
    ) -> Option<Self> {
        let mut plan = Self::default();
        // SAFETY: the caller's contract. The getters only write their outputs.
        unsafe {
            if let Some(actions) = actions {
                plan.actions = IS_LAYOUT_KNOWN.then(|| parse_actions(actions))??;
            }
            let Some(attributes) = attributes else {
                return Some(plan);
            };
            let (mut flags, mut process_group) = (0, 0);
            let [mut default_signals, mut signal_mask]: [sigset_t; 2] = mem::zeroed();
            posix_spawnattr_getflags(attributes, &mut flags);
            posix_spawnattr_getpgroup(attributes, &mut process_group);
            posix_spawnattr_getsigdefault(attributes, &mut default_signals);
            posix_spawnattr_getsigmask(attributes, &mut signal_mask);
            let has_flag = |flag: c_int| c_int::from(flags) & flag != 0;
            // The kernel's set is the first 64 bits of glibc's, on these little-endian targets.
            let to_bits = |set: &sigset_t| ptr::from_ref(set).cast::<u64>().read_unaligned();
            plan.creates_session = has_flag(POSIX_SPAWN_SETSID.into());
            plan.process_group = has_flag(POSIX_SPAWN_SETPGROUP).then_some(process_group);
            plan.signal_mask = has_flag(POSIX_SPAWN_SETSIGMASK).then(|| to_bits(&signal_mask));
            if has_flag(POSIX_SPAWN_SETSIGDEF) {
                plan.default_signals = to_bits(&default_signals);
            }
            (!has_flag(!SUPPORTED_FLAGS)).then_some(plan)
        }
    }

    /// Starts the first of `paths` that can be executed, with `limit` on its open files. Returns 0
    /// and sets `pid`, or returns an error number.
    ///
    /// # Safety
    /// `argv` and `envp` are valid for `execve`.
    pub unsafe fn spawn(
        &self,
        paths: &[CString],
        argv: StringArray,
        envp: StringArray,
        limit: rlimit64,
        pid: &mut pid_t,
    ) -> c_int {
        let mut stack = Box::<[u128]>::new_uninit_slice(CHILD_STACK_SIZE / size_of::<u128>());
        let stack_top = stack.as_mut_ptr_range().end.cast();
        let parent_mask = change_signal_mask(SIG_SETMASK, !0);
        let signal_mask = self.signal_mask.unwrap_or(parent_mask);
        let mut context = ChildContext {
            plan: self,
            paths,
            argv,
            envp,
            limit,
            signal_mask,
            error: 0,
        };
        // SAFETY: `CLONE_VFORK` suspends this thread until the child has stopped using `stack` and
        // `context`.
        preserve_errno(|| unsafe {
            *pid = clone(
                run_child,
                stack_top,
                CLONE_VM | CLONE_VFORK | SIGCHLD,
                (&raw mut context).cast(),
            );
            if *pid < 0 {
                context.error = Errno::load().0;
            } else if context.error != 0 {
                real::waitpid()(*pid, ptr::null_mut(), 0);
            }
        });
        change_signal_mask(SIG_SETMASK, parent_mask);
        context.error
    }
}

/// Its result is the exit status.
extern "C" fn run_child(context: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed its context, and is suspended.
    let context = unsafe { &mut *context.cast::<ChildContext<'_>>() };
    // SAFETY: this is the child, and `spawn`'s caller vouches for the pointers.
    let Err(error) = unsafe { exec_child(context) };
    context.error = error.raw_os_error().unwrap_or(ECHILD);
    127
}

/// # Safety
/// Only the child calls this, with all signals blocked.
unsafe fn exec_child(context: &ChildContext<'_>) -> io::Result<!> {
    let plan = context.plan;
    // SAFETY: each pointer is to a live value of at least the size that its call uses.
    unsafe {
        for signal in 1..=64 {
            // The kernel's `sigaction` starts with the handler, and its other fields may be zero.
            let mut action = [0usize; 8];
            let _ = syscall(
                SYS_rt_sigaction,
                [signal, 0, action.as_mut_ptr() as usize, 8],
            );
            let disposition = match signal {
                _ if plan.default_signals & (1 << (signal - 1)) != 0 => SIG_DFL,
                // glibc's two internal signals, which its own child ignores.
                32 | 33 => SIG_IGN,
                _ if action[0] > SIG_IGN => SIG_DFL,
                _ => continue,
            };
            action = [disposition, 0, 0, 0, 0, 0, 0, 0];
            let _ = syscall(SYS_rt_sigaction, [signal, action.as_ptr() as usize, 0, 8]);
        }
        if plan.creates_session {
            syscall(SYS_setsid, [])?;
        }
        if let Some(group) = plan.process_group {
            syscall(SYS_setpgid, [0, group as usize])?;
        }
        for action in &plan.actions {
            match *action {
                FileAction::Close(fd) => _ = syscall(SYS_close, [fd as usize]),
                // POSIX defines this as clearing close-on-exec.
                FileAction::Duplicate([old, new]) if old == new => {
                    _ = syscall(SYS_fcntl, [old as usize, F_SETFD as usize, 0])?
                }
                FileAction::Duplicate([old, new]) => {
                    _ = syscall(SYS_dup3, [old as usize, new as usize, 0])?
                }
                FileAction::ChangeDirectory(path) => _ = syscall(SYS_chdir, [path as usize])?,
            }
        }
        // Last, because an action may name a descriptor above the new limit.
        let limit = &raw const context.limit;
        let _ = syscall(
            SYS_prlimit64,
            [0, RLIMIT_NOFILE as usize, limit as usize, 0],
        );
        change_signal_mask(SIG_SETMASK, context.signal_mask);

        let mut reported_error = ENOENT;
        for path in context.paths {
            let arguments = [
                path.as_ptr() as usize,
                context.argv as usize,
                context.envp as usize,
            ];
            match syscall(SYS_execve, arguments)
                .err()
                .and_then(|error| error.raw_os_error())
                .unwrap_or(ENOENT)
            {
                // As in `execvp`: the search continues, and a denied permission is the error to report.
                error @ (EACCES | ENOENT | ENOTDIR | ESTALE | ENODEV | ETIMEDOUT) => {
                    if reported_error != EACCES {
                        reported_error = error;
                    }
                }
                error => return Err(io::Error::from_raw_os_error(error)),
            }
        }
        Err(io::Error::from_raw_os_error(reported_error))
    }
}
