//! Async drivers against real servers. Each client is created before `serve`, as in `main`.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use redis::AsyncCommands;
use tambour::extract::Path;
use tambour::middleware::TimeoutLayer;
use tambour::routing::get;
use tambour::{Router, Runtime, block_on};
use tambour_services::{Postgres, Redis};

use crate::support::*;

/// Serves `echo` on three workers, and checks that each concurrent request gets its own number back.
pub fn assert_echoes_on_every_worker(echo: impl Fn(i32) -> i32 + Clone + Send + Sync + 'static) {
    let handler = move |Path(number): Path<i32>| format!("<{}>", echo(number));
    let app = Router::new().route("/{number}", get(handler));
    let server = TestServer::start_with(app, |server| server.workers(3));
    for _ in 0..3 {
        let start_request = |number| (number, server.start_get(&format!("/{number}")));
        for (number, stream) in (0..30).map(start_request).collect::<Vec<_>>() {
            assert_response(stream, 200, &format!("<{number}>"));
        }
    }
}

fn connect_sqlx(postgres: &Postgres, max_connections: u32) -> sqlx::PgPool {
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(max_connections);
    block_on(options.connect(&postgres.url())).unwrap()
}

fn echo_with_sqlx(pool: &sqlx::PgPool, number: i32) -> i32 {
    block_on(sqlx::query_scalar("SELECT $1").bind(number).fetch_one(pool)).unwrap()
}

#[test]
fn sqlx_pool_works_on_every_worker_and_closes_after_serve() {
    let postgres = Postgres::start();
    let pool = connect_sqlx(&postgres, 6);
    let handler_pool = pool.clone();
    assert_echoes_on_every_worker(move |number| {
        // Its destructor runs outside `block_on`, and calls `tokio::spawn`.
        drop(block_on(handler_pool.begin()).unwrap());
        echo_with_sqlx(&handler_pool, number)
    });
    // The idle connections rotate, so this uses those that the stopped workers opened.
    for number in 0..12 {
        assert_eq!(echo_with_sqlx(&pool, number), number);
    }
    block_on(pool.close());
    assert_eq!(pool.size(), 0);
}

#[test]
fn query_abandoned_at_a_timeout_does_not_reach_the_next_request() {
    let postgres = Postgres::start();
    let pool = connect_sqlx(&postgres, 1);
    let (handler_pool, (sender, receiver)) = (pool.clone(), std::sync::mpsc::channel());
    let other_pool = connect_sqlx(&postgres, 1);
    block_on(sqlx::query("SELECT pg_advisory_lock(1)").execute(&other_pool)).unwrap();
    let handler = move || {
        let query = sqlx::query("SELECT -1, pg_advisory_lock(1)").fetch_one(&handler_pool);
        let was_cancelled = block_on(async {
            tokio::select! {
                _ = query => false,
                () = tambour::wait_for_cancellation() => true,
            }
        });
        sender.send(was_cancelled).unwrap();
    };
    let layer = TimeoutLayer::new(Duration::from_millis(200));
    let server = TestServer::start(Router::new().route("/", get(handler)).layer(layer));
    assert_response(server.start_get("/"), 504, "");
    assert!(receiver.recv().unwrap());
    block_on(other_pool.close());
    assert_eq!(echo_with_sqlx(&pool, 5), 5);
}

#[test]
fn deadpool_works_on_every_worker_and_after_serve() {
    let postgres = Postgres::start();
    let config = postgres.url().parse().unwrap();
    let manager = deadpool_postgres::Manager::new(config, tokio_postgres::NoTls);
    let pool = deadpool_postgres::Pool::builder(manager).max_size(6);
    let pool = pool.build().unwrap();
    let echo = move |number: i32| {
        let client = block_on(pool.get()).unwrap();
        let row = block_on(client.query_one("SELECT $1::int", &[&number]));
        row.unwrap().get(0)
    };
    assert_echoes_on_every_worker(echo.clone());
    assert!((0..12).all(|number| echo(number) == number));
}

fn connect_redis(redis: &Redis) -> redis::aio::MultiplexedConnection {
    let config = redis::AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None);
    let client = redis::Client::open(redis.url()).unwrap();
    block_on(client.get_multiplexed_async_connection_with_config(&config)).unwrap()
}

#[test]
fn multiplexed_redis_works_on_every_worker() {
    let redis = Redis::start();
    let connection = connect_redis(&redis);
    assert_echoes_on_every_worker(move |number| {
        let mut connection = connection.clone();
        let () = block_on(connection.set(number, number)).unwrap();
        block_on(connection.get(number)).unwrap()
    });
}

#[test]
fn commands_of_all_ready_tasks_share_a_write() {
    // A worker also polls once a slice, and the shortest slice in the process counts.
    run_isolated(assert_commands_share_a_write);
}

fn assert_commands_share_a_write() {
    const TASK_COUNT: usize = 50;
    let redis = Redis::start();
    let builder = Runtime::builder()
        .workers(1)
        .slice(tambour_services::TEST_TIMEOUT);
    let runtime = builder.build().unwrap();
    let task = runtime.spawn(move || {
        let connection = connect_redis(&redis);
        let count_server_reads = || -> usize {
            let mut command = redis::cmd("INFO");
            let info = block_on(command.arg("stats").query_async(&mut connection.clone()));
            let info: redis::InfoDict = info.unwrap();
            info.get("total_reads_processed").unwrap()
        };
        let initial_count = count_server_reads();
        let barrier = tokio::sync::Barrier::new(TASK_COUNT);
        let ping = || {
            block_on(barrier.wait());
            let () = block_on(connection.clone().ping()).unwrap();
        };
        tambour::scope(|scope| (0..TASK_COUNT).for_each(|_| drop(scope.spawn(ping))));
        count_server_reads() - initial_count
    });
    let read_count = task.join().unwrap();
    // OS threads run in the kernel's order.
    let max_count = if runtime.uses_coroutines() {
        4
    } else {
        TASK_COUNT + 1
    };
    assert!(read_count <= max_count, "{read_count} reads");
}

#[test]
fn reqwest_works_over_tls_on_every_worker() {
    let directory = tempfile::tempdir().unwrap();
    let arguments = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    let mut command = Command::new("openssl");
    assert_succeeds(command.args(arguments.split(' ')).current_dir(&directory));
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|name| std::fs::read(directory.path().join(name)).unwrap());
    let tls = tambour::tls::Tls::from_pem(&certificate, key).unwrap();
    let app = Router::new().route("/{text}", get(|Path(text): Path<String>| text));
    let upstream = TestServer::start_with(app, |server| server.tls(tls));

    let roots = [reqwest::Certificate::from_pem(&certificate).unwrap()];
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(roots);
    let (client, address) = (Arc::new(client.build().unwrap()), upstream.address);
    assert_echoes_on_every_worker(move |number| {
        let response = block_on(client.get(format!("https://{address}/{number}")).send());
        block_on(response.unwrap().text()).unwrap().parse().unwrap()
    });
}
