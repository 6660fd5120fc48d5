//! The `TAMBOUR_DISABLE` environment variable.

use std::env;

/// Whether `TAMBOUR_DISABLE` lists `feature`, which forces the fallback for machines without it.
pub(crate) fn is_disabled(feature: &str) -> bool {
    env::var("TAMBOUR_DISABLE").is_ok_and(|list| {
        list.split([',', ' '])
            .any(|item| item.eq_ignore_ascii_case(feature))
    })
}
