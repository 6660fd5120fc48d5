//! A runtime's settings, and their validation.

use super::thread_attributes::InheritedAttributes;
use super::thread_backend;
use crate::metrics::{MetricsRegistry, RuntimeMetrics};
use crate::util::runtime_id::RuntimeId;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};
use tambour_coroutine::{DEFAULT_SLICE, DEFAULT_STACK_SIZE, Listener};

const MAX_WORKERS: usize = 4096;
const VALID_SLICES: RangeInclusive<Duration> =
    Duration::from_micros(20)..=Duration::from_secs(3600);
const MIN_STACK_SIZE: usize = 64 << 10;
const DEFAULT_MAX_COROUTINES: usize = 100_000;

/// The settings as the user gave them.
#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) id: Option<RuntimeId>,
    pub(crate) workers: Option<usize>,
    pub(crate) slice: Duration,
    pub(crate) stack_size: usize,
    pub(crate) max_coroutines: Option<usize>,
    pub(crate) listeners: Vec<Arc<dyn Listener>>,
    pub(crate) metrics: Option<MetricsRegistry>,
}

/// Validated settings, with the defaults filled in.
pub(crate) struct Config {
    pub(crate) id: RuntimeId,
    pub(crate) workers: usize,
    pub(crate) slice: Duration,
    pub(crate) stack_size: usize,
    pub(crate) max_coroutines: usize,
    /// `false` on the thread back end.
    pub(crate) uses_coroutines: bool,
    pub(crate) thread_attributes: InheritedAttributes,
    pub(crate) listeners: Vec<Arc<dyn Listener>>,
    pub(crate) metrics: Option<RuntimeMetrics>,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            id: None,
            workers: None,
            slice: DEFAULT_SLICE,
            stack_size: DEFAULT_STACK_SIZE,
            max_coroutines: None,
            listeners: Vec::new(),
            metrics: None,
        }
    }
}

impl Settings {
    pub(super) fn into_config(self) -> io::Result<Config> {
        let Settings {
            slice, stack_size, ..
        } = self;
        let count_cpus = || thread::available_parallelism().map_or(1, usize::from);
        let workers = self.workers.unwrap_or_else(count_cpus);
        require(
            (1..=MAX_WORKERS).contains(&workers),
            format_args!("`workers` is {workers}; use 1 to {MAX_WORKERS}"),
        )?;
        require(
            VALID_SLICES.contains(&slice),
            format_args!("`slice` is {slice:?}; use 20 µs to an hour"),
        )?;
        require(
            stack_size >= MIN_STACK_SIZE,
            format_args!("`stack_size` is {stack_size} bytes; use at least {MIN_STACK_SIZE}"),
        )?;
        let stacks_in_half_the_address_space = (1 << (usize::BITS - 1)) / stack_size;
        let default_max = stacks_in_half_the_address_space.clamp(1, DEFAULT_MAX_COROUTINES);
        let max_coroutines = self.max_coroutines.unwrap_or(default_max);
        require(
            max_coroutines != 0,
            format_args!("`max_coroutines` is 0; use at least 1"),
        )?;
        Ok(Config {
            id: self.id.unwrap_or_else(RuntimeId::generate),
            workers,
            slice,
            stack_size,
            max_coroutines,
            uses_coroutines: !thread_backend::is_required()?,
            thread_attributes: InheritedAttributes::from_current_thread(),
            listeners: self.listeners,
            metrics: self
                .metrics
                .map(|registry| registry.attach_runtime(workers)),
        })
    }
}

fn require(condition: bool, message: fmt::Arguments<'_>) -> io::Result<()> {
    match condition {
        true => Ok(()),
        false => Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            message.to_string(),
        )),
    }
}
