//! Handlers that block or spin, on one worker, behave as they would on threads.
//!
//! Each test of overlap makes its calls wait for something that happens only once all of them are
//! waiting, so none depends on speed.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{hint, thread};

use tambour::extract::Path;
use tambour::routing;
use tambour_services::{Postgres, Redis, wait_until};

use crate::app;
use crate::support::{TestServer, format_get, uses_coroutines};

const CALLER_COUNT: usize = 40;

/// Starts `CALLER_COUNT` requests that each make `call`, runs `release`, and expects "done" from each.
fn assert_calls_overlap(
    call: impl Fn() -> String + Clone + Send + Sync + 'static,
    release: impl FnOnce(),
) {
    let thread_ids = Arc::new(Mutex::new(HashSet::new()));
    let handler_thread_ids = thread_ids.clone();
    let handler = move || {
        handler_thread_ids
            .lock()
            .unwrap()
            .insert(std::fs::read_link("/proc/thread-self").unwrap());
        call()
    };
    let server = TestServer::start(app::create_router().route("/call", routing::get(handler)));
    let clients: Vec<_> = (0..CALLER_COUNT)
        .map(|_| server.send(format_get("/call")))
        .collect();
    release();
    for mut client in clients {
        assert_eq!(client.read_response().expect_ok(), "done");
    }
    let threads = thread_ids.lock().unwrap().len();
    let expected = if uses_coroutines() {
        1..=CALLER_COUNT / 2
    } else {
        CALLER_COUNT..=CALLER_COUNT
    };
    assert!(
        expected.contains(&threads),
        "{CALLER_COUNT} calls took {threads} threads"
    );
}

#[test]
fn calls_over_tcp_stream_overlap() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = upstream.local_addr().unwrap();
    assert_calls_overlap(
        move || io::read_to_string(TcpStream::connect(address).unwrap()).unwrap(),
        || {
            let mut waiting = Vec::new();
            upstream.set_nonblocking(true).unwrap();
            wait_until("every call has connected", || {
                waiting.extend(upstream.incoming().map_while(Result::ok));
                waiting.len() == CALLER_COUNT
            });
            waiting
                .into_iter()
                .for_each(|mut stream| stream.write_all(b"done").unwrap());
        },
    );
}

#[test]
fn calls_to_redis_overlap() {
    let redis = Redis::start();
    let client = redis::Client::open(redis.url()).unwrap();
    let mut control = client.get_connection().unwrap();
    assert_calls_overlap(
        move || {
            let mut connection = client.get_connection().unwrap();
            let popped = redis::cmd("BLPOP")
                .arg("queue")
                .arg(0)
                .query(&mut connection);
            popped.map(|(_, value): (String, String)| value).unwrap()
        },
        || {
            wait_until("every call is blocked in Redis", || {
                let info: String = redis::cmd("INFO")
                    .arg("clients")
                    .query(&mut control)
                    .unwrap();
                info.contains(&format!("blocked_clients:{CALLER_COUNT}\r"))
            });
            redis::cmd("RPUSH")
                .arg("queue")
                .arg(&["done"; CALLER_COUNT])
                .exec(&mut control)
                .unwrap();
        },
    );
}

#[test]
fn calls_to_postgres_overlap() {
    let database = Postgres::start();
    let url = database.url();
    let connect = move || postgres::Client::connect(&url, postgres::NoTls).unwrap();
    let mut control = connect();
    control.batch_execute("select pg_advisory_lock(1)").unwrap();
    assert_calls_overlap(
        move || {
            let query = "select 'done' from pg_advisory_lock_shared(1)";
            connect().query_one(query, &[]).unwrap().get(0)
        },
        || {
            wait_until("every call is blocked in PostgreSQL", || {
                let row = control.query_one("select count(*) from pg_locks where not granted", &[]);
                row.unwrap().get::<_, i64>(0) == CALLER_COUNT as i64
            });
            control
                .batch_execute("select pg_advisory_unlock(1)")
                .unwrap();
        },
    );
}

#[test]
fn an_infinite_loop_delays_no_other_response() {
    static SPINNING_COUNT: AtomicUsize = AtomicUsize::new(0);
    static STOP: AtomicBool = AtomicBool::new(false);
    let spin = || {
        SPINNING_COUNT.fetch_add(1, SeqCst);
        while !STOP.load(SeqCst) {
            hint::spin_loop();
        }
        "stopped"
    };
    let server = TestServer::start(app::create_router().route("/spin", routing::get(spin)));
    let mut spinners = [(); 3].map(|()| server.send(format_get("/") + &format_get("/spin")));
    wait_until("every loop is running", || {
        SPINNING_COUNT.load(SeqCst) == spinners.len()
    });
    for spinner in &mut spinners {
        assert_eq!(spinner.read_response().expect_ok(), "hello");
        assert_eq!(server.get("/sleep/1").expect_ok(), "slept");
    }
    STOP.store(true, SeqCst);
    for spinner in &mut spinners {
        assert_eq!(spinner.read_response().expect_ok(), "stopped");
    }
}

/// Holds a `RefCell` borrow throughout and a `Mutex` in each round, across sleeps and long loops.
fn hold_across_suspensions(total: &Mutex<usize>, id: usize) -> String {
    thread_local!(static IDS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });
    let suspend = |round: usize| match round % 2 {
        0 => thread::sleep(Duration::from_millis(1)),
        _ => (0..200_000).for_each(|n| _ = hint::black_box(n)),
    };
    IDS.with_borrow_mut(|ids| {
        ids.clear();
        for round in 0..6 {
            ids.push(id);
            suspend(round);
            let mut total = total.lock().unwrap();
            let before = *total;
            suspend(round);
            *total = before + 1;
        }
    });
    IDS.with_borrow(|ids| format!("{ids:?}"))
}

#[test]
fn a_mutex_and_a_thread_local_behave_as_on_threads() {
    let total = Arc::new(Mutex::new(0));
    let on_threads = thread::scope(|scope| {
        let total = &total;
        let threads: Vec<_> = (0..16)
            .map(|id| scope.spawn(move || hold_across_suspensions(total, id)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect::<Vec<_>>()
    });
    let total_on_threads = std::mem::take(&mut *total.lock().unwrap());

    let shared = total.clone();
    let handler = move |Path(id): Path<usize>| hold_across_suspensions(&shared, id);
    let router = app::create_router().route("/hold/{id}", routing::get(handler));
    let server = TestServer::start_with(router, |server| server.slice(Duration::from_micros(100)));
    let clients: Vec<_> = (0..16)
        .map(|id| server.send(format_get(&format!("/hold/{id}"))))
        .collect();
    let in_handlers: Vec<_> = clients
        .into_iter()
        .map(|mut client| client.read_response().expect_ok().to_owned())
        .collect();
    assert_eq!(
        (in_handlers, *total.lock().unwrap()),
        (on_threads, total_on_threads)
    );
}
