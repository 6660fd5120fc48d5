//! `TimeoutLayer`, on coroutines and on the thread back end.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tambour::extract::{Path, Request};
use tambour::http::StatusCode;
use tambour::middleware::{ConcurrencyLimitLayer, Next, RequestIdLayer, TimeoutLayer, from_fn};
use tambour::observe::Observer;
use tambour::routing::{get, post};
use tambour::{Body, Cancelled, Router, Server, is_cancelled};
use tambour_services::{Latch, TEST_TIMEOUT, run_on_both_backends, wait_for_value, wait_until};

use crate::wire::{TestServer, read_response};

const TIMEOUT: Duration = Duration::from_millis(20);
const TIMED_OUT: &str = "504 No answer within 20ms";

fn count_timed_out_handlers() -> usize {
    tambour::dump().timed_out_handlers().len()
}

/// Repeats `send_request`, which must time out, until its handler has reached `latch`. On a loaded
/// machine a request can time out first, and then its handler never starts.
fn time_out_at_latch(latch: &Latch, send_request: impl Fn() -> String) {
    let (arrival_count, handler_count) = (latch.get_arrival_count(), count_timed_out_handlers());
    wait_until("a handler starts", || {
        assert_eq!(send_request(), TIMED_OUT);
        wait_for_value("the handler starts or is skipped", || {
            let has_ended = count_timed_out_handlers() == handler_count;
            let has_started = latch.get_arrival_count() > arrival_count;
            (has_started || has_ended).then_some(has_started)
        })
    });
}

fn create_open_latch() -> Latch {
    let latch = Latch::default();
    latch.open();
    latch
}

/// A connection to a server that echoes each line once `latch` is open.
fn connect_to_echo_server(latch: &Latch) -> BufReader<TcpStream> {
    let (listener, latch) = (TcpListener::bind("127.0.0.1:0").unwrap(), latch.clone());
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    thread::spawn(move || {
        let (stream, _) = listener.accept().unwrap();
        for line in BufReader::new(&stream).lines() {
            latch.wait();
            writeln!(&stream, "{}", line.unwrap()).unwrap();
        }
    });
    BufReader::new(stream)
}

fn echo_line(connection: &mut BufReader<TcpStream>, text: &str) -> String {
    writeln!(connection.get_mut(), "{text}").unwrap();
    connection.lines().next().unwrap().unwrap()
}

#[test]
fn a_handler_in_time_answers_as_usual() {
    let echo =
        |Path(n): Path<usize>, body: Body| io::read_to_string(body).map(|text| text.repeat(6 / n));
    let server = TestServer::start(
        Router::new()
            .route("/{n}", post(echo))
            .layer(TimeoutLayer::new(TEST_TIMEOUT)),
    );
    let long = "x".repeat(100_000);
    assert_eq!(read_response(server.send("POST /3", &[], "ab")), "200 abab");
    assert!(read_response(server.send("POST /6", &[], &long)) == format!("200 {long}"));
    assert!(read_response(server.send("POST /0", &[], "ab")).starts_with("500"));
}

#[test]
fn the_earliest_of_nested_timeouts_answers_and_cancels_the_handler() {
    run_on_both_backends(|| {
        let (started, (sender, results)) = (create_open_latch(), mpsc::channel());
        let latch = started.clone();
        let handler = move || {
            latch.wait();
            sender.send(crate::read_until_cancelled()).unwrap()
        };
        let (short, long) = (
            TimeoutLayer::new(TIMEOUT),
            TimeoutLayer::new(TEST_TIMEOUT * 2),
        );
        let server = TestServer::start(
            Router::new()
                .route("/alone", get(handler.clone()).layer(short))
                .route("/outer", get(handler.clone()).layer((short, long)))
                .route("/inner", get(handler).layer((long, short))),
        );
        for path in ["/alone", "/outer", "/inner"] {
            time_out_at_latch(&started, || server.get(path));
            assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(true));
            wait_until("the handler ends", || count_timed_out_handlers() == 0);
        }
    });
}

