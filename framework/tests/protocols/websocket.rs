use std::io::Read;
use std::net::SocketAddr;
use std::time::Duration;

use tambour::Server;

use crate::app::{TestSite, python_tests};
use crate::support::{Client, SeededRng, format_get};

const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

python_tests!("websocket.py":
    messages_of_every_size_are_echoed,
    either_side_can_close,
    a_close_that_does_not_fit_a_frame_still_reports_a_failure,
    the_default_limit_is_16_mib,
    a_limit_and_a_subprotocol_can_be_chosen,
    two_tasks_read_and_write_at_once,
    shutdown_closes_with_1001,
    an_idle_client_that_answers_pings_stays_connected(|server: Server| server.idle_timeout(SHORT_TIMEOUT * 10)),
);

/// The example in RFC 6455, section 1.3.
const HANDSHAKE: &str = "GET /ws HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\n\
    Upgrade: WebSocket\r\nSec-WebSocket-Version: 13\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n";

fn connect(site: &TestSite) -> Client {
    let address: SocketAddr = site.http["http://".len()..].parse().unwrap();
    Client::connect(address)
}

/// Opens a WebSocket, with `initial_frames` in the same packet.
fn open_websocket(site: &TestSite, initial_frames: &[u8]) -> Client {
    let mut client = connect(site);
    let head = client
        .send([HANDSHAKE.as_bytes(), initial_frames].concat())
        .read_head();
    assert_eq!(
        head.get_field("sec-websocket-accept"),
        Some("s3pPLMBiTxaQ9kYGzzhZRbK+xOo=")
    );
    client
}

fn encode_frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mask = [7, 11, 13, 17];
    let masked = payload
        .iter()
        .zip(mask.iter().cycle())
        .map(|(byte, key)| byte ^ key);
    [first, 0x80 | payload.len() as u8]
        .into_iter()
        .chain(mask)
        .chain(masked)
        .collect()
}

fn read_frame(client: &mut Client) -> (u8, Vec<u8>) {
    let mut head = [0; 2];
    client.0.read_exact(&mut head).unwrap();
    let mut payload = vec![0; head[1].into()];
    client.0.read_exact(&mut payload).unwrap();
    (head[0], payload)
}

#[test]
fn frames_may_be_split_anywhere() {
    let (site, mut rng, text) = (TestSite::start(), SeededRng(6455), "déjà vu".as_bytes());
    let bytes = [
        encode_frame(0x01, &text[..2]),
        encode_frame(0x89, b"ping"),
        encode_frame(0x80, &text[2..]),
    ]
    .concat();
    for split_index in 0..bytes.len() {
        let (initial_frames, mut rest) = bytes.split_at(split_index);
        let mut client = open_websocket(&site, initial_frames);
        while !rest.is_empty() {
            client.send(rest.split_off(..1 + rng.next_below(rest.len())).unwrap());
        }
        assert_eq!(read_frame(&mut client), (0x8a, b"ping".into()));
        assert_eq!(read_frame(&mut client), (0x81, text.into()));
    }
}

#[test]
fn a_bad_frame_closes_with_its_code() {
    let site = TestSite::start();
    for (bytes, code) in [
        (vec![0x81, 0], 1002u16),
        (encode_frame(0xc1, b""), 1002),
        (encode_frame(0x83, b""), 1002),
        (encode_frame(0x80, b""), 1002),
        (encode_frame(0x09, b""), 1002),
        (
            [encode_frame(0x01, b""), encode_frame(0x81, b"")].concat(),
            1002,
        ),
        (encode_frame(0x88, &[3]), 1002),
        (encode_frame(0x88, &1005u16.to_be_bytes()), 1002),
        (encode_frame(0x81, &[0xff]), 1007),
        ([&[0x82][..], &[0xff; 13]].concat(), 1009),
    ] {
        let mut client = open_websocket(&site, &bytes);
        let (first, payload) = read_frame(&mut client);
        assert_eq!(
            (first, &payload[..2]),
            (0x88, &code.to_be_bytes()[..]),
            "{bytes:x?}"
        );
        client.assert_closed();
    }
}

#[test]
fn an_invalid_handshake_is_refused_with_the_cause() {
    let site = TestSite::start();
    for (request, status, cause) in [
        (format_get("/ws"), 426, "Upgrade: websocket"),
        (HANDSHAKE.replace("13", "8"), 426, "Version: 13"),
        (HANDSHAKE.replace("==", ""), 400, "Sec-WebSocket-Key"),
    ] {
        let response = connect(&site).send(request).read_response();
        assert!(
            response.status == status && response.text().contains(cause),
            "{response:?}"
        );
    }
}

#[test]
fn a_client_that_answers_no_ping_is_dropped() {
    let site = TestSite::start_with(|server| {
        server
            .idle_timeout(SHORT_TIMEOUT * 10)
            .stall_timeout(SHORT_TIMEOUT)
    });
    let mut client = open_websocket(&site, b"");
    assert_eq!(read_frame(&mut client).0, 0x89);
    let error = client.0.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
}

fn send_handshake(site: &TestSite, path: &str, host: &str, origin: &str) -> u16 {
    let fields = format!("Host: {host}\r\nOrigin: {origin}");
    let request = HANDSHAKE.replace("Host: a", &fields).replace("/ws", path);
    connect(site).send(request).read_head().status
}

#[test]
fn a_foreign_origin_gets_403() {
    let site = TestSite::start();
    for (host, origin, expected) in [
        ("a", "http://a", 101),
        ("A:8443", "https://a:8443", 101),
        ("a:443", "https://a", 101),
        ("[::1]:8080", "http://[::1]:8080", 101),
        ("a", "https://b", 403),
        ("a", "https://a.b", 403),
        ("a", "https://b.a", 403),
        ("a", "https://a:8443", 403),
        ("a:443", "http://a", 403),
        ("a", "https://a@b", 403),
        ("a", "null", 403),
        ("a", "", 403),
        ("a", "https://a\r\nOrigin: https://b", 403),
    ] {
        assert_eq!(
            send_handshake(&site, "/ws", host, origin),
            expected,
            "{host} from {origin}"
        );
    }
}

#[test]
fn a_route_can_allow_foreign_origins() {
    let site = TestSite::start();
    for (path, origin, expected) in [
        ("/allow-list", "https://b", 101),
        ("/allow-list", "http://a", 101),
        ("/allow-list", "http://b", 403),
        ("/allow-any", "null", 101),
    ] {
        assert_eq!(
            send_handshake(&site, path, "a", origin),
            expected,
            "{path} from {origin}"
        );
    }
}
