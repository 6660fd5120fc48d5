//! The three investigations of `docs/observability.md`, with nothing but the dashboard's routes.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};

use tambour::Router;
use tambour::routing::get;
use tambour_services::{Latch, wait_for_value, wait_until};

use crate::{
    DATABASE, TestServer, create_quiet_builder, find_metric, millis, read_response, with_clones,
};

fn start_app_and_admin(app: Router) -> (TestServer, TestServer) {
    let observer = create_quiet_builder()
        .parked_after(millis(100))
        .hog_after(millis(100))
        .build()
        .unwrap();
    (
        TestServer::start(app, Some(&observer)),
        TestServer::start(observer.router(), None),
    )
}

fn wait_for_text(admin_server: &TestServer, path: &str, parts: &[&str]) -> String {
    let has_all = |text: &String| parts.iter().all(|part| text.contains(part));
    wait_for_value(&format!("{parts:?} in {path}"), || {
        Some(admin_server.get(path).1).filter(has_all)
    })
}

#[test]
fn a_deadlock_is_found() {
    static STOCK: Mutex<()> = Mutex::new(());
    static LEDGER: Mutex<()> = Mutex::new(());
    static BARRIER: Barrier = Barrier::new(2);
    #[inline(never)]
    fn buy() {
        let _guards = (STOCK.lock(), BARRIER.wait(), LEDGER.lock());
    }
    #[inline(never)]
    fn refund() {
        let _guards = (LEDGER.lock(), BARRIER.wait(), STOCK.lock());
    }
    let (app_server, admin_server) = start_app_and_admin(
        Router::new()
            .route("/buy", get(buy))
            .route("/refund", get(refund)),
    );
    let _requests = [app_server.send_get("/buy"), app_server.send_get("/refund")];
    wait_for_text(
        &admin_server,
        "/figures.json",
        &["/buy: coroutine", "/refund: coroutine", "has been parked"],
    );
    for (route, lock) in [("buy", &LEDGER), ("refund", &STOCK)] {
        wait_for_value(route, || {
            let dump = admin_server.get("/dump").1;
            let heading = format!("1 coroutine parked in futex, /{route}\n");
            let group = dump
                .split("\n\n")
                .find(|group| group.starts_with(&heading))?;
            (group.contains(&format!("on lock {lock:p}"))
                && group.contains(&format!("{route} at ")))
            .then_some(())
        });
    }
}

#[test]
fn a_slow_query_is_found() {
    #[inline(never)]
    fn monthly_totals() -> Result<(), tambour::BoxError> {
        let mut database = postgres::Client::connect(&DATABASE.url(), postgres::NoTls)?;
        Ok(database.batch_execute("SELECT pg_sleep(0.3)")?)
    }
    let peer = format!("[epoll_wait on 127.0.0.1:{}]", DATABASE.port());
    let (app_server, admin_server) =
        start_app_and_admin(Router::new().route("/totals", get(monthly_totals)));
    assert_eq!(app_server.get("/totals").0, 200);
    let metrics = admin_server.get("/metrics").1;
    let get_seconds =
        |name| find_metric(&metrics, &format!("tambour_{name}{{route=\"/totals\"}}")).unwrap();
    assert!(
        get_seconds("request_duration_seconds_sum") >= 0.29
            && get_seconds("parked_seconds_total") >= 0.2
    );
    wait_until("the query in the flame graph", || {
        let request = app_server.send_get("/totals");
        let graph = admin_server.get("/off-cpu.svg?seconds=0.2").1;
        assert_eq!(read_response(request).0, 200);
        ["/totals", "monthly_totals", "batch_execute", &peer]
            .iter()
            .all(|part| graph.contains(part))
    });
}

#[test]
fn a_hot_loop_is_found() {
    #[inline(never)]
    fn find_discount(latch: &Latch) {
        while !black_box(latch.is_open()) {}
    }
    let latch = Latch::default();
    let (app_server, admin_server) = start_app_and_admin(Router::new().route(
        "/discount",
        get(with_clones!(latch => find_discount(&latch))),
    ));
    let request = app_server.send_get("/discount");
    wait_for_text(
        &admin_server,
        "/figures.json",
        &["/discount: coroutine", "without waiting", "find_discount"],
    );
    wait_for_text(
        &admin_server,
        "/on-cpu.svg?seconds=0.1",
        &["/discount", "find_discount"],
    );
    let preemptions = find_metric(
        &admin_server.get("/metrics").1,
        "tambour_preemptions_total{route=\"/discount\"}",
    );
    assert!(preemptions.unwrap() > 0.0);
    latch.open();
    assert_eq!(read_response(request).0, 200);
}
