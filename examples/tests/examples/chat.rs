use std::process::Command;

use crate::process::{ExampleProcess, get_example_command};

#[test]
fn two_chromium_tabs_chat() {
    let chat = ExampleProcess::start(&mut get_example_command("chat"));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/examples/chat.py");
    let status = Command::new("/usr/bin/python3")
        .args([script, &chat.url])
        .status();
    assert!(status.unwrap().success());
}
