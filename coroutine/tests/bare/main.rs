//! Bare coroutines, with no runtime and no hooks.
#![cfg(native)]

mod control_block;
mod preemption;
mod states;

use std::process::{Command, Output};
use std::{env, thread};
use tambour_coroutine::Coroutine;

/// Runs `body` on a thread and in a coroutine, asserts equal results, and returns the result.
fn assert_matches_thread<T: PartialEq + std::fmt::Debug + Send + 'static>(body: fn() -> T) -> T {
    let expected = thread::spawn(body).join().unwrap();
    assert_eq!(Coroutine::new(body).unwrap().join().unwrap(), expected);
    expected
}

/// Runs `body` in a child process, which executes the calling test again.
fn run_in_subprocess(body: fn()) -> Output {
    const CHILD_VARIABLE: &str = "TAMBOUR_TEST_CHILD";
    if env::var_os(CHILD_VARIABLE).is_some() {
        body();
        std::process::exit(0);
    }
    // A foreign binary needs its emulator again.
    let mut command = Command::new(env::var("TAMBOUR_TEST_RUNNER").unwrap_or("env".into()));
    command.arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", thread::current().name().unwrap()]);
    command.env(CHILD_VARIABLE, "1").output().unwrap()
}
