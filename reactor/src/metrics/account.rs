//! Where the time of one request or task went.

use super::WaitTarget;
use std::fmt;
use std::time::Duration;

/// Wait causes beyond this many are added up as `other`.
const MAX_CAUSE_COUNT: usize = 6;

/// A reason for waiting: a call, and what it waits on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WaitCause {
    /// The call's name, such as `recv`.
    pub call: &'static str,
    /// The peer, descriptor or lock.
    pub on: WaitTarget,
}

/// Where the time of one request or spawned task went.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// Time on a worker. That includes system calls, and any sleep in one that no hook sees.
    pub cpu: Duration,
    /// Time in blocking calls.
    pub parked: Duration,
    /// Time in which it could have run, and waited for a worker.
    pub queued: Duration,
    /// How often it resumed after a wait, a yield or a preemption.
    pub resumes: u64,
    /// How often it was preempted.
    pub preemptions: u64,
    pub(super) causes: CauseTable,
}

#[derive(Clone, Debug, Default)]
pub(super) struct CauseTable {
    len: usize,
    entries: [(WaitCause, Duration); MAX_CAUSE_COUNT + 1],
}

impl CauseTable {
    pub(super) fn clear(&mut self) {
        self.len = 0;
    }

    pub(super) fn add_time(&mut self, cause: WaitCause, time: Duration) {
        let existing_index = self.entries[..self.len]
            .iter()
            .position(|entry| entry.0 == cause);
        let index = existing_index.unwrap_or(self.len.min(MAX_CAUSE_COUNT));
        if index == self.len {
            let other = WaitCause {
                call: "other",
                on: WaitTarget::None,
            };
            self.entries[index] = (
                if index < MAX_CAUSE_COUNT {
                    cause
                } else {
                    other
                },
                Duration::ZERO,
            );
            self.len += 1;
        }
        self.entries[index].1 += time;
    }
}

impl Account {
    /// [`parked`](Self::parked) by cause, in order of first use. Past six, the rest are `other`.
    pub fn parked_by_cause(&self) -> &[(WaitCause, Duration)] {
        &self.causes.entries[..self.causes.len]
    }
}

impl fmt::Display for WaitCause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.on {
            WaitTarget::None => formatter.write_str(self.call),
            on => write!(formatter, "{} on {on}", self.call),
        }
    }
}

impl fmt::Display for Account {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Account {
            cpu,
            queued,
            parked,
            resumes,
            preemptions,
            ..
        } = self;
        write!(
            formatter,
            "cpu {cpu:.1?}, queued {queued:.1?}, parked {parked:.1?}"
        )?;
        for (cause, time) in self.parked_by_cause() {
            write!(formatter, " [{cause}: {time:.1?}]")?;
        }
        write!(formatter, ", resumes {resumes}, preemptions {preemptions}")
    }
}
