//! A request's permit, span, log line and metrics last until its response body ends.

use std::io::{self, Read, Write};
use std::process::Command;
use std::sync::mpsc;

use tambour::extract::Request;
use tambour::middleware::{ConcurrencyLimitLayer, Next, RequestIdLayer, TraceLayer, from_fn};
use tambour::routing::{MethodRouter, get};
use tambour::test::TestClient;
use tambour::{Body, Router};
use tambour_services::{Latch, TEST_TIMEOUT, run_on_both_backends, wait_until};

use crate::logging::{capture_log, find_lines, wait_for_line};
use crate::{TestServer, create_quiet_builder, millis, read_response, with_clones};

/// More than the socket buffers of a loopback connection hold.
const LARGE_LEN: usize = 64 << 20;

struct FnReader<F>(F);

impl<F: FnMut() -> io::Result<usize>> Read for FnReader<F> {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0()
    }
}

fn create_export_route(latch: &Latch) -> MethodRouter {
    get(with_clones!(latch => {
        let latch = latch.clone();
        Body::stream(move |writer| {
            latch.wait();
            writer.write_all(b"exported")
        })
    }))
}

#[test]
fn a_streamed_body_holds_its_permit_and_is_timed_until_it_ends() {
    run_on_both_backends(|| {
        let (latch, observer) = (Latch::default(), create_quiet_builder().build().unwrap());
        let (sender, completions) = mpsc::channel();
        let trace_layer = TraceLayer::new_for_http()
            .on_complete(move |request| sender.send(request.clone()).unwrap());
        let app = Router::new()
            .route("/export/{id}", create_export_route(&latch))
            .layer((ConcurrencyLimitLayer::new(2), trace_layer));
        let server = TestServer::start(app, Some(&observer));
        let exports = [(); 2].map(|()| server.send_get("/export/7"));
        latch.wait_for_arrivals(2);
        for _ in 0..18 {
            assert_eq!(server.get("/export/7").0, 503);
        }
        let get_totals = || observer.totals().routes["/export/{id}"].clone();
        assert_eq!(get_totals().requests, [0, 0, 0, 0, 18]);
        assert_eq!(observer.totals().refusals["concurrency_limit"], 18);
        assert!(completions.try_recv().is_err());

        std::thread::sleep(millis(100));
        latch.open();
        for export in exports {
            assert_eq!(read_response(export), (200, "exported".to_owned()));
            let request = completions.try_recv().unwrap();
            assert_eq!(
                (request.status.as_u16(), &*request.path),
                (200, "/export/7")
            );
            assert!(request.route == Some("/export/{id}") && request.latency >= millis(100));
        }
        assert!(get_totals().requests[1] == 2 && get_totals().latency.sum >= millis(200));
        assert_eq!(server.get("/export/7").0, 200);
    });
}

#[test]
fn every_kind_of_body_holds_its_permit_until_the_client_disconnects() {
    run_on_both_backends(|| {
        capture_log();
        let create_file_body = || {
            let file = tempfile::tempfile().unwrap();
            file.set_len(LARGE_LEN as u64).unwrap();
            Body::from_file(file, 0, LARGE_LEN as u64)
        };
        let stream_forever =
            |writer: &mut dyn Write| io::copy(&mut io::repeat(1), writer).map(drop);
        let app = Router::new()
            .route("/memory", get(|| vec![0_u8; LARGE_LEN]))
            .route("/file", get(create_file_body))
            .route("/reader", get(|| Body::from_reader(io::repeat(1))))
            .route("/stream", get(move || Body::stream(stream_forever)))
            .route("/small", get(|| "small"))
            .layer((TraceLayer::new_for_http(), ConcurrencyLimitLayer::new(1)));
        let server = TestServer::start(app, None);
        for path in ["/memory", "/file", "/reader", "/stream"] {
            let mut download = server.send_get(path);
            download.read_exact(&mut [0; 1000]).unwrap();
            assert_eq!(server.get("/small").0, 503, "{path}");
            assert_eq!(find_lines(&[path]), [""; 0]);
            drop(download);
            wait_for_line(&["INFO", path, "status=200", "disconnected=true"]);
            assert_eq!(server.get("/small").0, 200, "{path}");

            let head_request = server.send_raw(&format!("HEAD {path} HTTP/1.0\r\n\r\n"));
            assert_eq!(read_response(head_request).0, 200);
            assert_eq!(server.get("/small").0, 200, "{path}");
        }
    });
}

