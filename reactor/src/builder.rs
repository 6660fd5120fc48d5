//! A runtime's settings.

use crate::metrics::MetricsRegistry;
use crate::runtime::Runtime;
use crate::scheduler::config::Settings;
use crate::util::runtime_id::RuntimeId;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};
use tambour_coroutine::Listener;

/// Configures a [`Runtime`].
#[derive(Clone, Default)]
#[must_use]
pub struct Builder(Settings);

impl Runtime {
    /// The default settings, to change before building.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// How many cores to run, from 1 to 4,096. Default: as many as the CPU affinity and the cgroup
    /// quota allow.
    pub fn workers(mut self, workers: usize) -> Builder {
        self.0.workers = Some(workers);
        self
    }

    /// How long a coroutine may keep the CPU before it is preempted, from 20 µs to an hour.
    /// Default: 1 ms.
    pub fn slice(mut self, slice: Duration) -> Builder {
        self.0.slice = slice;
        self
    }

    /// Each coroutine's stack in bytes, at least 64 KiB. Only what is touched takes memory.
    /// Default: 2 MiB.
    pub fn stack_size(mut self, stack_size: usize) -> Builder {
        self.0.stack_size = stack_size;
        self
    }

    /// With this many coroutines at work, new requests wait for one to end. Spawned tasks count but
    /// never wait, since a request may depend on them, and up to 64 requests of high priority may
    /// run above it. Default: 100,000, or fewer if their stacks would fill half of the address
    /// space, as on 32 bits.
    pub fn max_coroutines(mut self, max_coroutines: usize) -> Builder {
        self.0.max_coroutines = Some(max_coroutines);
        self
    }

    /// Adds a listener, which sees every change of state of this runtime's coroutines.
    pub fn listener(mut self, listener: impl Listener) -> Builder {
        self.0.listeners.push(Arc::new(listener));
        self
    }

    /// Records the metrics of this runtime in `observer`, in place of any earlier one.
    pub fn observer(mut self, observer: &impl AsRef<MetricsRegistry>) -> Builder {
        self.0.metrics = Some(observer.as_ref().clone());
        self
    }

    /// Starts the runtime.
    pub fn build(self) -> io::Result<Runtime> {
        Runtime::start(self.0)
    }
}

/// As [`Builder::build`], with an `id` that its owner has already given out.
pub fn build_runtime_with_id(mut builder: Builder, id: RuntimeId) -> io::Result<Runtime> {
    builder.0.id = Some(id);
    builder.build()
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("workers", &self.0.workers)
            .field("slice", &self.0.slice)
            .field("stack_size", &self.0.stack_size)
            .field("max_coroutines", &self.0.max_coroutines)
            .finish_non_exhaustive()
    }
}
