//! Graceful shutdown from code. Signals are tested in `process` and `exit`.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{mem, thread};

use tambour::middleware::TimeoutLayer;
use tambour::response::IntoResponse;
use tambour::response::sse::{Event, KeepAlive, Sse};
use tambour::{Body, Router, Server, routing};
use tambour_services::{Latch, run_on_both_backends, wait_until};

use crate::app;
use crate::support::{Client, TestServer, format_get, format_post, format_post_head};

#[test]
fn shutdown_closes_idle_connections_and_finishes_requests_in_flight() {
    let (router, latch) = app::create_latched_router();
    let server = TestServer::start(router);
    let mut silent = server.connect();
    let mut idle = server.connect();
    idle.assert_reusable();
    let mut mid_head = server.send("GET / HTTP/1.1\r\n");
    let mut mid_body = server.send(format_post_head("/echo", "Content-Length: 2") + "h");
    let mut busy = server.send(format_get("/latch"));
    latch.wait_for_arrivals(1);

    server.handle.shutdown();
    assert!(server.handle.is_shutting_down());
    idle.assert_closed();
    silent.assert_closed();
    wait_until("connections are refused", || {
        TcpStream::connect(server.address).is_err()
    });

    assert_eq!(
        mid_head
            .send("Host: a\r\n\r\n")
            .assert_final_response(200)
            .text(),
        "hello"
    );
    assert_eq!(mid_body.send("i").assert_final_response(200).text(), "hi");
    latch.open();
    assert_eq!(busy.assert_final_response(200).text(), "released");
    server.join();
}

#[test]
fn a_request_in_the_backlog_is_served() {
    let server = Server::bind("127.0.0.1:0").unwrap();
    let mut client = Client::connect(server.local_addr().unwrap());
    client.send(format_get("/"));
    server.handle().shutdown();
    TestServer::serve(server, app::create_router()).join();
    assert_eq!(client.read_response().expect_ok(), "hello");
}

#[test]
fn a_response_aborted_at_the_timeout_never_looks_complete() {
    let (router, latch) = app::create_latched_router();
    let handler_latch = latch.clone();
    let blocked_stream = move || {
        let latch = handler_latch.clone();
        Body::stream(move |_| {
            latch.wait();
            Ok(())
        })
    };
    let router = router.route("/blocked", routing::get(blocked_stream));
    let server = TestServer::start_with(router, |server| {
        server.shutdown_timeout(Duration::from_millis(50))
    });
    let requests = [
        format_get("/latch"),
        format_get("/blocked"),
        "GET /blocked HTTP/1.0\r\n\r\n".into(),
    ];
    let clients = requests.map(|request| server.send(request));
    latch.wait_for_arrivals(3);
    server.handle.shutdown();
    server.join();
    for mut client in clients {
        let kind = client.try_read_response().unwrap_err().kind();
        assert!(matches!(
            kind,
            ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
        ));
    }
    latch.open();
}

/// Asserts that `serve` is still running once the server has no listener and no connection, and
/// that it returns after `latch` opens.
fn assert_shutdown_waits_for(server: TestServer, latch: &Latch) {
    latch.wait_for_arrivals(1);
    let mut idle = server.connect();
    idle.assert_reusable();
    server.handle.shutdown();
    idle.assert_closed();
    // Longer than `serve` takes to return when it waits for nothing.
    thread::sleep(Duration::from_millis(400));
    assert!(!server.has_returned(), "serve did not wait for the task");
    latch.open();
    server.join();
}

#[test]
fn serve_waits_for_a_spawned_task_without_cancelling_it() {
    run_on_both_backends(|| {
        let (latch, (sender, receiver)) = (Latch::default(), mpsc::channel());
        let task_latch = latch.clone();
        let spawn_task = move || {
            let (latch, sender) = (task_latch.clone(), sender.clone());
            tambour::spawn(move || {
                latch.wait();
                sender.send(tambour::is_cancelled())
            });
        };
        let server =
            TestServer::start(app::create_router().route("/spawn", routing::get(spawn_task)));
        assert_eq!(server.get("/spawn").status, 200);
        assert_shutdown_waits_for(server, &latch);
        assert_eq!(receiver.try_recv(), Ok(false));
    });
}

#[test]
fn serve_waits_for_a_timed_out_handler() {
    run_on_both_backends(|| {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        let slow = routing::get(move || handler_latch.wait())
            .layer(TimeoutLayer::new(Duration::from_millis(300)));
        let server = TestServer::start(app::create_router().route("/slow", slow));
        // On a loaded machine the timeout may expire before the handler starts.
        wait_until("a handler outlasts its timeout", || {
            assert_eq!(server.get("/slow").status, 504);
            latch.get_arrival_count() > 0
        });
        assert_shutdown_waits_for(server, &latch);
    });
}

#[test]
fn shutdown_cancels_and_then_awaits_background_tasks() {
    run_on_both_backends(|| {
        let (server, cleanup) = (Server::bind("127.0.0.1:0").unwrap(), Latch::default());
        let task_cleanup = cleanup.clone();
        let run_until_cancelled = move || {
            while tambour::sleep(Duration::from_secs(600)).is_ok() {}
            task_cleanup.wait();
            tambour::Handle::current().unwrap().workers()
        };
        let before_serve = server.handle().spawn(run_until_cancelled.clone());
        let server = TestServer::serve(server, app::create_router());
        assert!(!server.handle.spawn(tambour::is_cancelled).join().unwrap());
        let during_serve = server.handle.spawn(run_until_cancelled);
        let handle = server.handle.clone();
        handle.shutdown();
        cleanup.wait_for_arrivals(2);
        assert!(handle.spawn(tambour::is_cancelled).join().unwrap());
        thread::sleep(Duration::from_millis(400));
        assert!(!server.has_returned(), "serve did not wait for the tasks");
        cleanup.open();
        server.join();
        assert!(before_serve.is_finished() && during_serve.is_finished());
        // `TestServer` sets one worker, after the first task was spawned.
        assert_eq!(before_serve.join().unwrap(), 1);
        assert!(handle.spawn(|| ()).join().is_err());
    });
}

