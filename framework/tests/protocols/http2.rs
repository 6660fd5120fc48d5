use std::fs;
use std::time::Duration;

use tambour::Server;
use tambour_services::wait_until;

use crate::app::{TestSite, python_tests};
use crate::support::SeededRng;

const SHORT_TIMEOUT: Duration = Duration::from_millis(300);

python_tests!("http2.py":
    blocked_and_spinning_streams_delay_no_other,
    an_unread_upload_is_flow_controlled_and_blocks_no_other,
    an_unread_response_blocks_its_producer,
    a_reset_stream_counts_until_its_handler_ends(|server: Server| server.max_streams(4)),
    a_timed_out_stream_counts_until_its_handler_ends(|server: Server| server.max_streams(1)),
    streams_wait_under_the_cap_on_coroutines(|server: Server| server.max_coroutines(3)),
    a_handler_sees_its_stream_reset,
    large_header_lists_are_refused,
    split_cookie_fields_are_joined,
    stalled_streams_time_out(|server: Server| server.stall_timeout(SHORT_TIMEOUT)),
    the_host_and_the_target_are_validated_as_in_http_1,
    uploads_in_small_frames_wait_for_their_handlers,
    an_unread_upload_is_discarded_after_the_response,
    an_unread_upload_that_never_ends_is_reset(|server: Server| server.stall_timeout(SHORT_TIMEOUT)),
    an_idle_connection_gets_goaway(|server: Server| server.idle_timeout(SHORT_TIMEOUT * 5)),
    shutdown_sends_goaway_and_finishes_streams,
);

#[test]
fn the_same_handlers_answer_every_protocol() {
    let site = TestSite::start();
    let mut rng = SeededRng(9);
    let upload: Vec<_> = (0..3_000_000).map(|_| rng.next_below(256) as u8).collect();
    fs::write(site.directory.path("upload"), &upload).unwrap();
    for protocol in site.list_protocol_arguments() {
        let status =
            |rest: &str| site.run_curl(&format!("-o reply -w '%{{http_code}}' {protocol}{rest}"));
        assert_eq!(status("/echo --data-binary @upload -H Expect:"), "200");
        assert!(
            fs::read(site.directory.path("reply")).unwrap() == upload,
            "{protocol}"
        );
        assert_eq!(status("/panic"), "500");
        assert_eq!(status("/absent"), "404");
        let expect = "-H Expect:100-continue --expect100-timeout 100";
        assert_eq!(
            site.run_curl(&format!("{protocol}/text -d hi {expect}")),
            "hi"
        );
        assert_eq!(site.run_curl(&format!("{protocol}/hop")), "hop");
        assert!(protocol.ends_with(&site.run_curl(&format!("{protocol}/field/host"))));
        let head = site.run_curl(&format!("-I {protocol}"));
        assert!(
            head.contains("content-length: 5\r\n") && head.contains(" GMT\r\n"),
            "{head}"
        );
        for path in ["/broken", "/short"] {
            let line = format!("curl -sS --cacert cert.pem {protocol}{path}");
            assert!(
                !site.directory.run_for_output(&line, b"").status.success(),
                "{line}"
            );
        }
    }
}

#[test]
fn nghttp_and_h2load_pass() {
    let site = TestSite::start();
    for url in [&site.http, &site.https] {
        assert_eq!(
            site.directory.run(&format!("nghttp -m 3 {url}")),
            "hello".repeat(3)
        );
        let sender = site
            .directory
            .run(&format!("h2load -n 3000 -c 3 -m 128 {url}"));
        assert!(sender.contains("3000 succeeded, 0 failed"), "{sender}");
    }
}

#[test]
fn events_arrive_immediately_and_end_with_the_client() {
    for protocol in 0..4 {
        let site = TestSite::start();
        let protocol = &site.list_protocol_arguments()[protocol];
        let text = site.run_curl(&format!(
            "-N {protocol}/events | sed '/^data: one/,$!d; /alive/q'"
        ));
        assert!(
            text.starts_with("data: one\ndata: \ndata: event: two\n\n"),
            "{text}"
        );
        assert!(text.ends_with(": alive\n"), "{text}");
        wait_until("the producer ends", || {
            site.run_curl(&format!("{protocol}/status")) == "ended"
        });
    }
}

#[test]
fn curl_gets_the_status_of_a_request_refused_before_its_upload() {
    let site = TestSite::start();
    for size in [2, 100_000, 3_000_000] {
        fs::write(site.directory.path("upload"), vec![b'x'; size]).unwrap();
        for protocol in site.list_protocol_arguments() {
            for (path, expected) in [("/absent", "404"), ("/ignore-body", "200")].repeat(3) {
                let options = "-o /dev/null -w '%{http_code}' --data-binary @upload";
                let status = site.run_curl(&format!("{options} {protocol}{path}"));
                assert_eq!(status, expected, "{size} bytes, {protocol}");
            }
        }
    }
}
