//! `ClientIp`, `TypedHeader` and rate limits.

use std::io::{self, Read, Write};
use std::net::SocketAddr;

use tambour::extract::{ClientIp, Request, TrustedProxy};
use tambour::middleware::map_request;
use tambour::routing::get;
use tambour::test::TestClient;
use tambour::{Router, Server};

use crate::assert_text;

/// The address must survive middleware that changes the header, and an inner router.
fn build_whoami() -> Router {
    let remove_header = |mut request: Request| {
        request.headers_mut().remove("x-forwarded-for");
        request
    };
    let inner = Router::new().route("/", get(|ClientIp(ip): ClientIp| ip.to_string()));
    Router::new()
        .fallback_service(inner)
        .layer(map_request(remove_header))
}

#[test]
fn forwarded_for_is_read_from_the_right_through_trusted_hops() {
    let proxies = ["10.0.0.0/8", "fd00::1"].map(|proxy| proxy.parse().unwrap());
    let client = TestClient::new(build_whoami()).trusted_proxies(proxies);
    for (peer, header_lines, expected) in [
        ("192.0.2.9:1", &["198.51.100.1"][..], "192.0.2.9"),
        ("10.0.0.1:1", &[], "10.0.0.1"),
        (
            "10.0.0.1:1",
            &["198.51.100.1, 192.0.2.1,10.0.0.2"],
            "192.0.2.1",
        ),
        (
            "10.0.0.1:1",
            &["198.51.100.1", "192.0.2.1", "fd00::1"],
            "192.0.2.1",
        ),
        ("10.0.0.1:1", &["10.0.0.3, 192.0.2.1:4711"], "192.0.2.1"),
        ("10.0.0.1:1", &["10.0.0.3, 10.0.0.2"], "10.0.0.3"),
        ("10.0.0.1:1", &["é, 192.0.2.1"], "192.0.2.1"),
        (
            "10.0.0.1:1",
            &["198.51.100.1, unknown, 10.0.0.2"],
            "10.0.0.2",
        ),
        ("[::ffff:10.0.0.1]:1", &["::ffff:192.0.2.1"], "192.0.2.1"),
        ("[fd00::1]:1", &["[2001:db8::1]:443"], "2001:db8::1"),
        ("[fd00::1]:1", &["[2001:db8::1]"], "2001:db8::1"),
    ] {
        let request = client.get("/").peer(peer.parse::<SocketAddr>().unwrap());
        let request = header_lines.iter().fold(request, |request, line| {
            request.header("x-forwarded-for", *line)
        });
        assert_text(request, expected);
    }
    let error = "10.0.0.0/33".parse::<TrustedProxy>().unwrap_err();
    assert!(error.to_string().contains("`10.0.0.0/33`"));
}

#[test]
fn server_trusts_only_the_configured_proxies() -> io::Result<()> {
    fn exchange(mut stream: impl Read + Write) -> String {
        stream
            .write_all(b"GET / HTTP/1.0\r\nx-forwarded-for: 192.0.2.1\r\n\r\n")
            .unwrap();
        io::read_to_string(stream)
            .unwrap()
            .split_once("\r\n\r\n")
            .unwrap()
            .1
            .to_owned()
    }
    let directory = tempfile::tempdir()?;
    let socket_path = directory.path().join("socket");
    for (proxy, expected_over_tcp, is_unix_trusted) in [
        (None, "127.0.0.1", false),
        (Some("127.0.0.0/8"), "192.0.2.1", false),
        (Some("unix"), "127.0.0.1", true),
    ] {
        let mut server = Server::bind("127.0.0.1:0")?
            .also_bind_unix(&socket_path)?
            .workers(1)
            .handle_signals(false);
        if let Some(proxy) = proxy {
            server = server.trusted_proxies([proxy.parse()?]);
        }
        let (address, handle) = (server.local_addr()?, server.handle());
        let server_thread = std::thread::spawn(|| server.serve(build_whoami()));
        assert_eq!(
            exchange(std::net::TcpStream::connect(address)?),
            expected_over_tcp
        );
        let over_unix = exchange(std::os::unix::net::UnixStream::connect(&socket_path)?);
        assert_eq!(over_unix == "192.0.2.1", is_unix_trusted, "{over_unix}");
        handle.shutdown();
        server_thread.join().unwrap()?;
    }
    Ok(())
}

