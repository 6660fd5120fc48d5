//! Compiler diagnostics for functions that are not handlers.
//!
//! The samples are type-checked against the library that cargo has already built for this test.
//! Cargo's JSON messages give the paths of that library and of its dependencies.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// A `RUSTC_WRAPPER` that answers cargo's queries and compiles nothing.
const QUERY_ONLY_WRAPPER: &str =
    "#!/bin/sh\ncase \"$*\" in *--emit=*) exit 1;; esac\nexec \"$@\"\n";

/// A cargo command that builds this test with the package selection `selection`.
fn build_cargo_command(selection: &str) -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["test", "--no-run", "--offline", "--test=web", selection])
        .args(cfg!(feature = "dashboard").then_some("--all-features"))
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .arg("--message-format=json")
        .env("CARGO_CACHE_RUSTC_INFO", "0");
    // Cargo sets these for a test. Build scripts watch them, and would run again.
    for (name, _) in std::env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];
        if prefixes
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The rustc arguments that make the crate `tambour` available.
fn find_library_arguments(scratch_directory: &Path) -> Vec<String> {
    // The package selection changes the dependencies' features, and a test is not told its own.
    // Use the workspace's artifacts if they are up to date, and otherwise this package's.
    let wrapper = scratch_directory.join("query-only-rustc");
    fs::write(&wrapper, QUERY_ONLY_WRAPPER).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    let mut output = build_cargo_command("--workspace")
        .env("RUSTC_WRAPPER", wrapper)
        .output()
        .unwrap();
    if !output.status.success() {
        output = build_cargo_command("--package=tambour").output().unwrap();
    }
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let mut arguments = Vec::new();
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
        let message = message.unwrap();
        for file_name in message["filenames"].as_array().into_iter().flatten() {
            let path = PathBuf::from(file_name.as_str().unwrap());
            arguments.push(format!("-Ldependency={}", path.parent().unwrap().display()));
            if message["target"]["name"] == "tambour" {
                arguments.push(format!("--extern=tambour={}", path.display()));
            }
        }
    }
    arguments.sort();
    arguments.dedup();
    arguments
}

/// Type-checks `source`, and returns the compiler's errors.
fn check_source(source: &str, library_arguments: &[String], scratch_directory: &Path) -> String {
    let source_path = scratch_directory.join("sample.rs");
    fs::write(&source_path, source).unwrap();
    let output = Command::new("rustc")
        .args([
            "--edition=2024",
            "--crate-type=lib",
            "--emit=metadata",
            "--out-dir",
        ])
        .args([scratch_directory, &source_path])
        .args(library_arguments)
        .output();
    let errors = String::from_utf8(output.unwrap().stderr).unwrap();
    // rustc prints the whole path if any dependency has a type of the same name.
    errors.replace("std::string::String", "String")
}

#[test]
fn compiler_explains_why_a_function_is_not_a_handler() {
    let scratch_directory = tempfile::tempdir().unwrap();
    let library_arguments = find_library_arguments(scratch_directory.path());
    for (handler, expected_fragments) in [
        (
            "async fn handler() {}",
            &["is not a response", "remove `async`"][..],
        ),
        (
            "fn handler() -> User { User }",
            &["`User` is not a response", "`Json`"],
        ),
        ("fn handler(_: User) {}", &["`User` is not an extractor"]),
        (
            "fn handler(_: String, _: Path<u8>) {}",
            &["`String` is not an extractor", "must be the last"],
        ),
        ("fn handler(_: State<u8>) {}", &["MethodRouter<u8>"]),
        (
            "fn handler(_: Json<User>) {}",
            &["Json<User>", "`Deserialize`"],
        ),
    ] {
        let source = format!(
            "use tambour::{{Router, extract::*, routing::get}};
             struct User;
             {handler}
             pub fn app() -> Router {{ Router::new().route(\"/\", get(handler)) }}"
        );
        let errors = check_source(&source, &library_arguments, scratch_directory.path());
        assert!(
            expected_fragments
                .iter()
                .all(|fragment| errors.contains(fragment)),
            "{handler}\n{errors}"
        );
    }
}