#[test]
fn a_background_task_of_a_server_that_never_serves_fails_to_join() {
    let server = Server::bind("127.0.0.1:0").unwrap();
    let handle = server.handle();
    let task = handle.spawn(|| ());
    drop(server);
    assert!(task.join().is_err());
}

#[test]
fn a_request_on_a_pooled_connection_just_after_shutdown_is_answered() {
    run_on_both_backends(|| {
        let server = app::start_server();
        let mut pool = [(); 5].map(|()| server.connect());
        pool.iter_mut().for_each(Client::assert_reusable);
        server.handle.shutdown();
        wait_until("connections are refused", || {
            TcpStream::connect(server.address).is_err()
        });
        // In total longer than one idle period: each request extends it for the rest of the pool.
        for mut client in pool {
            thread::sleep(Duration::from_millis(250));
            let response = client
                .send(format_post("/echo", "order"))
                .assert_final_response(200);
            assert_eq!(response.text(), "order");
        }
        server.join();
    });
}

#[test]
fn a_connection_that_is_established_during_shutdown_is_answered() {
    run_on_both_backends(|| {
        for _ in 0..20 {
            let server = app::start_server();
            server.connect().assert_reusable();
            let connect_until_refused = || {
                let mut streams = Vec::new();
                while streams.len() < 100
                    && let Ok(mut stream) = TcpStream::connect(server.address)
                {
                    stream
                        .write_all(format_post("/echo", "order").as_bytes())
                        .unwrap();
                    streams.push(stream);
                    if streams.len() == 20 {
                        server.handle.shutdown();
                    }
                }
                for mut stream in streams {
                    stream
                        .read_exact(&mut [0; 12])
                        .expect("an accepted request is answered");
                }
            };
            thread::scope(|scope| [(); 3].map(|()| drop(scope.spawn(connect_until_refused))));
            server.join();
        }
    });
}

/// Event streams whose sources stay blocked in a channel after one event.
fn create_event_router() -> Router {
    let create_receiver = || {
        let (sender, receiver) = mpsc::channel();
        sender.send(Event::default().data("first")).unwrap();
        mem::forget(sender);
        receiver
    };
    let create_stream =
        move || Sse::new(create_receiver()).keep_alive(KeepAlive::new().interval(Duration::MAX));
    let create_adapted_stream = move || {
        Sse::new(create_receiver().into_iter().fuse())
            .keep_alive(KeepAlive::new().interval(Duration::MAX))
    };
    let create_wrapped_stream =
        move || Body::from_reader(create_stream().into_response().into_body());
    app::create_router()
        .route("/receiver", routing::get(create_stream))
        .route("/iterator", routing::get(create_adapted_stream))
        .route("/wrapped", routing::get(create_wrapped_stream))
}

fn open_event_stream(server: &TestServer, path: &str) -> Client {
    let mut client = server.send(format_get(path));
    assert_eq!(client.read_head().status, 200);
    let mut text = Vec::new();
    while !text.ends_with(b"data: first\n\n") {
        text.extend(client.read_chunk().unwrap());
    }
    client
}

#[test]
fn shutdown_ends_an_event_stream_whose_source_is_blocked() {
    run_on_both_backends(|| {
        let server = TestServer::start_with(create_event_router(), |server| {
            server.shutdown_timeout(Duration::MAX)
        });
        let clients =
            ["/receiver", "/iterator", "/wrapped"].map(|path| open_event_stream(&server, path));
        server.handle.shutdown();
        for mut client in clients {
            assert_eq!(client.read_chunk().unwrap(), b"");
        }
        server.join();
    });
}

#[test]
fn an_event_stream_stops_counting_against_max_coroutines_when_its_client_leaves() {
    run_on_both_backends(|| {
        let server =
            TestServer::start_with(create_event_router(), |server| server.max_coroutines(3));
        for path in ["/receiver", "/iterator"].repeat(5) {
            drop(open_event_stream(&server, path));
            open_event_stream(&server, path).reset();
        }
        assert_eq!(server.get("/").expect_ok(), "hello");
    });
}

#[test]
fn an_event_stream_continues_after_its_client_half_closes() {
    let (sender, receiver) = mpsc::channel();
    let receiver = Arc::new(Mutex::new(Some(receiver)));
    let create_stream = move || Sse::new(receiver.lock().unwrap().take().unwrap());
    let server = TestServer::start(Router::new().route("/", routing::get(create_stream)));
    sender.send(Event::default().data("first")).unwrap();
    let mut client = open_event_stream(&server, "/");
    // The comment tests whether the client still reads.
    assert!(
        client
            .shutdown_write()
            .read_chunk()
            .unwrap()
            .starts_with(b":")
    );
    sender.send(Event::default().data("second")).unwrap();
    assert_eq!(client.read_chunk().unwrap(), b"data: second\n\n");
}
