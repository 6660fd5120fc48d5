//! The webhook service, end to end.

mod support;

use std::io::{BufRead, BufReader};
use std::{fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use support::{PASSWORD, TestService};
use tambour_services::{create_python_command, wait_until};

#[test]
fn keys_and_sessions_authenticate_only_their_own_tenant() {
    let service = TestService::start(&[]);
    let (acme, other) = (service.sign_up("acme"), service.sign_up("other"));
    let endpoint = service.add_endpoint(&acme, "ok");
    let progress_path = acme.publish_event();
    let delete_endpoint = format!("DELETE /v1/endpoints/{}", endpoint["id"]);
    assert_eq!(
        other.expect_json("GET /v1/endpoints", Value::Null, 200),
        json!([])
    );
    assert_eq!(other.get_text("/v1/events"), "");
    other.expect_json(&format!("GET {progress_path}"), Value::Null, 404);
    other.expect_json(&delete_endpoint, Value::Null, 404);

    let anonymous = service.create_anonymous_client();
    anonymous.expect_json("GET /v1/endpoints", Value::Null, 401);
    anonymous.expect_json("GET /missing", Value::Null, 404);
    let login = json!({"name": "acme", "password": PASSWORD});
    anonymous.expect_json("POST /v1/tenants", login.clone(), 409);
    anonymous.expect_json(
        "POST /v1/session",
        json!({"name": "acme", "password": "incorrect"}),
        403,
    );
    let problem = anonymous.expect_json(
        "POST /v1/session",
        json!({"name": "acme", "password": ""}),
        422,
    );
    assert_eq!(problem["errors"][0]["field"], "password");

    let [browser, idle_browser] = [(); 2].map(|()| {
        let response = anonymous.send("POST /v1/session", "application/json", &login.to_string());
        let cookie = response.headers()["set-cookie"].to_str().unwrap();
        assert!(
            cookie.contains("HttpOnly") && cookie.contains("Secure"),
            "{cookie}"
        );
        anonymous.with_header("cookie", cookie.split(';').next().unwrap())
    });
    assert_eq!(
        browser.expect_json("GET /v1/endpoints", Value::Null, 200),
        json!([endpoint])
    );
    let cross_site = browser.with_header("sec-fetch-site", "cross-site");
    cross_site.expect_json(&delete_endpoint, Value::Null, 403);
    browser.expect_json(&delete_endpoint, Value::Null, 204);
    browser.expect_json("DELETE /v1/session", Value::Null, 204);
    browser.expect_json("GET /v1/endpoints", Value::Null, 401);

    idle_browser.expect_json("GET /v1/endpoints", Value::Null, 200);
    let advance_time = "UPDATE credentials SET expires_at = expires_at - interval '13 hours'";
    service
        .connect_to_database()
        .batch_execute(advance_time)
        .unwrap();
    idle_browser.expect_json("GET /v1/endpoints", Value::Null, 401);
    acme.expect_json("GET /v1/endpoints", Value::Null, 200);
}

#[test]
fn limits_apply_to_each_tenant() {
    let service = TestService::start(&[("REQUESTS_PER_MINUTE", "20")]);
    let (acme, other) = (service.sign_up("acme"), service.sign_up("other"));
    let endpoint = json!({"url": format!("{}/ok", service.receiver_url)}).to_string();
    let create_endpoint = || {
        acme.send("POST /v1/endpoints", "application/json", &endpoint)
            .status()
            .as_u16()
    };
    let mut statuses = thread::scope(|scope| {
        [(); 12]
            .map(|()| scope.spawn(create_endpoint))
            .map(|thread| thread.join().unwrap())
    });
    statuses.sort();
    assert_eq!(statuses[9..], [201, 409, 409]);

    wait_until("the tenant is rate limited", || {
        acme.get("/v1/endpoints")
            .headers()
            .contains_key("retry-after")
    });
    service.add_endpoint(&other, "ok");
    other.expect_json("POST /v1/endpoints", json!({"url": service.admin_url}), 403);
    other.expect_json(
        "POST /v1/events",
        json!({"kind": "large", "payload": "x".repeat(17_000)}),
        413,
    );
}

#[test]
fn deliveries_are_signed_retried_watched_counted_and_traced() {
    const TRACE_ID: u128 = 0x0af7651916cd43dd8448eb211c80319c;
    let service = TestService::start(&[("OTEL_BSP_SCHEDULE_DELAY", "50")]);
    let acme = service.sign_up("acme").with_header(
        "traceparent",
        &format!("00-{TRACE_ID:032x}-00000000000000aa-01"),
    );
    let [endpoint, ..] =
        ["slow", "flaky", "redirect"].map(|name| service.add_endpoint(&acme, name));

    let progress = acme.get(&acme.publish_event()).into_body().into_reader();
    let mut lines = BufReader::new(progress)
        .lines()
        .map(Result::unwrap)
        .filter(|line| line.starts_with("data"));
    assert!(lines.any(|line| line == r#"data: {"pending":1,"delivered":1,"failed":1}"#));
    service.receiver.latch.open();
    assert!(lines.eq([r#"data: {"pending":0,"delivered":2,"failed":1}"#]));
    let request_counts =
        ["slow", "flaky", "redirect", "ok"].map(|name| service.receiver.count_requests(name));
    assert_eq!(request_counts, [1, 3, 5, 0]);

    let requests = service.receiver.requests.lock().unwrap().clone();
    let (_, headers, body) = requests.iter().find(|request| request.0 == "slow").unwrap();
    let [id, timestamp, signature, trace_parent] = [
        "webhook-id",
        "webhook-timestamp",
        "webhook-signature",
        "traceparent",
    ]
    .map(|name| headers[name].to_str().unwrap());
    assert_eq!(body, r#"{"kind":"order.paid","payload":[7]}"#);
    let mac = Hmac::<sha2::Sha256>::new_from_slice(endpoint["secret"].as_str().unwrap().as_bytes());
    let mac = mac
        .unwrap()
        .chain_update(format!("{id}.{timestamp}.{body}"));
    mac.verify_slice(&BASE64_STANDARD.decode(signature).unwrap())
        .unwrap();

    assert!(
        trace_parent.starts_with(&format!("00-{TRACE_ID:032x}-")),
        "{trace_parent}"
    );
    let span_id = u64::from_str_radix(&trace_parent[36..52], 16)
        .unwrap()
        .to_be_bytes();
    for expected in [&span_id[..], b"POST /v1/events"] {
        wait_until("the span is exported", || {
            let spans = service.receiver.exported_spans.lock().unwrap();
            spans
                .windows(expected.len())
                .any(|window| window == expected)
        });
    }
    let metrics = service.get_metrics();
    for expected in [
        "webhook_attempts_total{outcome=\"success\"} 2\n",
        "webhook_attempts_total{outcome=\"failure\"} 7\n",
        "{route=\"/v1/events\",method=\"POST\",status=\"202\"} 1\n",
    ] {
        assert!(metrics.contains(expected), "{expected} is not in {metrics}");
    }
}

#[test]
fn sigterm_fails_readiness_and_then_finishes_the_deliveries_in_progress() {
    let mut service = TestService::start(&[("DRAIN_DELAY_MS", "3000")]);
    let acme = service.sign_up("acme");
    service.add_endpoint(&acme, "slow");
    let mut progress = acme.get(&acme.publish_event());
    // One more event than there are workers.
    for _ in 0..8 {
        acme.publish_event();
    }
    service.receiver.latch.wait_for_arrivals(8);
    assert_eq!(acme.get("/ready").status(), 200);

    service.send_sigterm();
    wait_until("readiness fails", || acme.get("/ready").status() == 503);
    assert_eq!(acme.get("/live").status(), 200);
    // The stream ends when the drain starts.
    assert!(
        progress
            .body_mut()
            .read_to_string()
            .unwrap()
            .contains(r#""pending":1"#)
    );
    assert!(service.get_metrics().contains("{outcome=\"success\"} 0\n"));
    service.receiver.latch.open();
    assert!(service.process.wait().unwrap().success());

    let sql = "SELECT string_agg(status || attempt_count, ' ' ORDER BY status) FROM deliveries";
    let states: String = service
        .connect_to_database()
        .query_one(sql, &[])
        .unwrap()
        .get(0);
    assert_eq!(states, "delivered1 ".repeat(8) + "pending0");
}

#[test]
fn an_import_reports_invalid_lines_and_is_exported_unchanged() {
    let service = TestService::start(&[]);
    let acme = service.sign_up("acme");
    let upload = |file: &str, end: &str| {
        let form = format!(
            "--b\r\nContent-Disposition: form-data; name=file; filename=a\r\n\r\n{file}{end}"
        );
        acme.send("POST /v1/imports", "multipart/form-data; boundary=b", &form)
    };
    let format_line =
        |index| format!(r#"{{"kind":"a","payload":{{"z":1{index:030},"a":"\u0000é"}}}}"#) + "\n";
    let lines: String = (0..2500).map(format_line).collect();
    assert_eq!(upload(&lines, "").status(), 400);
    assert_eq!(acme.get_text("/v1/events"), "");

    let file = format!(
        "\u{feff}{}\n{{\"kind\":\"A\",\"payload\":1}}\nnot JSON",
        lines.replace('\n', "\r\n")
    );
    let report: Value =
        serde_json::from_reader(upload(&file, "\r\n--b--\r\n").into_body().into_reader()).unwrap();
    assert_eq!(
        [&report["imported_count"], &report["rejected_count"]],
        [2500, 2]
    );
    assert!(
        report["errors"][0]
            .as_str()
            .unwrap()
            .starts_with("line 2502: kind: must be"),
        "{report}"
    );
    assert_eq!(acme.get_text("/v1/events"), lines);
}

#[test]
fn a_million_rows_are_exported_in_order_without_being_buffered() {
    let service = TestService::start(&[]);
    let acme = service.sign_up("acme");
    // `replica` skips the foreign key's trigger, which would take most of the test's time.
    let sql = r#"SET session_replication_role = replica;
        INSERT INTO events SELECT 1, n, '{"kind":"a","payload":' || n || '}' FROM generate_series(1, 1000000) AS n;
        ANALYZE events"#;
    service.connect_to_database().batch_execute(sql).unwrap();
    let read_peak_kib = || -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", service.process.id())).unwrap();
        status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    };
    // Resets the peak, which the password hash set.
    fs::write(format!("/proc/{}/clear_refs", service.process.id()), "5").unwrap();
    let initial_kib = read_peak_kib();

    let lines = BufReader::new(acme.get("/v1/events").into_body().into_reader()).lines();
    let expected = (1..=1_000_000).map(|number| format!(r#"{{"kind":"a","payload":{number}}}"#));
    assert!(lines.map(Result::unwrap).eq(expected));
    // The export is 30 MB.
    assert!(read_peak_kib() < initial_kib + 15_000);
}

#[test]
fn the_description_is_valid_and_schemathesis_finds_no_deviation_from_it() {
    let service = TestService::start(&[("REQUESTS_PER_MINUTE", "1000000")]);
    let acme = service.sign_up("acme");
    service.add_endpoint(&acme, "ok");
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("openapi.json"),
        acme.get_text("/openapi.json"),
    )
    .unwrap();

    let authorization = format!("Authorization: {}", acme.headers[0].1);
    let fuzz_options =
        "--checks all --seed 1 --max-examples 10 --generation-database none --no-color --workers 1";
    let mut fuzz_arguments = vec![
        "run",
        "openapi.json",
        "--url",
        &service.url,
        "--header",
        &authorization,
    ];
    fuzz_arguments.extend(fuzz_options.split(' '));
    for (program, arguments, expected) in [
        ("openapi-spec-validator", vec!["openapi.json"], "OK"),
        ("schemathesis", fuzz_arguments, "Tested: 10"),
    ] {
        let mut command = create_python_command(program);
        let output = command
            .args(arguments)
            .current_dir(&directory)
            .env("NO_PROXY", "127.0.0.1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && text.contains(expected), "{text}");
    }
}
