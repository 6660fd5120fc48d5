//! Async drivers, tower layers, axum and tonic on Tambour, against real servers and clients.

mod block_on;
mod drivers;
mod examples;
mod grpc;
mod layers;
mod mounted;
mod observability;
mod support;
mod trailers;
mod upgrades;

#[test]
fn suite_passes_on_thread_backend() {
    // The thread back end has no coroutines to list or to detect.
    let skipped = ["suite_passes_on_thread_backend", "observability::"];
    let mut command = support::create_test_command();
    command.args(skipped.iter().flat_map(|filter| ["--skip", filter]));
    support::assert_succeeds(command.env("TAMBOUR_BACKEND", "threads"));
}
