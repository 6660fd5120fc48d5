//! `tambour::block_on` and tokio's own facilities.

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, panic, thread};

use tambour::routing::get;
use tambour::{Router, Runtime, Server, block_on};
use tambour_services::{Latch, TEST_TIMEOUT, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};

use crate::support::*;

const SHORT_DELAY: Duration = Duration::from_millis(2);

async fn use_tokio_facilities() {
    sleep(SHORT_DELAY).await;

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let sender = tokio::spawn(async move {
        let mut stream = listener.accept().await.unwrap().0;
        stream.write_u32(42).await.unwrap();
    });
    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    assert_eq!(stream.read_u32().await.unwrap(), 42);
    sender.await.unwrap();

    assert_eq!(tokio::task::spawn_blocking(|| 7).await.unwrap(), 7);
    assert_eq!(tokio::task::block_in_place(|| 8), 8);

    let file = tempfile::NamedTempFile::new().unwrap();
    tokio::fs::write(&file, "contents").await.unwrap();
    let mut command = tokio::process::Command::new("cat");
    let output = command.arg(file.path()).output().await.unwrap();
    assert_eq!(output.stdout, b"contents");

    let mut signals = signal(SignalKind::window_change()).unwrap();
    // SAFETY: the call takes no pointer, and the signal has a handler.
    assert_eq!(unsafe { libc::kill(libc::getpid(), libc::SIGWINCH) }, 0);
    signals.recv().await.unwrap();
}

#[test]
fn tokio_works_in_a_test_a_task_and_a_handler() {
    run_isolated(|| {
        let run = || block_on(use_tokio_facilities());
        run();
        tambour::spawn(run).join().unwrap();
        TestServer::start(Router::new().route("/", get(run))).get("/");
        run();
    });
}

#[test]
fn future_is_polled_by_its_caller_and_need_not_be_send() {
    let task = tambour::spawn(|| {
        let caller = std::rc::Rc::new(thread::current().id());
        block_on(async {
            sleep(SHORT_DELAY).await;
            assert_eq!(thread::current().id(), *caller);
        });
    });
    task.join().unwrap();
}

#[test]
fn only_the_calling_request_is_parked() {
    let barrier = Arc::new(tokio::sync::Barrier::new(100));
    let handler = move || {
        block_on(barrier.wait());
        "released"
    };
    let server = TestServer::start(Router::new().route("/", get(handler)));
    let streams: Vec<_> = (0..100).map(|_| server.start_get("/")).collect();
    for stream in streams {
        assert_response(stream, 200, "released");
    }
}

#[test]
fn spawned_task_outlives_its_request_and_its_server() {
    run_isolated(assert_spawned_task_keeps_running);
}

fn assert_spawned_task_keeps_running() {
    let (input_sender, input_receiver) = tokio::sync::watch::channel(0);
    let (output_sender, output_receiver) = mpsc::channel();
    let handler = move || {
        let (mut input, output) = (input_receiver.clone(), output_sender.clone());
        let forward = async move {
            while input.changed().await.is_ok() {
                sleep(SHORT_DELAY).await;
                output.send(*input.borrow()).unwrap();
            }
        };
        block_on(async { drop(tokio::spawn(forward)) });
    };
    let assert_forwards = |value| {
        input_sender.send(value).unwrap();
        assert_eq!(output_receiver.recv_timeout(TEST_TIMEOUT), Ok(value));
    };
    let server = TestServer::start(Router::new().route("/", get(handler)));
    server.get("/");
    assert_forwards(1);
    drop(server);
    assert_forwards(2);
}

fn count_tokio_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    let is_tokio = |name: &String| name.starts_with("tambour-tokio");
    names.filter(is_tokio).count()
}

#[test]
fn workers_take_over_the_driver_and_drivers_are_reused() {
    run_isolated(|| {
        let get_driver_id = || block_on(async { tokio::runtime::Handle::current().id() });
        let main_driver_id = get_driver_id();
        wait_until("the driver has a thread", || count_tokio_threads() == 1);
        for _ in 0..3 {
            let handler = move || assert_eq!(get_driver_id(), main_driver_id);
            let server = TestServer::start(Router::new().route("/", get(handler)));
            server.get("/");
            wait_until("the driver's thread exits", || count_tokio_threads() == 0);
            block_on(async { sleep(SHORT_DELAY).await });
            drop(server);
            wait_until("the driver has a thread", || count_tokio_threads() == 1);
        }
    });
}

#[test]
fn tokio_context_remains_for_constructors_and_destructors() {
    run_isolated(|| {
        block_on(async {});
        // `sleep` needs the context before `block_on` is entered.
        let run = || block_on(sleep(SHORT_DELAY));
        run();
        tambour::spawn(run).join().unwrap();
        TestServer::start(Router::new().route("/", get(run))).get("/");
    });
}