#[test]
fn a_failed_body_is_logged_in_its_span_and_counted_as_an_error() {
    run_on_both_backends(|| {
        capture_log();
        let fail = || {
            tracing::info!("producing");
            Err(io::Error::other("disk failed"))
        };
        let write_prefix = |writer: &mut dyn Write| {
            tracing::info!("producing");
            writer.write_all(b"prefix")
        };
        let panic_after_prefix = move |writer: &mut dyn Write| {
            write_prefix(writer)?;
            panic!("bad row")
        };
        let routes = Router::new()
            .route(
                "/error",
                get(move || Body::stream(move |_| fail().map(drop))),
            )
            .route("/reader", get(move || Body::from_reader(FnReader(fail))))
            .route("/panic", get(move || Body::stream(panic_after_prefix)))
            .route(
                "/short",
                get(move || ([("content-length", "1000")], Body::stream(write_prefix))),
            )
            .layer((RequestIdLayer::new(), TraceLayer::new_for_http()));
        #[cfg(feature = "compression")]
        let routes = routes.layer(tambour::middleware::CompressionLayer::new());
        let observer = create_quiet_builder().build().unwrap();
        let server = TestServer::start(routes, Some(&observer));
        let mut option_sets = vec!["--http1.1", "--compressed"];
        option_sets.extend(cfg!(feature = "http2").then_some("--http2-prior-knowledge"));
        for (path, cause) in [
            ("/error", "disk failed"),
            ("/reader", "disk failed"),
            ("/panic", "panicked: bad row"),
            ("/short", "Content-Length"),
        ] {
            for option in &option_sets {
                let id = format!("{path}{option}");
                let url = format!("http://{}{path}", server.address);
                let arguments = [
                    "-s",
                    "--noproxy",
                    "*",
                    option,
                    "-H",
                    &format!("x-request-id: {id}"),
                    &url,
                ];
                assert!(
                    !Command::new("curl")
                        .args(arguments)
                        .output()
                        .unwrap()
                        .status
                        .success()
                );
                wait_for_line(&[&id, "producing"]);
                wait_for_line(&["ERROR", &id, "body failed", cause]);
                wait_for_line(&["ERROR", &id, "answered status=500", cause]);
                assert_eq!(find_lines(&[&id, "answered"]).len(), 1);
            }
            wait_until("the failures are counted", || {
                observer.totals().routes[path].requests == [0, 0, 0, 0, option_sets.len() as u64]
            });
        }
    });
}

#[test]
fn a_body_that_a_layer_reads_wraps_or_discards_ends_exactly_once() {
    run_on_both_backends(|| {
        let latch = Latch::default();
        latch.open();
        let (sender, completions) = mpsc::channel();
        let trace_layer = TraceLayer::new_for_http().on_complete(move |request| {
            sender
                .send((request.status.as_u16(), request.body_error.clone()))
                .unwrap();
        });
        let change_body = |request: Request, next: Next| {
            let action = request.uri().query().unwrap().to_owned();
            next.run(request).map(|body| match &*action {
                "buffer" => body.into_vec(usize::MAX).unwrap_or_default().into(),
                "read" => Body::from_reader(body),
                "wrap" => Body::stream(|writer| body.write_to(writer)),
                "discard" => Body::empty(),
                _ => body,
            })
        };
        let fail = || Err(io::Error::other("disk failed"));
        let app = Router::new()
            .route("/stream", create_export_route(&latch))
            .route("/reader", get(|| Body::from_reader(&b"exported"[..])))
            .route("/failing", get(move || Body::from_reader(FnReader(fail))))
            .layer((
                from_fn(change_body),
                trace_layer,
                ConcurrencyLimitLayer::new(1),
            ));
        let client = TestClient::new(app);
        for action in ["buffer", "read", "wrap", "discard", "keep"] {
            for path in ["/stream", "/reader", "/failing"] {
                let body = client.get(&format!("{path}?{action}")).send().into_body();
                let text = io::read_to_string(body).unwrap_or_default();
                let (expected_text, expected_completion) = match (path, action) {
                    (_, "discard") => ("", (200, None)),
                    ("/failing", _) => ("", (500, Some("disk failed".to_owned()))),
                    _ => ("exported", (200, None)),
                };
                assert_eq!(text, expected_text, "{path}?{action}");
                assert_eq!(
                    completions.recv_timeout(TEST_TIMEOUT),
                    Ok(expected_completion)
                );
            }
        }
        assert!(completions.try_recv().is_err());
    });
}
