//! Short runs of the soak and the burst.

use std::process::Command;

fn run_program(allocator: &str, arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_tambour-stress"))
        .env("ALLOCATOR", allocator)
        .args(arguments)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_soak_gives_correct_results_and_whole_lines_under_each_allocator() {
    for (allocator, seed) in [("system", "1"), ("mimalloc", "2"), ("jemalloc", "3")] {
        let output_text = run_program(allocator, &["soak", "2", seed]);
        assert!(output_text.lines().count() > 48);
        for line in output_text.lines() {
            assert!(
                line.split_once(' ')
                    .is_some_and(|(first, second)| first == second),
                "interleaved line: {line}"
            );
        }
    }
}

#[test]
fn a_burst_parks_at_once_and_then_retires() {
    let report = run_program("system", &["burst", "5000"]);
    assert!(
        report.contains("5000 parked") && report.contains("retired"),
        "{report}"
    );
}
