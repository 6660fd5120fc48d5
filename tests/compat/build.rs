//! Builds `src/unwinding.cpp` as a shared library, which the `modes` program loads.

use std::env;
use std::process::Command;

fn main() {
    let output_path = format!(
        "{}/libunwinding.so",
        env::var("OUT_DIR").expect("set by cargo")
    );
    let status = Command::new("c++")
        .args([
            "-shared",
            "-fPIC",
            "-pthread",
            "-O1",
            "src/unwinding.cpp",
            "-o",
            &output_path,
        ])
        .status()
        .expect("`c++` is installed");
    assert!(status.success(), "`c++` failed on src/unwinding.cpp");
    println!("cargo::rerun-if-changed=src/unwinding.cpp");
    println!("cargo::rustc-env=UNWINDING_LIBRARY={output_path}");
}
