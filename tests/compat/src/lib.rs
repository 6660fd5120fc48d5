//! The program that is built in each mode and with each allocator, to check that waits share a thread.

use std::collections::HashSet;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{io, thread};
use tambour_hook as _;
use tambour_reactor::Runtime;

const TASK_COUNT: usize = 100;

/// The id of the OS thread. `gettid` would return the task's.
fn get_thread_id() -> i32 {
    let path = std::fs::read_link("/proc/thread-self").expect("/proc is mounted");
    let name = path.file_name().and_then(|name| name.to_str());
    name.and_then(|name| name.parse().ok())
        .expect("the link ends in a thread id")
}

/// Allocates under preemption, then waits on a futex, a timer and a socket. Returns the thread id
/// at the start of each wait.
fn run_task(barrier: &Barrier) -> io::Result<[i32; 3]> {
    let blocks: Vec<Vec<usize>> = (0..2000).map(|size| vec![size; size % 300 + 1]).collect();
    let at_lock = get_thread_id();
    barrier.wait();
    let at_sleep = get_thread_id();
    thread::sleep(Duration::from_millis(200));

    let (mut local, mut remote) = UnixStream::pair()?;
    let at_read = get_thread_id();
    local.set_read_timeout(Some(Duration::from_millis(200)))?;
    assert_eq!(
        local.read(&mut [0]).unwrap_err().kind(),
        io::ErrorKind::WouldBlock
    );
    remote.write_all(b"x")?;
    local.read_exact(&mut [0])?;
    assert!(
        blocks
            .iter()
            .enumerate()
            .all(|(size, block)| block.last() == Some(&size))
    );
    Ok([at_lock, at_sleep, at_read])
}

/// Runs the tasks on one worker and prints whether they parked.
pub fn check_parking() -> io::Result<()> {
    let runtime = Runtime::builder()
        .workers(1)
        .slice(Duration::from_micros(100))
        .build()?;
    let barrier = Arc::new(Barrier::new(TASK_COUNT));
    let spawn_task = |barrier: Arc<Barrier>| runtime.spawn(move || run_task(&barrier));
    let tasks: Vec<_> = (0..TASK_COUNT)
        .map(|_| spawn_task(barrier.clone()))
        .collect();
    let mut threads = HashSet::new();
    for task in tasks {
        threads.extend(task.join().expect("a task panicked")?);
    }
    let behavior = if threads.len() < TASK_COUNT / 2 {
        "parked"
    } else {
        "blocked"
    };
    println!("{TASK_COUNT} tasks {behavior} on {} threads", threads.len());
    Ok(())
}
