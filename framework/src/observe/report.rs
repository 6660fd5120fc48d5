//! The detectors' findings and reports.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::{Backtrace, NO_ROUTE, Stall, WaitCause};
use crate::coroutine::State;

/// How many frames a report's one line names.
const MAX_FRAME_COUNT: usize = 8;

/// A fault that a detector found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// One wait has exceeded [`parked_after`](super::ObserverBuilder::parked_after).
    Parked {
        /// The call, and what it waits on.
        cause: WaitCause,
        /// How long it has lasted.
        time: Duration,
    },
    /// It is runnable, and has not run for [`starved_after`](super::ObserverBuilder::starved_after).
    NeverResumed {
        /// How long it has been runnable.
        time: Duration,
    },
    /// It has computed for [`hog_after`](super::ObserverBuilder::hog_after) without waiting once.
    Hog {
        /// Its time on a worker since it last waited.
        time: Duration,
    },
    /// It blocked its thread, so the worker moved to a spare one.
    HandOff {
        /// The worker's index.
        worker: usize,
        /// The reason.
        why: Stall,
    },
    /// It made an illegal state transition, which is a bug in its scheduler.
    IllegalChange {
        /// The state it left.
        from: State,
        /// The state it entered.
        to: State,
    },
}

/// A [`Finding`], with its coroutine. It displays as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// What was found.
    pub finding: Finding,
    /// When it was found.
    pub at: SystemTime,
    /// The coroutine's id, as in a dump.
    pub coroutine: u64,
    /// The route that it served.
    pub route: Option<&'static str>,
    /// Its stack, if it ran in time to walk it.
    pub backtrace: Backtrace,
    /// How many findings of this kind and route were suppressed since the last report.
    pub suppressed: u64,
}

impl fmt::Display for Finding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Parked { cause, time } => {
                write!(formatter, "has been parked for {time:.1?} in {cause}")
            }
            Self::NeverResumed { time } => {
                write!(
                    formatter,
                    "has been able to run for {time:.1?} and was not resumed"
                )
            }
            Self::Hog { time } => write!(formatter, "has computed for {time:.1?} without waiting"),
            Self::HandOff { worker, why } => {
                write!(formatter, "made worker {worker} move to a spare thread: ")?;
                match why {
                    Stall::Call(call) => {
                        write!(formatter, "it called {call}, which no poller can wait for")
                    }
                    Stall::Asleep => {
                        formatter.write_str("it slept in the kernel where no hook saw it")
                    }
                    Stall::Unpreemptible => {
                        formatter.write_str("it kept running in code that cannot be preempted")
                    }
                }
            }
            Self::IllegalChange { from, to } => {
                write!(formatter, "went from {from:?} to {to:?}, which is illegal")
            }
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let route = self.route.unwrap_or(NO_ROUTE);
        write!(
            formatter,
            "{route}: coroutine #{} {}",
            self.coroutine, self.finding
        )?;
        if self.suppressed > 0 {
            write!(
                formatter,
                " (and {} more since the last report)",
                self.suppressed
            )?;
        }
        for (index, frame) in self
            .backtrace
            .get_summary_frames()
            .iter()
            .take(MAX_FRAME_COUNT)
            .enumerate()
        {
            write!(
                formatter,
                "{} {frame}",
                if index == 0 { "; in" } else { ", from" }
            )?;
        }
        Ok(())
    }
}
