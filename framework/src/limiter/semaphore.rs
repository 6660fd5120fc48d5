//! The public counting semaphore: a fixed limiter with an unbounded queue.

use std::mem;
use std::sync::Arc;

use tambour_reactor::Cancelled;

use super::Limiter;

/// Limits how many callers use a resource at once, such as the memory of a password hash.
///
/// Waiters are served in order of arrival. A wait parks only its own task, ends when that task is
/// cancelled, and also works on an OS thread.
///
/// ```
/// use tambour::{Cancelled, Semaphore};
///
/// static RENDERERS: Semaphore = Semaphore::new(4);
///
/// fn render() -> Result<&'static str, Cancelled> {
///     let _permit = RENDERERS.acquire()?;
///     Ok("at most four of these run at once")
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::get(render);
/// # assert!(render().is_ok());
/// ```
#[derive(Debug)]
pub struct Semaphore(Limiter);

/// A permit of a [`Semaphore`], which is released when this is dropped.
#[derive(Debug)]
#[must_use = "the permit is released when this is dropped"]
pub struct SemaphorePermit<'a>(&'a Semaphore);

/// As [`SemaphorePermit`], but it can move into a task or a response body.
#[derive(Debug)]
#[must_use = "the permit is released when this is dropped"]
pub struct OwnedSemaphorePermit(Arc<Semaphore>);

impl Semaphore {
    /// A semaphore with `permit_count` permits.
    pub const fn new(permit_count: usize) -> Self {
        Self(Limiter::new_fixed("semaphore", permit_count))
    }

    /// Waits for a permit.
    ///
    /// # Errors
    /// If the calling task is cancelled, before the call or during it.
    pub fn acquire(&self) -> Result<SemaphorePermit<'_>, Cancelled> {
        match self.0.acquire_permit(usize::MAX, || None) {
            Ok(_) => Ok(SemaphorePermit(self)),
            Err(_) => Err(Cancelled),
        }
    }

    /// As [`acquire`](Self::acquire), for a permit that keeps the semaphore alive.
    pub fn acquire_owned(self: Arc<Self>) -> Result<OwnedSemaphorePermit, Cancelled> {
        mem::forget(self.acquire()?);
        Ok(OwnedSemaphorePermit(self))
    }

    /// Takes a permit if one is free, without waiting.
    pub fn try_acquire(&self) -> Option<SemaphorePermit<'_>> {
        self.0.try_acquire_permit().map(|_| SemaphorePermit(self))
    }

    /// How many permits are free.
    pub fn available_permits(&self) -> usize {
        self.0.count_free_permits()
    }
}

impl Drop for SemaphorePermit<'_> {
    fn drop(&mut self) {
        self.0.0.release_permit(None);
    }
}

impl Drop for OwnedSemaphorePermit {
    fn drop(&mut self) {
        self.0.0.release_permit(None);
    }
}
