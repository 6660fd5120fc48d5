//! The client of the response body that the calling coroutine is producing.
//!
//! A producer gets only a `dyn Write`, so one that waits without writing, as an event stream does,
//! finds its client here.

use std::cell::RefCell;
use std::mem::DropGuard;
use std::sync::Arc;

use super::ClientProbe;

thread_local!(static CURRENT_CLIENT: RefCell<Option<Arc<dyn ClientProbe>>> = const { RefCell::new(None) });

/// Makes `probe` the current client until the guard is dropped.
pub(crate) fn set_current_client(probe: Arc<dyn ClientProbe>) -> impl Drop {
    DropGuard::new(CURRENT_CLIENT.replace(Some(probe)), |previous| {
        CURRENT_CLIENT.set(previous)
    })
}

/// `None` if the body is read by anything other than a protocol.
pub(crate) fn get_current_client() -> Option<Arc<dyn ClientProbe>> {
    CURRENT_CLIENT.with_borrow(Clone::clone)
}
