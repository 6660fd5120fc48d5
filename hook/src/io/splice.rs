//! `sendfile` and `splice`, which `io::copy` uses. Neither has a flag that makes a socket
//! non-blocking, so each polls first and then transfers no more than is certain to fit.

use super::dispatch::{dispatch_io, hand_off_io};
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{Descriptor, FdKind};
use crate::support::errno::{Errno, Result};
use crate::support::real;
use crate::support::retry::{RetryLoop, WaitResult, resolve_wait};
use libc::{c_int, c_uint, loff_t, off_t};
use tambour_reactor::Interest;

/// How many bytes `output` accepts without waiting once it polls writable. A pipe needs no limit,
/// because it returns a partial count.
fn query_write_capacity(output: Descriptor) -> usize {
    // A socket polls writable when at least a third of its buffer is free.
    let buffer_size = output.query_option::<c_int>(libc::SO_SNDBUF);
    buffer_size.map_or(usize::MAX, |size| size as usize / 4)
}

fn may_wait(descriptor: Descriptor) -> Result<bool> {
    Ok(descriptor.get_kind()? != FdKind::File && !descriptor.is_nonblocking()?)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendfile(
    output_fd: c_int,
    input_fd: c_int,
    offset: *mut off_t,
    length: usize,
) -> isize {
    // SAFETY: forwards the caller's arguments, with at most the caller's `length`.
    run_sendfile(output_fd, length, |length| unsafe {
        real::sendfile()(output_fd, input_fd, offset, length)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendfile64(
    output_fd: c_int,
    input_fd: c_int,
    offset: *mut loff_t,
    length: usize,
) -> isize {
    // SAFETY: forwards the caller's arguments, with at most the caller's `length`.
    run_sendfile(output_fd, length, |length| unsafe {
        real::sendfile64()(output_fd, input_fd, offset, length)
    })
}

fn run_sendfile(fd: c_int, length: usize, send_chunk: impl Fn(usize) -> isize + Copy) -> isize {
    let parking = |call| sendfile_parking(call, length, send_chunk);
    dispatch_io(
        Call::with_fd("sendfile", fd),
        || send_chunk(length),
        parking,
    )
}

fn sendfile_parking(
    call: Call,
    length: usize,
    send_chunk: impl Fn(usize) -> isize,
) -> Result<isize> {
    let output = Descriptor::new(call.fd)?;
    let original = || send_chunk(length);
    if !may_wait(output)? || length == 0 {
        return call_directly(original);
    }
    let is_socket = output.get_kind()?.is_socket();
    let mut retry = RetryLoop::with_descriptor(call, output, Interest::Write);
    let mut total = 0;
    loop {
        let mut chunk_length = 0;
        let result = retry.call_when_ready(|| {
            // A write would consume the error, which the caller's next call must receive.
            if total > 0 && output.has_only_error_pending(Interest::Write) {
                return Ok(0);
            }
            chunk_length = query_write_capacity(output).min(length - total as usize);
            call_directly(|| send_chunk(chunk_length))
        });
        match result {
            Ok(count) => {
                total += count;
                // A short chunk means the end of the input file.
                let is_full_chunk = count > 0 && count as usize == chunk_length;
                if !is_socket || !is_full_chunk || total as usize >= length {
                    return Ok(total);
                }
            }
            Err(_) if total > 0 => return Ok(total),
            error => return resolve_wait(error, Err(Errno::AGAIN), || hand_off_io(call, original)),
        }
        retry.record_progress(true);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn splice(
    input_fd: c_int,
    input_offset: *mut loff_t,
    output_fd: c_int,
    output_offset: *mut loff_t,
    length: usize,
    flags: c_uint,
) -> isize {
    // SAFETY: forwards the caller's arguments, with at most the caller's `length`.
    let splice_chunk = |length| unsafe {
        real::splice()(
            input_fd,
            input_offset,
            output_fd,
            output_offset,
            length,
            flags,
        )
    };
    let original = || splice_chunk(length);
    dispatch_io(Call::with_fd("splice", input_fd), original, |call| {
        let (input, output) = (Descriptor::new(input_fd)?, Descriptor::new(output_fd)?);
        let result = splice_when_ready(call, input, output, flags, length, splice_chunk);
        resolve_wait(result, Err(Errno::AGAIN), || hand_off_io(call, original))
    })
}

fn splice_when_ready(
    call: Call,
    input: Descriptor,
    output: Descriptor,
    flags: c_uint,
    length: usize,
    splice_chunk: impl Fn(usize) -> isize,
) -> WaitResult<isize> {
    let is_pipe = |end: Descriptor| matches!(end.get_kind(), Ok(FdKind::Pipe | FdKind::Fifo));
    if length == 0 || !(is_pipe(input) || is_pipe(output)) {
        return Ok(call_directly(|| splice_chunk(length))?);
    }
    // A pipe does not wait if `SPLICE_F_NONBLOCK` is given or if either end is non-blocking.
    let is_nonblocking = flags & libc::SPLICE_F_NONBLOCK != 0
        || input.is_nonblocking()?
        || output.is_nonblocking()?;
    let will_wait = |end| Ok::<_, Errno>(may_wait(end)? && !(is_nonblocking && is_pipe(end)));
    let (input_waits, output_waits) = (will_wait(input)?, will_wait(output)?);
    let splice_once = || {
        let limit = if output_waits {
            query_write_capacity(output)
        } else {
            length
        };
        call_directly(|| splice_chunk(length.min(limit)))
    };
    let mut input_retry = RetryLoop::with_descriptor(call, input, Interest::Read);
    if input_waits && output_waits {
        input_retry.call_when_ready(|| Ok(()))?;
    }
    match (input_waits, output_waits) {
        (_, true) => {
            RetryLoop::with_descriptor(call, output, Interest::Write).call_when_ready(splice_once)
        }
        (true, false) => input_retry.call_when_ready(splice_once),
        (false, false) => Ok(splice_once()?),
    }
}