#[test]
fn the_answer_passes_through_outer_layers_while_the_handler_computes_or_waits() {
    run_on_both_backends(|| {
        for block in [Latch::spin, Latch::wait] {
            let (latch, (sender, results)) = (Latch::default(), mpsc::channel());
            let shared_latch = latch.clone();
            let handler = move || {
                block(&shared_latch);
                sender.send(is_cancelled()).unwrap();
            };
            let layers = (RequestIdLayer::new(), TimeoutLayer::new(TIMEOUT));
            let server = TestServer::start(Router::new().route("/", get(handler)).layer(layers));
            time_out_at_latch(&latch, || {
                let start = Instant::now();
                let text = io::read_to_string(server.send("GET /", &[("x-request-id", "abc")], ""))
                    .unwrap();
                assert!(
                    text.contains("x-request-id: abc") && start.elapsed() >= TIMEOUT,
                    "{text}"
                );
                format!("{} {}", &text[9..12], text.lines().last().unwrap())
            });
            latch.open();
            assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(true));
            wait_until("the handler ends", || count_timed_out_handlers() == 0);
        }
    });
}

#[test]
fn the_status_can_be_chosen() {
    let layer = TimeoutLayer::with_status_code(StatusCode::SERVICE_UNAVAILABLE, TIMEOUT);
    let client = crate::route_client("/", get(|| tambour::sleep(TEST_TIMEOUT)).layer(layer));
    crate::assert_error(client.get("/"), 503, &["No answer within 20ms"]);
}

#[test]
fn a_timeout_ends_a_body_read_a_scoped_task_and_a_stream_producer() {
    run_on_both_backends(|| {
        let (started, (sender, results)) = (create_open_latch(), mpsc::channel());
        let latch = started.clone();
        let handler = move |upload: Body| {
            let producer_sender = sender.clone();
            let stream = Body::stream(move |_| {
                producer_sender
                    .send(tambour::sleep(TEST_TIMEOUT).is_err())
                    .unwrap();
                // The reader's wait must end without the producer.
                thread::sleep(TEST_TIMEOUT * 2);
                Ok(())
            });
            latch.wait();
            tambour::scope(|scope| {
                for mut body in [upload, stream] {
                    let sender = &sender;
                    scope.spawn(move || {
                        let error = body.read_to_end(&mut Vec::new()).unwrap_err();
                        sender.send(Cancelled::is_cause_of(&error)).unwrap();
                    });
                }
            });
        };
        let server = TestServer::start(
            Router::new()
                .route("/", post(handler))
                .layer(TimeoutLayer::new(TIMEOUT)),
        );
        let request =
            "POST / HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: 9\r\n\r\nhalf";
        // The connections stay open, or the body read could see their end first.
        let streams = Mutex::new(Vec::new());
        time_out_at_latch(&started, || {
            let stream = server.send_raw(request);
            streams.lock().unwrap().push(stream.try_clone().unwrap());
            read_response(stream)
        });
        assert_eq!(
            [(); 3].map(|()| results.recv_timeout(TEST_TIMEOUT)),
            [Ok(true); 3]
        );
    });
}

#[test]
fn a_streamed_response_outlasts_the_timeout() {
    let stream = || {
        Body::stream(|output| {
            tambour::sleep(TIMEOUT * 3)?;
            output.write_all(b"complete")
        })
    };
    let client = crate::route_client("/", get(stream).layer(TimeoutLayer::new(TIMEOUT)));
    let response = wait_for_value("the handler returns in time", || {
        Some(client.get("/").send()).filter(|response| response.status() == 200)
    });
    assert_eq!(response.text(), "complete");
}

#[test]
fn the_next_user_of_a_shared_socket_reads_its_own_reply() {
    run_on_both_backends(|| {
        let latch = Latch::default();
        let connection = Arc::new(Mutex::new(connect_to_echo_server(&latch)));
        let handler =
            move |Path(text): Path<String>| echo_line(&mut connection.lock().unwrap(), &text);
        let server = TestServer::start(
            Router::new()
                .route(
                    "/short/{text}",
                    get(handler.clone()).layer(TimeoutLayer::new(TIMEOUT)),
                )
                .route(
                    "/long/{text}",
                    get(handler).layer(TimeoutLayer::new(TEST_TIMEOUT)),
                ),
        );
        time_out_at_latch(&latch, || server.get("/short/first"));
        let second = server.send("GET /long/second", &[], "");
        latch.open();
        assert_eq!(read_response(second), "200 second");
    });
}

