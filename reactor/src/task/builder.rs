//! Spawning a task with a priority, a name or a stack size.

use super::context;
use super::join::{JoinHandle, ScopedJoinHandle};
use super::priority::Priority;
use super::scope::Scope;
use super::spawn::{create_job, create_scoped_job, get_child_options};
use crate::metrics::{MetricsLabel, begin_operation};
use crate::scheduler::core::Core;
use crate::scheduler::job::{JobOptions, SpawnedJob};
use crate::scheduler::{Scheduler, retain_or_default, thread_backend};
use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, PoisonError};

/// Configures a task, as `std::thread::Builder` configures a thread.
///
/// ```
/// # use tambour_reactor as tambour;
/// use tambour::{Priority, task};
///
/// let builder = task::Builder::new().name("reindex").priority(Priority::Low).stack_size(16 << 20);
/// let task = builder.spawn(Priority::current)?;
/// assert_eq!(task.join().unwrap(), Priority::Low);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    name: Option<&'static str>,
    priority: Option<Priority>,
    stack_size: Option<usize>,
}

impl Builder {
    /// A builder for a task with no name, its spawner's priority and its runtime's stack size.
    pub fn new() -> Builder {
        Builder::default()
    }

    /// Names the task in dumps, metrics, profiles and a stack overflow's message, where a request
    /// has its route. Metrics are kept for each name, so it is a constant.
    pub fn name(self, name: &'static str) -> Builder {
        Builder {
            name: Some(name),
            ..self
        }
    }

    /// Sets the priority of the task, and of the tasks that it spawns.
    pub fn priority(self, priority: Priority) -> Builder {
        Builder {
            priority: Some(priority),
            ..self
        }
    }

    /// Gives the task a stack of at least `stack_size` bytes. Above the runtime's own `stack_size`,
    /// a coroutine is created for this task alone, which costs about as much as starting a thread.
    pub fn stack_size(self, stack_size: usize) -> Builder {
        Builder {
            stack_size: Some(stack_size),
            ..self
        }
    }

    /// As [`spawn`](crate::spawn). Fails if a stack of the requested size cannot be created.
    pub fn spawn<F, T>(self, f: F) -> io::Result<JoinHandle<T>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn_on_scheduler(context::get_core().map(Core::scheduler), f)
    }

    /// As [`Scope::spawn`]. Fails if a stack of the requested size cannot be created.
    pub fn spawn_scoped<'scope, F, T>(
        self,
        scope: &'scope Scope<'scope, '_>,
        f: F,
    ) -> io::Result<ScopedJoinHandle<'scope, T>>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let (job, handle) = create_scoped_job(scope, self.get_options(), with_label(self.name, f));
        self.submit(context::get_core().map(Core::scheduler), job)?;
        Ok(handle)
    }

    pub(crate) fn spawn_on_scheduler<T: Send + 'static>(
        self,
        scheduler: Option<&Scheduler>,
        f: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JoinHandle<T>> {
        let (job, handle) = create_job(self.get_options(), with_label(self.name, f));
        self.submit(scheduler, job)?;
        Ok(handle)
    }

    fn get_options(&self) -> JobOptions {
        let inherited = get_child_options();
        JobOptions {
            class: self.priority.map_or(inherited.class, Priority::to_class),
            ..inherited
        }
    }

    fn submit(
        &self,
        scheduler: Option<&Scheduler>,
        mut job: SpawnedJob<'static>,
    ) -> io::Result<()> {
        let work_kind = job.options.get_work_kind();
        let scheduler = retain_or_default(scheduler, &job.options);
        let Some(stack_size) = self
            .stack_size
            .filter(|&size| size > scheduler.config.stack_size)
        else {
            scheduler.submit(job);
            return Ok(());
        };
        let result = if scheduler.config.uses_coroutines {
            scheduler
                .coroutine_pool
                .create_dedicated(scheduler, stack_size)
                .map(|task| {
                    job.options.dedicated_task = Some(task);
                    scheduler.submit(job);
                })
        } else {
            thread_backend::spawn_dedicated_thread(scheduler.choose_core(), job, stack_size)
        };
        result.map_err(|error| {
            scheduler.release(work_kind);
            let message =
                format!("cannot create a task with a `stack_size` of {stack_size} bytes: {error}");
            io::Error::new(error.kind(), message)
        })
    }
}

fn with_label<T>(
    name: Option<&'static str>,
    f: impl FnOnce() -> T + Send,
) -> impl FnOnce() -> T + Send {
    static LABELS: Mutex<BTreeMap<&str, &MetricsLabel>> = Mutex::new(BTreeMap::new());
    let label = name.map(|name| {
        let mut labels = LABELS.lock().unwrap_or_else(PoisonError::into_inner);
        *labels
            .entry(name)
            .or_insert_with(|| Box::leak(Box::new(MetricsLabel::new(name))))
    });
    move || {
        label.map(begin_operation);
        f()
    }
}
