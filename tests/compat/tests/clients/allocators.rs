//! Allocators that take pthread locks and yield, under preemption.

use std::process::Command;

fn assert_program_parks(program: &str) {
    let output = Command::new("timeout")
        .args(["90", program])
        .output()
        .unwrap();
    assert!(output.stdout.starts_with(b"100 tasks parked"), "{output:?}");
}

#[test]
fn jemalloc_can_be_the_global_allocator() {
    assert_program_parks(env!("CARGO_BIN_EXE_with-jemalloc"));
}

#[test]
fn mimalloc_can_be_the_global_allocator() {
    assert_program_parks(env!("CARGO_BIN_EXE_with-mimalloc"));
}