#[test]
fn an_initializer_that_does_io_finishes_after_a_timeout() {
    static LATCH: OnceLock<Latch> = OnceLock::new();
    static VALUE: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        echo_line(&mut connect_to_echo_server(LATCH.wait()), "initialized")
    });
    run_on_both_backends(|| {
        let latch = LATCH.get_or_init(Latch::default);
        let app = Router::new()
            .route("/", get(|| VALUE.as_str()))
            .layer(TimeoutLayer::new(TIMEOUT));
        let server = TestServer::start(app);
        time_out_at_latch(latch, || server.get("/"));
        latch.open();
        assert_eq!(*VALUE, "initialized");
    });
}

#[test]
fn a_request_that_times_out_in_a_queue_never_starts() {
    static START_COUNT: AtomicUsize = AtomicUsize::new(0);
    run_on_both_backends(|| {
        let (latch, limit) = (Latch::default(), ConcurrencyLimitLayer::new(1).queue(1));
        let shared_latch = latch.clone();
        let count_start = || START_COUNT.fetch_add(1, SeqCst).to_string();
        let server = TestServer::start(
            Router::new()
                .route(
                    "/hold",
                    get(move || shared_latch.wait()).layer(limit.clone()),
                )
                .route(
                    "/short",
                    get(count_start).layer((TimeoutLayer::new(TIMEOUT), limit.clone())),
                )
                .route("/long", get(count_start).layer(limit)),
        );
        let holder = server.send("GET /hold", &[], "");
        latch.wait_for_arrivals(1);
        // The second request would be refused if the first were still in the queue.
        for _ in 0..2 {
            assert_eq!(server.get("/short"), TIMED_OUT);
            wait_until("the request leaves the queue", || {
                count_timed_out_handlers() == 0
            });
        }
        latch.open();
        assert_eq!(read_response(holder), "200 ");
        assert_eq!(server.get("/long"), "200 0");
    });
}

#[test]
fn a_timed_out_handler_keeps_its_permit_whatever_the_order_of_layers() {
    run_on_both_backends(|| {
        let (short, long) = (TimeoutLayer::new(TIMEOUT), TimeoutLayer::new(TEST_TIMEOUT));
        let rebuild_response = from_fn(|request: Request, next: Next| {
            (next.run(request).status(), "No answer within 20ms")
        });
        for order in 0..3 {
            let (latch, limit) = (Latch::default(), ConcurrencyLimitLayer::new(1));
            let shared_latch = latch.clone();
            let handler = get(move || shared_latch.wait());
            let handler = match order {
                0 => handler.layer((short, limit.clone())),
                1 => handler.layer((limit.clone(), short)),
                _ => handler.layer((limit.clone(), long, rebuild_response.clone(), short)),
            };
            let server = TestServer::start(
                Router::new()
                    .route("/", handler)
                    .route("/other", get(|| "ok").layer(limit)),
            );
            time_out_at_latch(&latch, || {
                wait_until("the permit is free", || server.get("/other") == "200 ok");
                server.get("/")
            });
            assert!(server.get("/other").starts_with("503"), "order {order}");
            latch.open();
            wait_until("the permit is released", || {
                server.get("/other") == "200 ok"
            });
            wait_until("the handler ends", || count_timed_out_handlers() == 0);
        }
    });
}

