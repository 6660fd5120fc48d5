//! What the reactor's test programs share.
#![allow(dead_code, reason = "each test program uses a part")]

use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tambour_reactor::{
    Interest, MonotonicTime, NextAction, Priority, QueueOptions, Runtime, SchedulingClass, Session,
    Socket, Wait, is_screening, register_session, wake_waiters,
};
use tambour_services::{Latch, TEST_TIMEOUT};

pub const MS: Duration = Duration::from_millis(1);
pub const WAIT_FOR_INPUT: NextAction = NextAction::Wait(Interest::Read, MonotonicTime::NEVER);

/// `with_clones!(a, b => expression)` is a closure that owns clones of `a` and `b`.
macro_rules! with_clones {
    ($($name:ident),+ => $body:expr) => {{
        $(let $name = $name.clone();)+
        move || $body
    }};
}
pub(crate) use with_clones;

pub fn start_runtime(workers: usize) -> Runtime {
    Runtime::builder().workers(workers).build().unwrap()
}

pub fn gettid() -> i32 {
    // SAFETY: no preconditions. Old glibcs have no function for it.
    unsafe { libc::syscall(libc::SYS_gettid) as i32 }
}

pub fn park_for(duration: Duration) {
    Wait::new("sleep")
        .until(MonotonicTime::now() + duration)
        .sleep();
}

/// Waiting for a [`Latch`] in the wait table, which its own `wait` needs the hooks for.
pub trait ParkingLatch {
    fn park(&self);
    fn open_and_wake(&self);
}

impl ParkingLatch for Latch {
    fn park(&self) {
        while !self.is_open() {
            Wait::new("latch").wait_on_key(self.get_address(), 1, || !self.is_open());
        }
    }

    fn open_and_wake(&self) {
        self.open();
        wake_waiters(self.get_address(), 1, usize::MAX);
    }
}

struct ClosureSession<F>(SchedulingClass, F);

impl<F: FnMut(&Socket) -> NextAction + Send + 'static> Session for ClosureSession<F> {
    fn run(&mut self, socket: &Socket) -> NextAction {
        self.1(socket)
    }

    fn scheduling_class(&self) -> SchedulingClass {
        self.0
    }
}

/// Serves `socket`, which is non-blocking, with `run`.
pub fn register_closure(
    runtime: &tambour_reactor::Handle,
    socket: impl Into<OwnedFd>,
    (class, deadline): (SchedulingClass, MonotonicTime),
    run: impl FnMut(&Socket) -> NextAction + Send + 'static,
) {
    register_session(
        runtime,
        socket.into(),
        Box::new(ClosureSession(class, run)),
        deadline,
    )
    .unwrap();
}

/// Returns the client's end of a new connection that `run` serves.
pub fn connect(
    runtime: &Runtime,
    scheduling: (SchedulingClass, MonotonicTime),
    run: impl FnMut(&Socket) -> NextAction + Send + 'static,
) -> UnixStream {
    let (client, server) = UnixStream::pair().unwrap();
    server.set_nonblocking(true).unwrap();
    client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    register_closure(runtime, server, scheduling, run);
    client
}

/// A connection whose session calls `serve` for each byte that arrives.
pub fn connect_per_byte(
    runtime: &Runtime,
    mut serve: impl FnMut(&Socket, u8) + Send + 'static,
) -> UnixStream {
    connect(
        runtime,
        (SchedulingClass::Normal, MonotonicTime::NEVER),
        move |socket| {
            let mut bytes = [0; 64];
            match socket.try_read(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => return NextAction::Close,
                Ok(len) => bytes[..len].iter().for_each(|&byte| serve(socket, byte)),
            }
            WAIT_FOR_INPUT
        },
    )
}

pub fn write_byte(socket: &Socket, byte: u8) {
    while (socket.try_write(&[byte])).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        socket
            .wait_until_ready(Interest::Write, MonotonicTime::NEVER)
            .unwrap();
    }
}

pub fn read_byte(mut client: impl Read) -> Option<u8> {
    let mut byte = [0];
    (client.read(&mut byte).unwrap() == 1).then_some(byte[0])
}

pub fn exchange_byte(mut client: &UnixStream, byte: u8) -> Option<u8> {
    client.write_all(&[byte]).unwrap();
    read_byte(client)
}

/// The reply to a request that was still queued at its deadline.
pub const REFUSED: u8 = 255;

/// A connection that is served as an HTTP server would: each byte is a request for the route that
/// `options` describes, and `handler` returns the reply.
pub fn connect_screened(
    runtime: &Runtime,
    options: QueueOptions,
    mut handler: impl FnMut() -> u8 + Send + 'static,
) -> UnixStream {
    let mut has_request = false;
    connect(
        runtime,
        (SchedulingClass::Screened, MonotonicTime::NEVER),
        move |socket| {
            match socket.try_read(&mut [0; 8]) {
                Ok(0) => return NextAction::Close,
                result => has_request |= result.is_ok(),
            }
            if has_request && is_screening() && MonotonicTime::now() < options.deadline {
                return NextAction::Enqueue(options);
            }
            if std::mem::take(&mut has_request) {
                write_byte(socket, if is_screening() { REFUSED } else { handler() });
            }
            WAIT_FOR_INPUT
        },
    )
}

pub fn get_queue_options(priority: Priority, flow: usize) -> QueueOptions {
    QueueOptions {
        priority,
        flow,
        ..QueueOptions::default()
    }
}
