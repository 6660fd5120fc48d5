//! The tokio runtimes, and what runs each of them.
//!
//! A *driver* is a current-thread tokio runtime: an epoll set, a timer wheel and the queue of
//! `tokio::spawn` tasks. Each worker runs one in a coroutine of its own, whose `epoll_wait` is hooked
//! like any other. So the driver is woken through the worker's poller, which the worker reads only
//! after the handlers that are ready: their commands are all queued when a multiplexed connection's
//! task runs, and one write carries them.
//!
//! A socket, timer or task belongs to its driver permanently, and a pool outlives any server. So a
//! driver is never dropped, and something always runs it:
//!
//! | state | run by | next state |
//! |---|---|---|
//! | unassigned | an OS thread | assigned, when a worker without a driver needs one |
//! | assigned | one worker | unassigned, when that worker's runtime is dropped |
//!
//! The number of drivers is thus the largest number of workers that ever existed at once. A caller
//! on no worker uses the first driver, whichever state that is in.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use tambour_reactor::coroutine::{Label, set_label};
use tambour_reactor::{get_worker_id, spawn_worker_service};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use super::wait_for_cancellation;

/// The label of a driver's coroutine while it runs tokio's tasks.
pub(crate) static SPAWNED_TASK_LABEL: Label = Label("tokio::spawn");

/// The label of a driver's coroutine while it waits for I/O or a timer.
pub(crate) static IDLE_DRIVER_LABEL: Label = Label("tokio (idle)");

pub(super) type Driver = &'static Runtime;

struct Registry {
    first: Option<Driver>,
    by_worker_id: BTreeMap<u32, Driver>,
    unassigned: VecDeque<UnassignedDriver>,
}

struct UnassignedDriver {
    driver: Driver,
    /// Dropping it ends the thread that runs `driver`. `None` until that thread has started.
    stop_sender: Option<oneshot::Sender<()>>,
}

fn lock_registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
        first: None,
        by_worker_id: BTreeMap::new(),
        unassigned: VecDeque::new(),
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the driver of the caller's worker, and starts one if necessary.
#[inline]
pub(super) fn get_driver() -> io::Result<Driver> {
    thread_local! {
        static CACHE: Cell<Option<(u32, Driver)>> = const { Cell::new(None) };
    }
    let Some(worker_id) = get_worker_id() else {
        return lock_registry().get_first_driver();
    };
    match CACHE.get() {
        Some((cached_id, driver)) if cached_id == worker_id => Ok(driver),
        _ => lock_registry()
            .get_worker_driver(worker_id)
            .inspect(|driver| CACHE.set(Some((worker_id, driver)))),
    }
}

impl Registry {
    fn get_first_driver(&mut self) -> io::Result<Driver> {
        let driver = match self.first {
            Some(driver) => driver,
            None => self.create_driver()?,
        };
        self.start_threads()?;
        Ok(driver)
    }

    #[cold]
    fn get_worker_driver(&mut self, worker_id: u32) -> io::Result<Driver> {
        if let Some(driver) = self.by_worker_id.get(&worker_id) {
            return Ok(driver);
        }
        let driver = match self.unassigned.front() {
            Some(unassigned) => unassigned.driver,
            None => self.create_driver()?,
        };
        if !spawn_worker_service(move || run_on_worker(worker_id, driver)) {
            // The caller is a task that has outlived its runtime.
            return self.get_first_driver();
        }
        // tokio lets the service take over as soon as the thread has left `Runtime::block_on`.
        self.unassigned.pop_front();
        self.by_worker_id.insert(worker_id, driver);
        Ok(driver)
    }

    fn create_driver(&mut self) -> io::Result<Driver> {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name("tokio-blocking")
            .on_thread_park(|| set_label(&IDLE_DRIVER_LABEL))
            .on_thread_unpark(|| set_label(&SPAWNED_TASK_LABEL))
            .build()?;
        let driver: Driver = Box::leak(Box::new(runtime));
        self.first.get_or_insert(driver);
        self.add_unassigned(driver);
        super::context::enter_in_every_job();
        Ok(driver)
    }

    fn add_unassigned(&mut self, driver: Driver) {
        self.unassigned.push_back(UnassignedDriver {
            driver,
            stop_sender: None,
        });
    }

    /// Starts a thread for each unassigned driver that has none.
    fn start_threads(&mut self) -> io::Result<()> {
        for unassigned in &mut self.unassigned {
            if unassigned.stop_sender.is_none() {
                let (driver, (stop_sender, stop_receiver)) =
                    (unassigned.driver, oneshot::channel());
                thread::Builder::new()
                    .name("tambour-tokio".into())
                    .spawn(move || driver.block_on(stop_receiver))?;
                unassigned.stop_sender = Some(stop_sender);
            }
        }
        Ok(())
    }
}

fn run_on_worker(worker_id: u32, driver: Driver) {
    set_label(&SPAWNED_TASK_LABEL);
    super::context::leave_ambient_context();
    driver.block_on(wait_for_cancellation());

    let mut registry = lock_registry();
    registry.by_worker_id.remove(&worker_id);
    registry.add_unassigned(driver);
    // At a thread limit, the next `block_on` outside a worker tries again and reports the error.
    let _ = registry.start_threads();
}
