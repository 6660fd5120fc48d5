//! The entry point of the I/O hooks, which adds fault injection and `abort_io_on_cancel` to
//! [`Call::dispatch`].

use crate::support::abort::run_abortable;
use crate::support::call::Call;
use crate::support::descriptor::Descriptor;
use crate::support::errno::{Errno, Result, Status};
use tambour_reactor::{can_park, is_cancelled, is_io_abortable, run_uninterrupted};

/// As [`Call::dispatch`], but applies the active fault rules before `parking`. An OS thread inside
/// `abort_io_on_cancel` also runs `parking`, whose waits cancellation can wake.
#[inline(always)]
pub fn dispatch_io<T: Status>(
    call: Call,
    original: impl FnOnce() -> T,
    parking: impl FnOnce(Call) -> Result<T>,
) -> T {
    if !can_park() && !is_io_abortable() {
        return run_uninterrupted(original);
    }
    call.run_parking(|call| {
        #[cfg(feature = "faults")]
        crate::fault::apply_faults(call)?;
        parking(call)
    })
}

/// As [`Call::hand_off`], for a call that waits until `call.fd` is ready.
#[cold]
pub fn hand_off_io<T: Status>(call: Call, original: impl FnOnce() -> T) -> Result<T> {
    match run_abortable([call.fd], || call.hand_off(original)) {
        // A call that sleeps during the reset fails with `EPIPE`, and leaves `ECONNRESET` pending.
        Err(errno @ Errno(libc::EPIPE)) if is_io_abortable() && is_cancelled() => {
            match Descriptor::new(call.fd)?.query_option(libc::SO_ERROR) {
                Ok(pending_code @ 1..) => Err(Errno(pending_code)),
                _ => Err(errno),
            }
        }
        result => result,
    }
}
