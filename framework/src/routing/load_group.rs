//! The load group of a request, within which admission control limits how many compute at once.
//!
//! Each method of each route has its own group, so that cheap requests never queue behind expensive
//! ones. A mounted service or a fallback has routes that the router cannot see, so there the group is
//! a hash of the path, without the segments that look like identifiers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::method_filter::METHODS;

/// Routes are numbered below this, and hashes above. Zero is no group.
const FIRST_HASHED_GROUP: u16 = 1 << 15;
/// One for each standard method, and one for all others.
const GROUPS_PER_ROUTE: usize = METHODS.len() + 1;

pub(super) struct LoadGroups {
    first: u16,
    is_opaque: bool,
}

impl LoadGroups {
    /// The numbers are reused after about 3,000 routes in the process.
    pub(super) fn allocate(is_opaque: bool) -> Self {
        static NEXT_ROUTE: AtomicUsize = AtomicUsize::new(0);
        let max_route_count = usize::from(FIRST_HASHED_GROUP - 1) / GROUPS_PER_ROUTE;
        let route_index = NEXT_ROUTE.fetch_add(1, Relaxed) % max_route_count;
        Self {
            first: (1 + route_index * GROUPS_PER_ROUTE) as u16,
            is_opaque,
        }
    }

    #[inline]
    pub(super) fn select<'a>(
        &self,
        method_index: usize,
        get_path: impl FnOnce() -> &'a str,
    ) -> u16 {
        let group = self.first + method_index.min(METHODS.len()) as u16;
        match self.is_opaque {
            true => hash_path(group, get_path()),
            false => group,
        }
    }
}

#[inline(never)]
fn hash_path(group: u16, path: &str) -> u16 {
    let segments = path.as_bytes().split(|&byte| byte == b'/');
    let bytes = segments
        .filter(|segment| !segment.iter().any(u8::is_ascii_digit))
        .flatten();
    let hash = bytes.fold(u32::from(group), |hash, &byte| {
        (hash.rotate_left(5) ^ u32::from(byte)).wrapping_mul(0x9e37_79b9)
    });
    FIRST_HASHED_GROUP | (hash ^ (hash >> 17)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_identifiers_are_ignored_in_a_mounted_service() {
        let groups = LoadGroups {
            first: 1,
            is_opaque: true,
        };
        let select = |method_index, path| groups.select(method_index, || path);
        assert_eq!(select(0, "/users/7/report"), select(0, "/users/a1f/report"));
        assert_ne!(select(0, "/users/7/report"), select(0, "/users/7"));
        assert_ne!(select(0, "/users/7"), select(2, "/users/7"));
    }
}
