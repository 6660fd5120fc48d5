//! Unchanged third-party clients, each making many concurrent calls on one worker.

use std::collections::HashSet;
use std::sync::Arc;
use tambour_hook as _;
use tambour_reactor::{JoinHandle, Runtime};
use tambour_services::TEST_TIMEOUT;

#[cfg(all(feature = "jemalloc", feature = "mimalloc"))]
mod allocators;
mod c_library;
mod cancellation;
mod concurrency;
mod databases;
mod foreign;
#[cfg(target_arch = "x86_64")] // other architectures name the calls differently
mod system_calls;
mod web;

/// How many calls are in flight together.
const CALL_COUNT: usize = 48;

fn create_runtime() -> Runtime {
    Runtime::builder().workers(1).build().unwrap()
}

fn join_task<T: Send + 'static>(task: JoinHandle<T>) -> T {
    match task.join_timeout(TEST_TIMEOUT) {
        Ok(result) => result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => panic!("the task did not finish within {TEST_TIMEOUT:?}"),
    }
}

/// Runs [`CALL_COUNT`] copies of `call` on one worker, and `control` on this thread. Each test blocks
/// its calls until all are in flight, so a call that does not park would need its own thread.
/// Each call must return its own index.
fn assert_calls_share_threads(
    call: impl Fn(usize) -> usize + Send + Sync + 'static,
    control: impl FnOnce(),
) {
    let (runtime, call) = (create_runtime(), Arc::new(call));
    let spawn_call = |index| {
        let call = call.clone();
        runtime.spawn(move || (tambour_reactor::coroutine::sys::gettid(), call(index)))
    };
    let tasks: Vec<_> = (0..CALL_COUNT).map(spawn_call).collect();
    control();
    let (threads, results): (HashSet<_>, Vec<_>) = tasks.into_iter().map(join_task).unzip();
    assert_eq!(results, Vec::from_iter(0..CALL_COUNT));
    assert!(
        threads.len() < CALL_COUNT / 2,
        "the calls took {} threads",
        threads.len()
    );
}