#[cfg(feature = "headers")]
#[test]
fn typed_header_is_extracted_rejected_and_sent() {
    use tambour::TypedHeader;
    use tambour::headers::{Authorization, CacheControl, ContentLength, authorization::Bearer};

    let show_token = |auth: TypedHeader<Authorization<Bearer>>,
                      len: Option<TypedHeader<ContentLength>>| {
        (
            TypedHeader(CacheControl::new().with_no_store()),
            format!("{} {}", auth.token(), len.is_some()),
        )
    };
    let client = crate::route_client("/", get(show_token));
    let authorized = || client.get("/").header("authorization", "bearer abc");
    assert_text(authorized(), "abc false");
    assert_eq!(authorized().send().headers()["cache-control"], "no-store");
    crate::assert_error(
        authorized().header("content-length", "x"),
        400,
        &["`content-length`", "malformed"],
    );
    crate::assert_error(client.get("/"), 400, &["`authorization`", "missing"]);
    let basic = client
        .get("/")
        .header("authorization", "Basic secret")
        .send();
    assert_eq!(basic.text(), "The header `authorization` is malformed");
}

#[cfg(feature = "rate-limit")]
mod rate_limit {
    use std::time::Duration;

    use tambour::middleware::RateLimitLayer;

    use super::*;
    use crate::{assert_panics, route_client};

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn each_client_network_has_one_allowance_across_routes() {
        let app = Router::new().route("/a", get(())).route("/b", get(()));
        let app = app
            .layer(RateLimitLayer::new(2, HOUR))
            .map_error(tambour::response::ProblemDetails::from);
        let client = TestClient::new(app);
        let send = |path, peer: &str| client.get(path).peer(peer.parse().unwrap()).send();
        for (path, peer, expected_status) in [
            ("/a", "192.0.2.1:1", 200),
            ("/b", "192.0.2.1:2", 200),
            ("/a", "192.0.2.1:3", 429),
            ("/a", "192.0.2.2:1", 200),
            ("/a", "[2001:db8::1]:1", 200),
            ("/a", "[2001:db8::2]:1", 200),
            ("/a", "[2001:db8::3]:1", 429),
            ("/a", "[2001:db8:0:1::3]:1", 200),
        ] {
            assert_eq!(send(path, peer).status(), expected_status, "{path} {peer}");
        }
        let response = send("/b", "192.0.2.1:1");
        let retry_after: u64 = response.headers()["retry-after"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        assert!((1700..=1800).contains(&retry_after), "{retry_after}");
        assert_eq!(response.json::<serde_json::Value>()["kind"], "rate_limited");
    }

    #[test]
    fn flood_of_new_keys_does_not_reset_a_limited_key() {
        let limit = RateLimitLayer::new(1, HOUR)
            .burst(3)
            .max_keys(16)
            .key_by(|request| request.uri().clone());
        let client = route_client("/{key}", get(()).layer(limit));
        let get_status = |path: &str| client.get(path).send().status();
        assert_eq!(
            [(); 4].map(|()| get_status("/limited")),
            [200, 200, 200, 429]
        );
        for key in 0..200 {
            assert_eq!(get_status(&format!("/{key}")), 200);
        }
        assert_eq!(get_status("/limited"), 429);
    }

    #[test]
    fn allowance_is_replenished() {
        let client = route_client(
            "/",
            get(()).layer(RateLimitLayer::new(1, Duration::from_millis(20))),
        );
        for _ in 0..3 {
            tambour_services::wait_until("a request is accepted", || {
                client.get("/").send().status() == 200
            });
        }
        assert_panics(|| RateLimitLayer::new(0, HOUR), &["0 requests"]);
    }
}
