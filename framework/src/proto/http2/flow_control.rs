//! The windows that bound a connection's buffered uploads, and how its streams share progress.
//!
//! The connection's window should cover every stream's, so that a handler that does not read blocks
//! no other upload, but `max_streams` large windows take too much memory. So a connection starts with
//! room for a few large windows. If it ever has more uploads than that, SETTINGS makes each stream's
//! window small, and the connection's grows by a small window for each further stream.

pub(super) const LARGE_WINDOW_SIZE: u32 = 256 * 1024;
pub(super) const SMALL_WINDOW_SIZE: u32 = 32 * 1024;
pub(super) const MAX_LARGE_WINDOW_COUNT: u32 = 16;
pub(super) const INITIAL_CONNECTION_WINDOW_SIZE: u32 = MAX_LARGE_WINDOW_COUNT * LARGE_WINDOW_SIZE;
const MAX_WINDOW_SIZE: u32 = i32::MAX as u32;

/// A client may serve its streams one after another, so a waiting stream counts a share of the
/// connection's progress as its own. The share is at least the reciprocal of this, so that many
/// streams over a slow link do not need the sum of their minimum rates.
const MAX_PROGRESS_DIVISOR: usize = 16;

/// The connection's window once the streams' are small. The large ones may be full by then.
pub(super) fn get_final_connection_window_size(max_streams: u32) -> u32 {
    SMALL_WINDOW_SIZE
        .saturating_mul(max_streams.saturating_sub(MAX_LARGE_WINDOW_COUNT))
        .saturating_add(INITIAL_CONNECTION_WINDOW_SIZE)
        .min(MAX_WINDOW_SIZE)
}

/// What each of `stream_count` streams may count of the connection's `progress_len` bytes.
pub(super) fn get_progress_share(progress_len: u64, stream_count: usize) -> u64 {
    progress_len.div_ceil(stream_count.clamp(1, MAX_PROGRESS_DIVISOR) as u64)
}
