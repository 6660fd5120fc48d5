//! Each crate's modules form layers, and a module imports only from layers below its own.
//!
//! A layer lists modules that do not import each other. `a+b` is one unit, whose modules may. A
//! module that is not listed belongs to its nearest listed ancestor.

mod paths;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use paths::{ItemPath, find_paths, find_root_imports};

/// From the bottom up.
type Layers<'a> = &'a [&'static str];

/// The index of the layer that holds `path`, and its unit there.
fn find_unit(layers: Layers<'_>, path: &[String]) -> Option<(usize, &'static str)> {
    let mut ancestors = (1..=path.len()).rev().map(|len| path[..len].join("::"));
    ancestors.find_map(|module| {
        layers.iter().enumerate().find_map(|(index, layer)| {
            let holds_module = |unit: &&str| unit.split('+').any(|name| name == module);
            Some((index, layer.split(' ').find(holds_module)?))
        })
    })
}

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| match path.extension() {
            None => list_source_files(&path),
            Some(extension) if extension == "rs" => vec![path],
            Some(_) => Vec::new(),
        })
        .collect()
}

fn assert_layered(crate_directory: &str, layers: Layers<'_>) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../{crate_directory}/src"));
    let root_imports = find_root_imports(&fs::read_to_string(root.join("lib.rs")).unwrap());
    let mut violations = BTreeSet::new();
    for file in list_source_files(&root) {
        let name = file.strip_prefix(&root).unwrap().to_str().unwrap();
        if name == "lib.rs" {
            continue;
        }
        let module = name.trim_end_matches(".rs").trim_end_matches("/mod");
        let module: ItemPath = module.split('/').map(String::from).collect();
        let Some((own_layer, own_unit)) = find_unit(layers, &module) else {
            violations.insert(format!("{name} is in no layer"));
            continue;
        };
        for path in find_paths(&fs::read_to_string(&file).unwrap(), &module) {
            let reexport = root_imports
                .iter()
                .find(|(_, name)| path.first() == Some(name));
            let path = reexport.map_or(path, |(target, _)| target.clone());
            if let Some((layer, unit)) = find_unit(layers, &path)
                && unit != own_unit
                && layer >= own_layer
            {
                violations.insert(format!("{name} imports {}", path.join("::")));
            }
        }
    }
    assert!(violations.is_empty(), "{crate_directory}: {violations:#?}");
}

#[test]
fn hook_imports_run_downward() {
    let layers = [
        "support",
        "fault",
        "io process signal sync time",
        "syscall time64",
        "arch startup",
    ];
    assert_layered("hook", &layers);
}

#[test]
fn framework_imports_run_downward() {
    let layers = [
        "refusal timed_out",
        "body tokio",
        "transport",
        "proto::common",
        "proto::upgrade",
        "proto::http1 proto::http2 proto::websocket",
        "proto::session",
        "proto request limiter",
        "response",
        "extract",
        "routing",
        "handler middleware openapi services tower",
        "observe",
        "server",
        "test",
    ];
    assert_layered("framework", &layers);
}

#[test]
fn reactor_imports_run_downward() {
    let layers = [
        "util diagnostics",
        "sync",
        "time io",
        "task+scheduler+metrics",
        "runtime",
        "builder",
    ];
    assert_layered("reactor", &layers);
}

#[test]
fn coroutine_imports_run_downward() {
    let layers = [
        "arch",
        "sys",
        "glibc",
        // The files of these three are ordered too, so that no two import each other.
        "context preempt emulation",
        "context::state context::stack context::cpu_usage context::signal_queue",
        "context::thread_state",
        "context::local context::directory",
        "context::execution",
        "context::overflow",
        "preempt::run_state preempt::registry preempt::monitor_wakeup preempt::unwind_table preempt::thread_status",
        "preempt::carrier preempt::safepoint",
        "preempt::thread_lock",
        "preempt::switch",
        "preempt::section",
        "preempt::os_thread preempt::signal preempt::thread_identity",
        "preempt::interrupt",
        "preempt::monitor",
        "preempt::probe preempt::registration",
        "preempt::handler",
        "preempt::setup",
        "preempt::fiber",
        "emulation::current emulation::scheduler_mask",
        "emulation::target unsupported",
        "coroutine",
    ];
    assert_layered("coroutine", &layers);
}
