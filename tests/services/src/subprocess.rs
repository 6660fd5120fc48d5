//! Tests that change process-wide state, such as the global subscriber or a resource limit.

use std::process::{self, Command};
use std::{env, thread};

const CHILD_VARIABLE: &str = "TAMBOUR_TEST_SUBPROCESS";
const SUCCESS_MARKER: &str = "the test's subprocess succeeded";

/// Runs the calling test again in a child process, where this call runs `body` and exits. In the
/// parent it returns the child's standard output followed by its standard error.
///
/// `launcher` is given to `env`, before the test program: variables, then an optional command.
///
/// # Panics
/// If `body` does not return.
pub fn run_in_subprocess(launcher: &[&str], body: impl FnOnce()) -> String {
    if env::var_os(CHILD_VARIABLE).is_some() {
        body();
        println!("{SUCCESS_MARKER}");
        process::exit(0);
    }
    let test_thread = thread::current();
    let output = Command::new("env")
        .args(launcher)
        // A foreign binary needs its emulator again.
        .args(env::var_os("TAMBOUR_TEST_RUNNER"))
        .arg(env::current_exe().expect("the test program's path"))
        .args(["--exact", "--nocapture", "--include-ignored"])
        .arg(test_thread.name().expect("the test's name"))
        .env(CHILD_VARIABLE, "1")
        .output()
        .expect("`env` starts");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let (launcher, status) = (launcher.join(" "), output.status);
    assert!(
        text.contains(SUCCESS_MARKER),
        "the subprocess `{launcher}` failed ({status}):\n{text}"
    );
    text
}

/// [`run_in_subprocess`] once on the default back end and once on the thread back end.
pub fn run_on_both_backends(body: impl Fn()) -> [String; 2] {
    ["--unset=TAMBOUR_BACKEND", "TAMBOUR_BACKEND=threads"]
        .map(|setting| run_in_subprocess(&[setting], &body))
}
