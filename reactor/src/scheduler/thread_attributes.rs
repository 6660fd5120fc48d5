//! What a thread would inherit from the one that builds the runtime. Spares are started by others,
//! such as the monitor, whose own settings they must not keep.

use tambour_coroutine::sys;

pub(crate) struct InheritedAttributes {
    pub(super) signal_mask: u64,
    #[cfg(target_os = "linux")]
    affinity: Option<libc::cpu_set_t>,
    #[cfg(native)]
    scheduling: Option<libc::sched_attr>,
    #[cfg(native)]
    timer_slack_nanos: Option<usize>,
}

impl InheritedAttributes {
    pub(super) fn from_current_thread() -> InheritedAttributes {
        InheritedAttributes {
            signal_mask: sys::change_signal_mask(libc::SIG_BLOCK, 0),
            // SAFETY: zero is an empty set, and its size is passed.
            #[cfg(target_os = "linux")]
            affinity: unsafe {
                let mut set = std::mem::zeroed();
                (libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set) == 0)
                    .then_some(set)
            },
            #[cfg(native)]
            scheduling: sys::read_scheduling_attributes(),
            // SAFETY: the call takes an integer.
            #[cfg(native)]
            timer_slack_nanos: unsafe {
                sys::syscall(libc::SYS_prctl, [libc::PR_GET_TIMERSLACK as usize])
            }
            .ok(),
        }
    }

    /// Applies all but the signal mask. The caller is inside a critical section, so that the hooks
    /// do not take these calls for a job's.
    pub(super) fn apply(&self) {
        #[cfg(target_os = "linux")]
        if let Some(set) = &self.affinity {
            // SAFETY: the set's size is passed.
            unsafe { libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), set) };
        }
        #[cfg(native)]
        {
            // Without the privilege to restore the priority, the monitor's short slice is still reset.
            if !self
                .scheduling
                .is_some_and(|attributes| sys::set_scheduling_attributes(attributes, 0))
                && let Some(attributes) = sys::read_scheduling_attributes()
            {
                sys::set_scheduling_attributes(attributes, 0);
            }
            if let Some(nanos) = self.timer_slack_nanos {
                // SAFETY: the call takes integers.
                let _ = unsafe {
                    sys::syscall(libc::SYS_prctl, [libc::PR_SET_TIMERSLACK as usize, nanos])
                };
            }
        }
    }
}
