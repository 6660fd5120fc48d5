use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;

use tambour::Router;
use tambour::extract::Path;
use tambour::http::StatusCode;
use tambour::middleware::ConcurrencyLimitLayer;
use tambour::routing::{any, get, post};
use tambour_services::{Latch, run_on_both_backends, wait_for_value, wait_until};

use crate::{TestServer, create_quiet_builder, find_metric, millis, read_response, with_clones};

fn run_promtool(text: &str) -> Result<(), String> {
    let mut command = Command::new("promtool");
    command
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .expect("promtool, from Debian's `prometheus`");
    child
        .stdin
        .take()
        .unwrap()
        .write_all(text.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn metrics_count_by_matched_route_and_satisfy_promtool() {
    let (observer, latch) = (create_quiet_builder().build().unwrap(), Latch::default());
    let status = |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let create_inner_router = || Router::new().route("/{leaf}", get(|| ()));
    let app = Router::new()
        .route("/status/{code}", get(status))
        .route("/sleep", get(|| thread::sleep(millis(30))))
        .route("/wait", get(with_clones!(latch => latch.wait())))
        .route("/odd\"\\name", get(|| ()))
        .nest("/nested", create_inner_router())
        .nest_service("/mounted", create_inner_router());
    let server = TestServer::start(app, Some(&observer));
    let paths = "/status/200 /status/204 /status/404 /status/0 /sleep /nested/a /mounted/b /no /none /odd\"\\name";
    paths.split(' ').for_each(|path| drop(server.get(path)));
    let pending_requests = [server.send_get("/wait"), server.send_get("/wait")];

    let text = wait_for_value("two parked requests", || {
        let text = observer.metrics();
        let are_two = |name| find_metric(&text, name) == Some(2.0);
        (are_two("tambour_coroutines{state=\"parked\"}") && are_two("tambour_connections"))
            .then_some(text)
    });
    assert_eq!(run_promtool(&text), Ok(()));
    assert!(run_promtool(&text.replace("_total", "")).is_err());
    let requests = text
        .lines()
        .filter_map(|line| line.strip_prefix("tambour_requests_total"))
        .filter(|sample| !sample.ends_with(" 0"));
    let expected = [
        r#"{route="(fallback)",status="4xx"} 2"#,
        r#"{route="/mounted",status="2xx"} 1"#,
        r#"{route="/nested/{leaf}",status="2xx"} 1"#,
        r#"{route="/odd\"\\name",status="2xx"} 1"#,
        r#"{route="/sleep",status="2xx"} 1"#,
        r#"{route="/status/{code}",status="2xx"} 2"#,
        r#"{route="/status/{code}",status="4xx"} 1"#,
        r#"{route="/status/{code}",status="5xx"} 1"#,
    ];
    assert_eq!(requests.collect::<Vec<_>>(), expected);
    let get_sleep_bucket = |bound| {
        find_metric(
            &text,
            &format!("tambour_request_duration_seconds_bucket{{route=\"/sleep\",le=\"{bound}\"}}"),
        )
    };
    assert_eq!(
        (get_sleep_bucket("0.025"), get_sleep_bucket("+Inf")),
        (Some(0.0), Some(1.0))
    );
    assert!(find_metric(&text, "tambour_run_queue_delay_seconds_count").unwrap() >= 12.0);
    latch.open();
    pending_requests
        .into_iter()
        .for_each(|request| assert_eq!(read_response(request).0, 200));
    wait_until("no connections", || observer.connections() == 0);
}

#[test]
fn a_server_has_no_observer_routes_unless_they_are_mounted() {
    let observer = create_quiet_builder().build().unwrap();
    let server = TestServer::start(Router::new(), Some(&observer));
    for path in ["/", "/metrics", "/dump", "/trace.json"] {
        assert_eq!(server.get(path).0, 404);
    }
    let server = TestServer::start(Router::new().nest("/admin", observer.router()), None);
    assert_eq!(run_promtool(&server.get("/admin/metrics").1), Ok(()));
}

/// Prometheus's `increase()` misses whatever a series had counted when it first appeared.
#[test]
fn the_series_that_count_a_burst_of_failures_exist_before_it() {
    run_on_both_backends(|| {
        let observer = create_quiet_builder().build().unwrap();
        let app = Router::new()
            .route("/orders", post(|| StatusCode::INTERNAL_SERVER_ERROR))
            .nest(
                "/api",
                Router::new().route("/busy", get(|| ()).layer(ConcurrencyLimitLayer::new(0))),
            )
            .route("/", get(|| ()));
        let server = TestServer::start(app, Some(&observer));
        assert_eq!(server.get("/").0, 200);
        let before = observer.metrics();
        for _ in 0..40 {
            assert_eq!(
                read_response(
                    server.send_raw("POST /orders HTTP/1.0\r\nContent-Length: 0\r\n\r\n")
                )
                .0,
                500
            );
            assert_eq!(server.get("/api/busy").0, 503);
        }
        let after = observer.metrics();
        for sample in after.lines().filter(|line| !line.starts_with('#')) {
            let series = sample.rsplit_once(' ').unwrap().0;
            assert!(find_metric(&before, series).is_some(), "{series} is new");
        }
        for series in [
            r#"tambour_requests_total{route="/orders",status="5xx"}"#,
            r#"tambour_responses_total{route="/orders",method="POST",status="500"}"#,
            r#"tambour_request_duration_seconds_count{route="/api/busy"}"#,
            r#"tambour_refusals_total{reason="concurrency_limit"}"#,
        ] {
            let counts = [&before, &after].map(|text| find_metric(text, series));
            assert_eq!(counts, [Some(0.0), Some(40.0)], "{series}");
        }
        let fallback_series = r#"tambour_requests_total{route="(fallback)",status="4xx"}"#;
        assert_eq!(find_metric(&before, fallback_series), Some(0.0));
    });
}

#[test]
fn a_client_cannot_add_series_without_bound_by_method_or_status() {
    let observer = create_quiet_builder().build().unwrap();
    let echo_status = |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let server = TestServer::start(
        Router::new().route("/{code}", any(echo_status)),
        Some(&observer),
    );
    let send = |method: &str, code| {
        read_response(server.send_raw(&format!("{method} /{code} HTTP/1.0\r\n\r\n")))
    };
    (0..100).for_each(|index| drop(send(&format!("METHOD{index}"), 201)));
    (400..500).for_each(|code| drop(send("DELETE", code)));
    let text = observer.metrics();
    let get_count = |labels| {
        find_metric(
            &text,
            &format!("tambour_responses_total{{route=\"/{{code}}\",{labels}}}"),
        )
    };
    assert_eq!(get_count(r#"method="other",status="201""#), Some(100.0));
    assert_eq!(get_count(r#"method="DELETE",status="404""#), Some(1.0));
    assert_eq!(get_count(r#"method="other",status="other""#), Some(37.0));
    assert_eq!(
        observer.totals().routes["/{code}"].requests,
        [0, 100, 0, 100, 0]
    );
    assert_eq!(run_promtool(&text), Ok(()));
}

#[test]
fn an_applications_own_metrics_share_the_endpoint() {
    let observer = create_quiet_builder().build().unwrap();
    let server = TestServer::start(observer.router(), None);
    observer.add_metrics(|| "# HELP jobs Jobs.\n# TYPE jobs gauge\njobs 3\n# EOF\n".to_owned());
    observer.add_metrics(|| {
        "# HELP orders_total Orders.\n# TYPE orders_total counter\norders_total 7".to_owned()
    });
    let text = server.get("/metrics").1;
    let values =
        ["tambour_connections", "jobs", "orders_total"].map(|name| find_metric(&text, name));
    assert_eq!(
        (values, text.contains("EOF")),
        ([0.0, 3.0, 7.0].map(Some), false)
    );
    assert_eq!(run_promtool(&text), Ok(()));
}

#[test]
fn counters_outlive_their_server() {
    let observer = create_quiet_builder().build().unwrap();
    for expected_count in 1..=20 {
        let server = TestServer::start(Router::new().route("/", get(|| ())), Some(&observer));
        assert_eq!(server.get("/").0, 200);
        drop(server);
        assert_eq!(observer.totals().routes["/"].requests[1], expected_count);
    }
}
