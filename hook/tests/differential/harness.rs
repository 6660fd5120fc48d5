//! Runs a test body on an OS thread and in a coroutine, and provides helpers for the bodies.

use std::collections::HashSet;
use std::fmt::Debug;
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;
use tambour_reactor::{Handle, JoinHandle, Runtime};

/// How long a test waits before it reports a hang.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
/// Longer than the hooks' `VERIFY_DELAY`, so that a wait goes through both of its phases.
pub const DELAY: Duration = Duration::from_millis(25);
/// The shortest wait for a socket timeout of [`DELAY`], which the kernel may end one tick early.
pub const MIN_SOCKET_DELAY: Duration = Duration::from_millis(14);

pub trait TestOutput: PartialEq + Debug + Send + 'static {}
impl<T: PartialEq + Debug + Send + 'static> TestOutput for T {}
pub trait TestBody<T>: Fn() -> T + Copy + Send + 'static {}
impl<T, F: Fn() -> T + Copy + Send + 'static> TestBody<T> for F {}

pub fn create_runtime(worker_count: usize) -> Runtime {
    Runtime::builder().workers(worker_count).build().unwrap()
}

pub fn join_task<T: Send + 'static>(task: JoinHandle<T>) -> T {
    match task.join_timeout(TEST_TIMEOUT) {
        Ok(result) => result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => panic!("the coroutine did not finish within {TEST_TIMEOUT:?}"),
    }
}

/// Runs `body` on one worker, concurrently with a sampler task. Returns the thread id of each of the
/// sampler's iterations, followed by the thread id at which `body` started.
fn run_with_sampler<T: TestOutput>(expected: &T, body: impl TestBody<T>) -> Vec<i32> {
    let runtime = create_runtime(1);
    let (result, thread_ids) = join_task(runtime.spawn(move || {
        let done = Arc::new(AtomicBool::new(false));
        let sampler = tambour_reactor::spawn({
            let done = done.clone();
            move || {
                let mut thread_ids = Vec::new();
                while !done.load(SeqCst) {
                    thread_ids.push(tambour_reactor::coroutine::sys::gettid());
                    sleep_ms(1);
                }
                thread_ids
            }
        });
        let initial_thread_id = tambour_reactor::coroutine::sys::gettid();
        let result = body();
        done.store(true, SeqCst);
        (
            result,
            [sampler.join().unwrap(), vec![initial_thread_id]].concat(),
        )
    }));
    assert_eq!(&result, expected, "in a coroutine");
    thread_ids
}

fn assert_result_on_thread<T: TestOutput>(expected: &T, body: impl TestBody<T>) {
    assert_eq!(
        &thread::spawn(body).join().unwrap(),
        expected,
        "on a thread"
    );
}

/// The body must park: another coroutine runs concurrently, on the same thread.
pub fn assert_parks<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    assert_result_on_thread(&expected, body);
    // On a loaded machine the monitor occasionally hands off. A call that blocks always causes that.
    let has_parked = (0..20).any(|_| {
        let thread_ids = run_with_sampler(&expected, body);
        thread_ids.len() > 2 && thread_ids.iter().collect::<HashSet<_>>().len() == 1
    });
    assert!(has_parked, "the body blocked the worker's thread");
}

/// The body may keep its thread, but another coroutine must run meanwhile.
pub fn assert_runs_concurrently<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    assert_result_on_thread(&expected, body);
    let has_overlapped = (0..20).any(|_| run_with_sampler(&expected, body).len() > 2);
    assert!(has_overlapped, "no other coroutine ran during the body");
}

/// For a body that need not wait.
pub fn assert_matches_thread<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    assert_result_on_thread(&expected, body);
    run_with_sampler(&expected, body);
}

/// For races: runs on several workers with frequent preemption.
pub fn assert_matches_under_preemption<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    assert_result_on_thread(&expected, body);
    let builder = Runtime::builder()
        .workers(3)
        .slice(Duration::from_micros(100));
    assert_eq!(
        join_task(builder.build().unwrap().spawn(body)),
        expected,
        "in coroutines"
    );
}

/// A thread or a coroutine, whichever the caller is.
pub enum TaskHandle<T> {
    Thread(thread::JoinHandle<T>),
    Coroutine(JoinHandle<T>),
}

impl<T: Send + 'static> TaskHandle<T> {
    pub fn join(self) -> T {
        match self {
            Self::Thread(thread) => thread.join().unwrap(),
            Self::Coroutine(task) => task.join().unwrap(),
        }
    }
}

pub fn spawn<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> TaskHandle<T> {
    match Handle::current() {
        Some(runtime) => TaskHandle::Coroutine(runtime.spawn(f)),
        None => TaskHandle::Thread(thread::spawn(f)),
    }
}

/// Runs `f` once the caller has had time to block.
pub fn spawn_delayed<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> TaskHandle<T> {
    spawn(|| {
        thread::sleep(DELAY);
        f()
    })
}

/// Runs `count` copies of `f` at once.
pub fn spawn_many<T: Send + 'static>(
    count: usize,
    f: impl FnOnce() -> T + Clone + Send + 'static,
) -> Vec<TaskHandle<T>> {
    (0..count).map(|_| spawn(f.clone())).collect()
}

