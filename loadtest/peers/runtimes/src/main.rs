//! Runs the tests named as arguments, or all, on each runtime in turn, on one core, and prints the
//! median CPU time of an operation as a table.

use std::env;
use std::process::Command;

const RUNTIMES: [&str; 4] = ["tambour", "tokio", "may", "threads"];

/// `None` if the runtime cannot do it within the machine's limits, or in a minute.
fn measure(runtime: &str, test: &str) -> Option<f64> {
    let program = env::current_exe()
        .unwrap()
        .with_file_name(format!("on-{runtime}"));
    assert!(
        program.exists(),
        "{} is missing; build with `--bins` first",
        program.display()
    );
    let output = Command::new("timeout")
        .args(["60", "taskset", "-c", "0"])
        .arg(program)
        .arg(test)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stdout).trim().parse().ok()
}

fn main() {
    let selected: Vec<String> = env::args().skip(1).collect();
    println!(
        "| CPU time, ns | {} |\n|---|--:|--:|--:|--:|",
        RUNTIMES.join(" | ")
    );
    for (test, title, _) in runtimes::TESTS
        .into_iter()
        .filter(|test| selected.is_empty() || selected.iter().any(|name| name == test.0))
    {
        let count = if test.ends_with("timers") { 1 } else { 3 };
        let rounds: Vec<_> = (0..count)
            .map(|_| RUNTIMES.map(|runtime| measure(runtime, test)))
            .collect();
        let median = |column: usize| {
            let mut times = rounds
                .iter()
                .map(|round| round[column])
                .collect::<Option<Vec<f64>>>()?;
            times.sort_by(f64::total_cmp);
            Some(format!("{:.0}", times[count / 2]))
        };
        let cells = (0..RUNTIMES.len()).map(|column| median(column).unwrap_or("fails".into()));
        println!("| {title} | {} |", Vec::from_iter(cells).join(" | "));
    }
}