#[test]
fn timed_out_handlers_count_against_max_coroutines_and_appear_in_metrics_and_dumps() {
    const MAX_COROUTINES: usize = 4;
    run_on_both_backends(|| {
        let (latch, observer) = (Latch::default(), Observer::new().unwrap());
        let shared_latch = latch.clone();
        let handler = get(move || shared_latch.wait()).layer(TimeoutLayer::new(TIMEOUT));
        let configure = |server: Server| server.observer(&observer).max_coroutines(MAX_COROUTINES);
        let server = TestServer::start_with(Router::new().route("/slow/{id}", handler), configure);
        time_out_at_latch(&latch, || server.get("/slow/1"));

        let (metrics, dump) = (observer.metrics(), tambour::dump());
        assert!(
            metrics.contains("\ntambour_timed_out_handlers 1\n"),
            "{metrics}"
        );
        assert!(
            dump.to_string()
                .contains("/slow/{id}: its timeout of 20ms passed"),
            "{dump}"
        );
        let mut coroutines = dump.groups().iter().flat_map(|group| &group.coroutines);
        let coroutine = coroutines.find(|coroutine| {
            coroutine.route == Some("/slow/{id}")
                && Some(coroutine.id) == dump.timed_out_handlers()[0].coroutine_id
        });
        assert_eq!(
            coroutine.is_some(),
            !dump.to_string().contains("OS threads"),
            "{dump}"
        );

        // Without the limit, each of these would leave a handler running.
        let streams = Vec::from_iter((0..MAX_COROUTINES * 4).map(|_| {
            thread::sleep(TIMEOUT * 2);
            server.send("GET /slow/2", &[], "")
        }));
        assert!(latch.get_arrival_count() <= MAX_COROUTINES);
        latch.open();
        streams.into_iter().map(read_response).for_each(drop);
        wait_until("the gauge is zero", || {
            observer.totals().timed_out_handlers == 0
        });
        assert!(observer.totals().handler_timeouts > 0);
    });
}

#[test]
fn a_pipelined_reply_is_sent_while_the_next_handler_computes_or_waits() {
    for block in [Latch::spin, Latch::wait] {
        let latch = Latch::default();
        let shared_latch = latch.clone();
        let app = Router::new()
            .route("/first", get(|| "first\n"))
            .route("/second", get(move || block(&shared_latch)))
            .layer(TimeoutLayer::new(TEST_TIMEOUT * 2));
        let server = TestServer::start(app);
        let stream = server.send_raw(
            "GET /first HTTP/1.1\r\nhost: test\r\n\r\nGET /second HTTP/1.1\r\nhost: test\r\n\r\n",
        );
        assert!(
            BufReader::new(stream)
                .lines()
                .any(|line| line.unwrap() == "first")
        );
        latch.open();
    }
}

#[test]
fn a_handler_that_returns_its_cancellation_answers_503() {
    let direct = get(|| Err::<(), _>(Cancelled));
    let converted = get(|| Err::<(), _>(io::Error::from(Cancelled)));
    for handler in [direct, converted] {
        crate::assert_error(
            crate::route_client("/", handler).get("/"),
            503,
            &["cancelled"],
        );
    }
}

#[cfg(feature = "ws")]
#[test]
fn a_cancelled_sender_does_not_close_a_slow_websocket() {
    use tambour::extract::ws::WebSocketUpgrade;
    const MESSAGE_LEN: usize = 32 << 20;
    let (started, (sender, results)) = (create_open_latch(), mpsc::channel());
    let latch = started.clone();
    let handler = move |upgrade: WebSocketUpgrade| {
        let (latch, sender) = (latch.clone(), sender.clone());
        upgrade.on_upgrade(move |socket| {
            let task = tambour::spawn(move || {
                let _ = tambour::sleep(TEST_TIMEOUT);
                latch.wait();
                socket.send(vec![0u8; MESSAGE_LEN]).is_ok()
            });
            task.cancel();
            sender.send(task.join().unwrap()).unwrap();
        })
    };
    let server = TestServer::start(Router::new().route("/", get(handler)));
    let stream = server.send_raw(
        "GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: websocket\r\n\
         sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
    );
    started.wait_for_arrivals(1);
    // The message exceeds the socket buffers, so the sender has to wait.
    thread::sleep(TIMEOUT * 5);
    let mut limited = (&stream).take(MESSAGE_LEN as u64);
    assert_eq!(
        io::copy(&mut limited, &mut io::sink()).unwrap(),
        MESSAGE_LEN as u64
    );
    assert_eq!(results.recv_timeout(TEST_TIMEOUT), Ok(true));
}
