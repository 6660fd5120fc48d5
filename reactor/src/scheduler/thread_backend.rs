//! The back end for processes in which coroutines cannot work: each job runs on an OS thread.
//!
//! The cores, pollers, timers and run queues are the same. A worker that picks a job hands its core
//! to another thread of the pool and runs the job itself, so the kernel does the preempting.

use super::core::Core;
use super::job::{Job, SpawnedJob};
use super::worker::Worker;
use crate::task::context;
use crate::task::job_state::JobState;
use std::sync::OnceLock;
use std::{env, io, thread};
use tambour_coroutine::{Coroutine, CriticalSection, sys};

static HOOK_CHECK: OnceLock<fn() -> Result<(), String>> = OnceLock::new();

/// Registers the hooks' self-check, which runs before the first runtime starts. If it fails, every
/// runtime uses the thread back end, and one line on standard error gives the cause.
pub fn register_hook_check(check: fn() -> Result<(), String>) {
    let _ = HOOK_CHECK.set(check);
}

/// Whether this process uses the thread back end. The first call decides, and reports the reason.
pub(crate) fn is_required() -> io::Result<bool> {
    static IS_REQUIRED: OnceLock<bool> = OnceLock::new();
    if let Some(&is_required) = IS_REQUIRED.get() {
        return Ok(is_required);
    }
    let reason = find_reason()?;
    Ok(*IS_REQUIRED.get_or_init(|| {
        if let Some(reason) = &reason {
            sys::print_diagnostic(format_args!(
                "running handlers on OS threads, not coroutines: {reason}"
            ));
        }
        reason.is_some()
    }))
}

fn find_reason() -> io::Result<Option<String>> {
    let backend = env::var("TAMBOUR_BACKEND").unwrap_or_default();
    match &*backend.trim().to_ascii_lowercase() {
        "threads" | "thread" => return Ok(Some("TAMBOUR_BACKEND asks for them".into())),
        "" | "coroutines" | "coroutine" => {}
        other => {
            let message = format!("TAMBOUR_BACKEND is {other:?}; use `coroutines` or `threads`");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
    }
    if let Some(Err(reason)) = HOOK_CHECK.get().map(|check| check()) {
        return Ok(Some(reason));
    }
    match Coroutine::new(|| ()) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(Some(error.to_string())),
        result => result.map(|_| None),
    }
}

/// Runs `core` until this thread has handed it off and finished one job, or the runtime stops.
pub(super) fn run_worker(core: &Core, section: &mut CriticalSection) {
    let (scheduler, worker) = (core.scheduler(), Worker::new(core, None));
    while let Some(job) = worker.next_runnable(true).and_then(|runnable| runnable.job) {
        // A screening never blocks, and must be possible when no thread can be started.
        if job.get_options().is_screening {
            run_job(core, job, section);
            core.adjust_job_count(-1);
            continue;
        }
        scheduler.thread_pool.hand_off_core(core);
        run_job(core, job, section);
        return scheduler.capacity.adjust_job_count(-1);
    }
}

fn run_job(core: &Core, job: Job, section: &mut CriticalSection) {
    let job_state = JobState::default();
    job_state.begin(&job.get_options());
    context::run_as_thread_job(core, &job_state, || job.run(core, section, |_| false, drop));
}

/// Runs `job`, which was retained, on a new thread with a stack of `stack_size` bytes.
pub(crate) fn spawn_dedicated_thread(
    core: &Core,
    job: SpawnedJob<'static>,
    stack_size: usize,
) -> io::Result<()> {
    let (scheduler, core_index) = (core.scheduler().to_arc(), core.index);
    let main = move || {
        let mut section = CriticalSection::enter();
        run_job(
            &scheduler.cores[core_index],
            Job::Spawned(job),
            &mut section,
        );
    };
    let builder = thread::Builder::new().name("tambour-worker".into());
    builder.stack_size(stack_size).spawn(main).map(drop)
}
