//! Everything that depends on glibc's internals.

pub(crate) mod control_block;
pub(crate) mod loader;
pub(crate) mod setxid;
pub(crate) mod version;