pub fn sleep_ms(millis: u64) {
    thread::sleep(Duration::from_millis(millis));
}

/// Computes until `duration` has passed.
pub fn burn_cpu(duration: Duration) {
    let start = std::time::Instant::now();
    while start.elapsed() < duration {
        (0..100).for_each(|round| _ = std::hint::black_box(round));
    }
}

/// A libc result: the count, or `errno`.
pub type CallResult = Result<i64, i32>;

pub fn check_status(status: impl TryInto<i64, Error: Debug>) -> CallResult {
    match status.try_into().unwrap() {
        -1 => Err(io::Error::last_os_error().raw_os_error().unwrap()),
        count => Ok(count),
    }
}

pub fn to_errno<T>(result: io::Result<T>) -> Result<T, i32> {
    result.map_err(|error| error.raw_os_error().unwrap())
}

/// One `recv`, as text.
pub fn recv_text(socket: &impl AsRawFd, length: usize, flags: i32) -> Result<String, i32> {
    let mut bytes = vec![0u8; length];
    let count = check_status(unsafe {
        libc::recv(socket.as_raw_fd(), bytes.as_mut_ptr().cast(), length, flags)
    })?;
    Ok(String::from_utf8_lossy(&bytes[..count as usize]).into_owned())
}

/// One `read`, as text.
pub fn read_text(from: &impl AsRawFd) -> Result<String, i32> {
    let mut bytes = [0u8; 64];
    let count = check_status(unsafe {
        libc::read(from.as_raw_fd(), bytes.as_mut_ptr().cast(), bytes.len())
    })?;
    Ok(String::from_utf8_lossy(&bytes[..count as usize]).into_owned())
}

/// One `write`.
pub fn write_bytes(to: &impl AsRawFd, bytes: impl AsRef<[u8]>) -> CallResult {
    let bytes = bytes.as_ref();
    check_status(unsafe { libc::write(to.as_raw_fd(), bytes.as_ptr().cast(), bytes.len()) })
}

pub fn ok_text(text: &str) -> Result<String, i32> {
    Ok(text.to_owned())
}

/// A byte sequence in which a lost, repeated or reordered chunk is detectable.
pub fn create_pattern(length: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

pub fn set_option<T>(socket: &impl AsRawFd, name: i32, value: T) {
    let (value, length) = ((&raw const value).cast(), size_of::<T>() as u32);
    check_status(unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value, length)
    })
    .unwrap();
}

pub fn create_socket() -> TcpStream {
    unsafe {
        TcpStream::from_raw_fd(libc::socket(
            libc::AF_INET,
            libc::SOCK_STREAM | libc::SOCK_CLOEXEC,
            0,
        ))
    }
}

pub fn bind_listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").unwrap()
}

/// Both ends of a connection, with buffers small enough to fill quickly.
pub fn create_tcp_pair() -> (TcpStream, TcpStream) {
    let listener = bind_listener();
    set_option(&listener, libc::SO_RCVBUF, 96 << 10);
    let local = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let remote = listener.accept().unwrap().0;
    for end in [&local, &remote] {
        end.set_nodelay(true).unwrap();
        set_option(end, libc::SO_SNDBUF, 96 << 10);
    }
    (local, remote)
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    check_status(unsafe { libc::fcntl(fd, libc::F_GETFL) }).unwrap() as i32 & libc::O_NONBLOCK != 0
}

/// Sets `O_NONBLOCK` by a raw system call, as `rustix` or another process would.
pub fn set_nonblocking_by_raw_syscall(fd: RawFd, on: bool) {
    let on = i32::from(on);
    check_status(unsafe { libc::syscall(libc::SYS_ioctl, fd, libc::FIONBIO, &on) }).unwrap();
}

/// The value that `clock` will have after `time`.
pub fn add_to_clock(clock: libc::clockid_t, time: Duration) -> libc::timespec {
    let mut now = to_timespec(Duration::ZERO);
    unsafe { libc::clock_gettime(clock, &mut now) };
    to_timespec(Duration::new(now.tv_sec as u64, now.tv_nsec as u32) + time)
}

pub fn to_timespec(time: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos() as _,
    }
}

/// Runs `f`, and checks that it did not return before `min_duration` had passed.
pub fn assert_min_duration<T>(min_duration: Duration, f: impl FnOnce() -> T) -> T {
    let start = std::time::Instant::now();
    let result = f();
    assert!(
        start.elapsed() >= min_duration,
        "returned after {:?}",
        start.elapsed()
    );
    result
}

/// A C object at a fixed address, for tasks to share. It is leaked.
pub struct SharedObject<T>(*mut T);
unsafe impl<T> Send for SharedObject<T> {}
impl<T> Copy for SharedObject<T> {}
impl<T> Clone for SharedObject<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> SharedObject<T> {
    pub fn zeroed() -> Self {
        Self(Box::into_raw(Box::new(unsafe { std::mem::zeroed() })))
    }

    pub fn from_pointer(pointer: *mut T) -> Self {
        Self(pointer)
    }

    pub fn get(self) -> *mut T {
        self.0
    }
}
