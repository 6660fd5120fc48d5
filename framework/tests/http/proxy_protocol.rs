//! Listeners that expect a PROXY protocol header.

use std::io::Read;
use std::net::SocketAddr;
use std::process::Command;
use std::thread;
use std::time::Duration;

use tambour::extract::ConnectInfo;
use tambour::{Server, routing};

use crate::app;
use crate::support::{Client, TestServer, format_get};

fn start_server(configure: impl FnOnce(Server) -> Server) -> TestServer {
    let get_peer = |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
    let router = app::create_router().route("/peer", routing::get(get_peer));
    TestServer::start_with(router, |server| configure(server.proxy_protocol()))
}

fn encode_v2(version_command: u8, family: u8, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u16).to_be_bytes();
    [
        &b"\r\n\r\n\0\r\nQUIT\n"[..],
        &[version_command, family],
        &len,
        payload,
    ]
    .concat()
}

fn assert_closed_without_response(mut client: Client) {
    // The close is a reset if input was unread.
    let result = client.0.read(&mut [0]).map_err(|error| error.kind());
    assert!(
        matches!(result, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)),
        "{result:?}"
    );
}

#[test]
fn the_header_sets_the_peer_address_however_it_is_fragmented() {
    let server = start_server(|server| server);
    let ipv4 = [192, 0, 2, 1, 192, 0, 2, 2, 1, 0, 0, 80];
    let ipv6 = [
        &[0x20; 16][..],
        &[0; 16],
        &[0, 7, 0, 80],
        &[4, 1, 44],
        &[0; 300],
    ]
    .concat();
    for (header, expected) in [
        (
            b"PROXY TCP4 192.0.2.1 192.0.2.2 5000 80\r\n".to_vec(),
            Some("192.0.2.1:5000"),
        ),
        (
            b"PROXY TCP6 2001:db8::1 ::1 5000 80\r\n".to_vec(),
            Some("[2001:db8::1]:5000"),
        ),
        (b"PROXY UNKNOWN\r\n".to_vec(), None),
        (encode_v2(0x21, 0x11, &ipv4), Some("192.0.2.1:256")),
        (
            encode_v2(0x21, 0x21, &ipv6),
            Some("[2020:2020:2020:2020:2020:2020:2020:2020]:7"),
        ),
        (encode_v2(0x20, 0x11, &ipv4), None),
    ] {
        let input = [&header[..], format_get("/peer").as_bytes()].concat();
        for split_index in [0, 1, 13, header.len() - 1, header.len(), header.len() + 1] {
            let mut client = server.send(&input[..split_index]);
            thread::sleep(Duration::from_millis(2));
            let own_address = client.stream().local_addr().unwrap().to_string();
            let response = client.send(&input[split_index..]).read_response();
            assert_eq!(response.expect_ok(), expected.unwrap_or(&own_address));
            client.assert_reusable();
        }
    }
}

#[test]
fn a_connection_without_a_valid_header_is_closed() {
    let server = start_server(|server| server);
    for header in [
        Vec::new(),
        b"PROXY TCP4 ::1 ::1 1 2\r\n".to_vec(),
        b"PROXY TCP4 192.0.2.1 192.0.2.2 70000 80\r\n".to_vec(),
        [&b"PROXY UNKNOWN "[..], &[b'x'; 100], b"\r\n"].concat(),
        encode_v2(0x31, 0x11, &[0; 12]),
        encode_v2(0x21, 0x11, &[0; 11]),
        encode_v2(0x21, 0x11, &[0; 5000]),
    ] {
        assert_closed_without_response(server.send([header, format_get("/").into()].concat()));
    }
    let server = start_server(|server| server.head_timeout(Duration::from_millis(50)));
    assert_closed_without_response(server.send("PROXY TCP4"));
}

#[test]
fn curl_sends_the_header_and_a_later_listener_needs_none() {
    let mut plain_address = None;
    let server = start_server(|server| {
        let server = server.also_bind("127.0.0.1:0").unwrap();
        plain_address = Some(server.local_addrs()[1]);
        server
    });
    let mut curl = Command::new("curl");
    curl.args([
        "-qsS",
        "--noproxy",
        "*",
        "--max-time",
        "25",
        "--haproxy-protocol",
    ]);
    let output = curl
        .arg(format!("http://{}/", server.address))
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"hello");
    Client::connect(plain_address.unwrap()).assert_reusable();
}
