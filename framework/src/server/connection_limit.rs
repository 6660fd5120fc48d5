//! `max_connections`, and the few connections that are accepted beyond it.
//!
//! A connection that is closed unread tells its client nothing, and may be a health probe. So the
//! server accepts some *excess* connections, on which a protocol only refuses or serves high priority.

const DEFAULT_MAX_CONNECTIONS: u64 = 1_000_000;
const MAX_EXCESS_COUNT: u64 = 1024;

/// A lower limit on open files has no descriptors to spare, so there the kernel's backlog is the
/// better place for further connections.
const MIN_DIVISIBLE_FILE_LIMIT: u64 = 1024;

#[derive(Clone, Copy)]
pub(super) struct ConnectionLimit {
    max_count: usize,
    max_excess_count: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ConnectionKind {
    Regular,
    Excess,
}

impl ConnectionLimit {
    /// Without `max_connections`, it leaves an eighth of the limit on open files, up to 2,048, in
    /// equal parts for excess connections and for the application.
    pub(super) fn new(max_connections: Option<usize>, file_limit: u64) -> Self {
        let max_excess_count = MAX_EXCESS_COUNT.min(file_limit / 16);
        let default_count = match file_limit {
            ..MIN_DIVISIBLE_FILE_LIMIT => DEFAULT_MAX_CONNECTIONS,
            _ => DEFAULT_MAX_CONNECTIONS.min(file_limit - 2 * max_excess_count),
        };
        Self {
            max_count: max_connections.unwrap_or(default_count as usize),
            max_excess_count: max_excess_count as usize,
        }
    }

    /// The kind of a new connection beside `open_count` others; `None` if it must be closed at once.
    pub(super) fn classify_connection(&self, open_count: usize) -> Option<ConnectionKind> {
        match open_count.checked_sub(self.max_count) {
            None => Some(ConnectionKind::Regular),
            Some(excess_count) => {
                (excess_count < self.max_excess_count).then_some(ConnectionKind::Excess)
            }
        }
    }

    /// Whether `open_count` connections exceed `max_connections`.
    pub(super) fn is_exceeded_by(&self, open_count: usize) -> bool {
        open_count > self.max_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_leaves_descriptors_for_excess_connections_and_the_application() {
        for (file_limit, expected) in [
            (64, 1_000_000),
            (1024, 896),
            (65_536, 63_488),
            (u64::MAX, 1_000_000),
        ] {
            assert_eq!(ConnectionLimit::new(None, file_limit).max_count, expected);
        }
        let limit = ConnectionLimit::new(Some(10), 1024);
        let kinds = [9, 10, 73, 74].map(|open_count| limit.classify_connection(open_count));
        let (regular, excess) = (Some(ConnectionKind::Regular), Some(ConnectionKind::Excess));
        assert!(kinds == [regular, excess, excess, None]);
    }
}
