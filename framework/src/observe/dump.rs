//! Every live coroutine, grouped by state, route and stack.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt;

use tambour_reactor::MonotonicTime;
use tambour_reactor::metrics::{snapshot_tasks, uses_thread_backend};

use super::{Backtrace, NO_ROUTE, TaskSnapshot, WaitTarget};
use crate::coroutine::State;
use crate::timed_out::{TimedOutHandler, list_timed_out_handlers};

/// How many of a group's coroutines get a line each, except with `{:#}`.
const MAX_LISTED_COUNT: usize = 10;

/// Lists every live coroutine of the process: its state, age and route, what it waits on, and its
/// backtrace. It needs no set-up, may be called from anywhere, and stops nothing.
///
/// ```
/// println!("{}", tambour::dump());
/// ```
pub fn dump() -> Dump {
    let mut tasks_by_key: HashMap<_, Vec<TaskSnapshot>> = HashMap::new();
    for mut task in snapshot_tasks(None, |_| true) {
        let frames = std::mem::take(&mut task.frames);
        let key = (task.state, task.asleep_in, task.route, frames);
        tasks_by_key.entry(key).or_default().push(task);
    }
    let taken_at = MonotonicTime::now();
    let mut groups = Vec::new();
    for ((.., frames), mut coroutines) in tasks_by_key {
        coroutines.sort_by_key(|coroutine| (Reverse(coroutine.age), coroutine.id));
        let backtrace = Backtrace::resolve(&frames);
        groups.push(Group {
            coroutines,
            backtrace,
        });
    }
    groups.sort_by_key(|group| (Reverse(group.coroutines.len()), group.coroutines[0].id));
    Dump {
        groups,
        timed_out_handlers: list_timed_out_handlers(),
        taken_at,
    }
}

/// The result of [`dump`]. It displays the ten oldest coroutines of each group, and with `{:#}` all.
#[derive(Clone, Debug)]
pub struct Dump {
    groups: Vec<Group>,
    timed_out_handlers: Vec<TimedOutHandler>,
    taken_at: MonotonicTime,
}

/// Coroutines with the same state, route and stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Group {
    /// At least one, the oldest first.
    pub coroutines: Vec<TaskSnapshot>,
    /// Their stack.
    pub backtrace: Backtrace,
}

impl Dump {
    /// The groups, the largest first.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The handlers that still run after their timeout, the oldest first.
    pub fn timed_out_handlers(&self) -> &[TimedOutHandler] {
        &self.timed_out_handlers
    }

    fn write_timed_out_handlers(
        &self,
        formatter: &mut fmt::Formatter<'_>,
        max_count: usize,
    ) -> fmt::Result {
        let count = self.timed_out_handlers.len();
        if count > 0 {
            writeln!(
                formatter,
                "\nHandlers that timed out and still run: {count}"
            )?;
        }
        for handler in self.timed_out_handlers.iter().take(max_count) {
            let (route, timeout, elapsed) = (
                handler.route,
                handler.timeout,
                handler.timed_out_at.elapsed(),
            );
            write!(
                formatter,
                "  {route}: its timeout of {timeout:?} passed {elapsed:.1?} ago"
            )?;
            match handler.coroutine_id {
                Some(id) => writeln!(formatter, ", coroutine #{id}")?,
                None => writeln!(formatter)?,
            }
        }
        Ok(())
    }
}

/// A state in one word, as in metrics.
pub(super) fn get_state_name(state: State) -> &'static str {
    match state {
        State::Ready => "ready",
        State::Running => "running",
        State::Suspended { preempted: true } => "preempted",
        State::Suspended { preempted: false } => "yielded",
        State::Syscall { .. } => "parked",
        State::Complete => "complete",
        State::Error => "panicked",
    }
}

/// A state in full: `parked in recv`.
fn describe_state(coroutine: &TaskSnapshot) -> String {
    match (coroutine.state, coroutine.asleep_in) {
        (_, Some(number)) => format!("asleep in system call {number} on a thread of its own"),
        (State::Syscall { call }, _) if !call.is_empty() => format!("parked in {call}"),
        (state, _) => get_state_name(state).to_owned(),
    }
}

fn format_count(count: usize) -> String {
    format!("{count} coroutine{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Dump {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total_count = self.groups.iter().map(|group| group.coroutines.len()).sum();
        writeln!(formatter, "{}", format_count(total_count))?;
        if uses_thread_backend() {
            writeln!(
                formatter,
                "Handlers run on OS threads here, which a debugger can list."
            )?;
        }
        let max_count = if formatter.alternate() {
            usize::MAX
        } else {
            MAX_LISTED_COUNT
        };
        self.write_timed_out_handlers(formatter, max_count)?;
        for Group {
            coroutines,
            backtrace,
        } in &self.groups
        {
            let (count, first) = (format_count(coroutines.len()), &coroutines[0]);
            writeln!(
                formatter,
                "\n{count} {}, {}",
                describe_state(first),
                first.route.unwrap_or(NO_ROUTE)
            )?;
            for coroutine in coroutines.iter().take(max_count) {
                write!(formatter, "  #{}: age {:.1?}", coroutine.id, coroutine.age)?;
                if let Some(waiting_since) = coroutine.waiting_since {
                    write!(
                        formatter,
                        ", waiting {:.1?}",
                        (self.taken_at - waiting_since).min(coroutine.age)
                    )?;
                }
                if coroutine.on != WaitTarget::None {
                    write!(formatter, " on {}", coroutine.on)?;
                }
                match &coroutine.account {
                    Some(account) => writeln!(formatter, "; {account}")?,
                    None => writeln!(formatter)?,
                }
            }
            if coroutines.len() > max_count {
                writeln!(formatter, "  and {} more", coroutines.len() - max_count)?;
            }
            if backtrace.frames().next().is_none() {
                writeln!(formatter, "    (no backtrace: it did not run in time)")?;
            }
            write!(formatter, "{backtrace}")?;
        }
        Ok(())
    }
}