#[test]
fn blocking_or_computing_tokio_task_does_not_delay_plain_handlers() {
    run_isolated(|| {
        for occupy in [Latch::wait, Latch::spin] {
            let latch = Latch::default();
            let task_latch = latch.clone();
            let handler = move || {
                let latch = task_latch.clone();
                block_on(async { tokio::spawn(async move { occupy(&latch) }).await }).unwrap();
                "finished"
            };
            let app = Router::new().route("/spawn", get(handler));
            let server = TestServer::start(app.route("/", get(|| "plain")));
            let stream = server.start_get("/spawn");
            latch.wait_for_arrivals(1);
            assert_eq!(server.get("/"), "plain");
            latch.open();
            assert_response(stream, 200, "finished");
        }
    });
}

#[test]
fn cancellation_ends_only_a_select_that_waits_for_it() {
    let runtime = Runtime::builder().workers(1).build().unwrap();
    let (started, (sender, receiver)) = (Latch::default(), tokio::sync::oneshot::channel());
    let (task_started, observed) = (started.clone(), Latch::default());
    let task_observed = observed.clone();
    let task = runtime.spawn(move || {
        block_on(async {
            tokio::select! {
                biased;
                () = tambour::wait_for_cancellation() => task_observed.open(),
                () = async { task_started.open(); std::future::pending().await } => {}
            }
        });
        block_on(tambour::wait_for_cancellation());
        block_on(receiver)
    });
    started.wait();
    assert!(!observed.is_open());
    task.cancel();
    wait_until("the task sees its cancellation", || observed.is_open());
    sender.send("output").unwrap();
    assert_eq!(task.join().unwrap(), Ok("output"));
}

#[test]
fn wait_for_cancellation_stays_pending_outside_a_task() {
    block_on(async { timeout(SHORT_DELAY, tambour::wait_for_cancellation()).await }).unwrap_err();
}

#[test]
fn timeout_ends_a_future_that_is_always_ready() {
    let busy_loop = async {
        loop {
            tokio::task::consume_budget().await;
        }
    };
    let task = tambour::spawn(|| block_on(async { timeout(SHORT_DELAY, busy_loop).await }));
    let result: Result<(), _> = task.join_timeout(TEST_TIMEOUT).unwrap().unwrap();
    result.unwrap_err();
}

fn sleep_in_block_on() {
    block_on(async { sleep(SHORT_DELAY).await });
}

#[test]
fn nested_block_on_works() {
    let run = || {
        block_on(async {
            sleep_in_block_on();
            // More operations than one cooperative budget allows.
            block_on(async {
                for _ in 0..1000 {
                    tokio::task::consume_budget().await;
                }
            });
            sleep(SHORT_DELAY).await;
            tokio::task::spawn_blocking(sleep_in_block_on).await
        })
    };
    run().unwrap();
    tambour::spawn(run).join().unwrap().unwrap();
}

#[test]
fn block_on_works_after_a_panic_in_it() {
    panic::catch_unwind(|| block_on(async { panic!("expected") })).unwrap_err();
    sleep_in_block_on();
}

#[test]
fn block_on_in_a_tokio_task_panics_with_advice() {
    let error = block_on(async { tokio::spawn(async { sleep_in_block_on() }).await }).unwrap_err();
    assert!(error.to_string().contains("spawn_blocking"), "{error}");
    sleep_in_block_on();
}

fn serve_and_stop() -> std::io::Result<()> {
    let server = Server::bind("127.0.0.1:0")?.workers(1);
    server.handle().shutdown();
    server.handle_signals(false).serve(Router::new())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn serve_works_under_tokio_main() {
    sleep_in_block_on();
    // The socket belongs to the outer runtime, like a pool that an async `main` creates.
    let socket = Arc::new(tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap());
    socket.connect(socket.local_addr().unwrap()).await.unwrap();
    let server = Server::bind("127.0.0.1:0").unwrap().workers(1);
    let (address, handle) = (server.local_addr().unwrap(), server.handle());
    let handler = move || {
        block_on(socket.send(b"four")).unwrap();
        handle.shutdown();
        block_on(socket.recv(&mut [0; 8])).unwrap().to_string()
    };
    let stream = send_raw(address, "GET / HTTP/1.0\r\n\r\n");
    let app = Router::new().route("/", get(handler));
    server.handle_signals(false).serve(app).unwrap();
    assert_response(stream, 200, "4");
}

#[tokio::test]
async fn serve_on_a_current_thread_runtime_fails_with_advice() {
    let error = serve_and_stop().unwrap_err();
    assert!(error.to_string().contains("spawn_blocking"), "{error}");
    let result = tokio::task::spawn_blocking(serve_and_stop).await;
    result.unwrap().unwrap();
}

#[test]
fn serve_works_inside_block_on() {
    block_on(async { serve_and_stop() }).unwrap();
}
