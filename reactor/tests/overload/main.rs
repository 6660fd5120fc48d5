//! The scheduler under loads far above its capacity, and when resources run short. No hooks are
//! linked, so std's blocking calls are raw system calls here.
#![cfg(native)]

mod limits;
mod loads;
#[path = "../support/mod.rs"]
mod support;
