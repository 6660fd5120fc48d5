use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;

use serde::Deserialize;
use tambour::extract::rejection::JsonRejection;
use tambour::extract::{
    ConnectInfo, DefaultBodyLimit, FromRef, FromRequest, Path, RawPathParams, Request, State,
};
use tambour::http::{HeaderMap, StatusCode};
use tambour::routing::{get, post};
use tambour::{Body, Bytes, Extension, Json, RequestExt, Router, test::TestClient};

use crate::{assert_error, assert_text, route_client};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Size {
    Small,
}

#[derive(Debug, Deserialize)]
#[allow(dead_code)]
struct Order {
    size: Size,
    count: u8,
}

#[test]
fn path_deserializes_values_tuples_structs_and_maps() {
    fn format_path<T: std::fmt::Debug>(Path(value): Path<T>) -> String {
        format!("{value:?}")
    }
    let request_with_two_parameters =
        |methods| route_client("/{count}/{size}", methods).get("/3/small");
    assert_text(
        request_with_two_parameters(get(format_path::<(u8, Size)>)),
        "(3, Small)",
    );
    assert_text(
        request_with_two_parameters(get(format_path::<Order>)),
        "Order { size: Small, count: 3 }",
    );
    assert_text(
        request_with_two_parameters(get(format_path::<BTreeMap<String, String>>)),
        r#"{"count": "3", "size": "small"}"#,
    );
    assert_text(
        request_with_two_parameters(get(|raw: RawPathParams| format!("{:?}", raw.iter().last()))),
        r#"Some(("size", "small"))"#,
    );
    assert_text(
        route_client("/{size}", get(format_path::<Size>)).get("/small"),
        "Small",
    );
    assert_text(
        route_client("/", get(|path: Option<Path<u8>>| format!("{path:?}"))).get("/"),
        "None",
    );

    let client = route_client("/{count}/{size}", get(format_path::<(u8, Size)>));
    assert_error(
        client.get("/300/small"),
        400,
        &["count", "`300`", "u8", "too large"],
    );
    assert_error(client.get("/3/huge"), 400, &["size", "`huge`", "`small`"]);
    assert_error(client.get("/3/%FF"), 400, &["size", "utf-8"]);
    assert_error(
        request_with_two_parameters(get(format_path::<u8>)),
        500,
        &["takes 1", "there are 2"],
    );
}

fn create_orders_client() -> TestClient {
    route_client(
        "/",
        post(|Json(orders): Json<Vec<Order>>| orders.len().to_string()),
    )
}

const ORDERS: &str = r#"[{"size": "small", "count": 1}]"#;

#[test]
fn json_accepts_media_type_variants_and_bom() {
    let content_types = [
        "application/json",
        "Application/JSON ; charset=\"UTF-8\"",
        "application/merge-patch+json;v=2",
    ];
    for content_type in content_types {
        for body in [ORDERS.to_owned(), format!("\u{feff}{ORDERS}\r\n")] {
            assert_text(
                create_orders_client()
                    .post("/")
                    .header("content-type", content_type)
                    .body(body),
                "1",
            );
        }
    }
    let latin1 = route_client("/", post(|Json(text): Json<String>| text))
        .post("/")
        .body(&b"\"caf\xe9\""[..]);
    assert_text(
        latin1.header("content-type", "application/json; charset=ISO-8859-1"),
        "café",
    );
}

#[test]
fn invalid_json_reports_status_field_and_cause() {
    let send = |body: &[u8]| {
        create_orders_client()
            .post("/")
            .header("content-type", "application/json")
            .body(body.to_vec())
    };
    assert_error(
        send(br#"[{"size": "small", "count": "x"}]"#),
        422,
        &["[0].count", "expected u8"],
    );
    assert_error(
        send(br#"[{"size": "small"}]"#),
        422,
        &["missing field `count`"],
    );
    assert_error(send(br#"[{"size": "#), 400, &["EOF"]);
    assert_error(send(b"[] []"), 400, &["trailing"]);
    assert_error(send(b"\xff\xfe[\0]\0"), 400, &["UTF-8"]);
    assert_error(
        create_orders_client().post("/").body(ORDERS),
        415,
        &["application/json", "has none"],
    );
    assert_error(
        create_orders_client()
            .post("/")
            .header("content-type", "text/plain")
            .body(ORDERS),
        415,
        &["text/plain"],
    );

    let nested = route_client("/", post(|_: Json<serde_json::Value>| ()))
        .post("/")
        .body("[".repeat(100_000));
    assert_error(
        nested.header("content-type", "application/json"),
        400,
        &["recursion limit"],
    );
}

#[test]
fn option_allows_absence_and_result_exposes_the_rejection() {
    let client = route_client(
        "/",
        post(|body: Option<Json<u8>>| format!("{:?}", body.map(|body| body.0))),
    );
    assert_text(client.post("/"), "None");
    assert_text(client.post("/").json(&7), "Some(7)");
    assert_error(client.post("/").json(&"x"), 422, &[]);

    let is_data_error = |body: Result<Json<u8>, JsonRejection>| {
        matches!(body, Err(JsonRejection::JsonDataError(_))).to_string()
    };
    assert_text(
        route_client("/", post(is_data_error)).post("/").json(&"x"),
        "true",
    );
}

#[test]
fn buffered_bodies_are_limited_and_streamed_ones_are_not() {
    let build_large_body = || Body::from_reader(std::io::repeat(b'x').take(3 << 20));
    let get_length = |body: Bytes| body.len().to_string();
    assert_error(
        route_client("/", post(get_length))
            .post("/")
            .body(build_large_body()),
        413,
        &["2097152"],
    );
    assert_text(
        route_client("/", post(get_length).layer(DefaultBodyLimit::max(3 << 20)))
            .post("/")
            .body(build_large_body()),
        "3145728",
    );
    let count_bytes =
        |mut body: Body| std::io::copy(&mut body, &mut std::io::sink()).map(|len| len.to_string());
    assert_text(
        route_client("/", post(count_bytes))
            .post("/")
            .body(build_large_body()),
        "3145728",
    );
    assert_error(
        route_client("/", post(|text: String| text))
            .post("/")
            .body(vec![0xff]),
        400,
        &["UTF-8"],
    );
}

#[test]
fn state_supports_substates_and_nested_routers() {
    #[derive(Clone)]
    struct App(u32);
    impl FromRef<App> for u32 {
        fn from_ref(app: &App) -> u32 {
            app.0
        }
    }
    let inner = Router::new()
        .route("/", get(|State(text): State<&'static str>| text))
        .with_state("own");
    let add_states = |State(app): State<App>, State(n): State<u32>| (app.0 + n).to_string();
    let client = TestClient::new(
        Router::new()
            .route("/", get(add_states))
            .nest("/inner", inner)
            .with_state(App(21)),
    );
    assert_text(client.get("/"), "42");
    assert_text(client.get("/inner"), "own");
}

#[test]
fn headers_and_peer_address_are_extracted() {
    let format_request =
        |headers: HeaderMap, ConnectInfo(peer): ConnectInfo<SocketAddr>, request: Request| {
            format!("{:?} {peer} {:?}", headers["x-a"], request.headers()["x-a"])
        };
    let request = route_client("/", get(format_request))
        .get("/")
        .header("X-A", "1")
        .peer("192.0.2.1:9".parse().unwrap());
    assert_text(request, r#""1" 192.0.2.1:9 "1""#);
    assert_error(
        route_client("/", get(|_: Extension<u64>| ())).get("/"),
        500,
        &["u64", ".layer(Extension"],
    );
}

#[test]
fn custom_extractor_composes_and_keeps_the_body_limit() {
    struct Even(u32);
    impl<S> FromRequest<S> for Even {
        type Rejection = StatusCode;

        fn from_request(mut request: Request, _: &S) -> Result<Self, StatusCode> {
            let Path(base) = request
                .extract_parts::<Path<u32>>()
                .map_err(|error| error.status())?;
            let Json(n) = request
                .extract::<Json<u32>, _>()
                .map_err(|error| error.status())?;
            if n % 2 == 0 {
                Ok(Self(base + n))
            } else {
                Err(StatusCode::CONFLICT)
            }
        }
    }
    let client = route_client(
        "/{base}",
        post(|Even(n): Even| n.to_string()).layer(DefaultBodyLimit::max(2)),
    );
    assert_text(client.post("/100").json(&12), "112");
    assert_error(client.post("/100").json(&13), 409, &[]);
    assert_error(client.post("/100").json(&120), 413, &[]);
}

#[test]
fn text_is_decoded_in_its_declared_charset() {
    let client = route_client("/", post(|text: String| text));
    let send = |parameters: &str, body: &'static [u8]| {
        client
            .post("/")
            .header("content-type", format!("text/plain{parameters}"))
            .body(body)
    };
    for (parameters, body, expected) in [
        ("; charset=windows-1252", &b"Zo\xeb \x805"[..], "Zoë €5"),
        ("; charset=ISO-8859-1", b"Zo\xeb \x805", "Zoë €5"),
        ("; charset=\"Shift_JIS\"", b"\x93\xfa\x96\x7b", "日本"),
        ("; charset=koi8-r", b"\xc4\xc1", "да"),
        ("; charset=UTF-16", b"\xfe\xff\0h\0\xe9", "hé"),
        ("; charset=UTF-16", b"h\0\xe9\0", "hé"),
        ("; charset=utf-16be", b"\0h\0i", "hi"),
        ("", b"\xff\xfeh\0i\0", "hi"),
        ("", b"\xef\xbb\xbfa,b", "a,b"),
    ] {
        assert_text(send(parameters, body), expected);
    }
    assert_error(send("; charset=Shift_JIS", b"\x93"), 400, &["shift_jis"]);
    assert_error(send("; charset=UTF-32", b"a\0\0\0"), 415, &["UTF-32"]);

    let json = route_client("/", post(|Json(text): Json<String>| text)).post("/");
    let json = json.header("content-type", "application/json; charset=utf-16");
    assert_text(json.body(&b"\"\0\xe9\0\"\0"[..]), "é");
}

#[test]
fn parsing_extractors_reject_a_content_encoding() {
    const FORM: &str = "application/x-www-form-urlencoded";
    for (methods, content_type) in [
        (post(|_: String| ()), "text/plain"),
        (post(|_: Json<u8>| ()), "application/json"),
        (post(|_: tambour::Form<Vec<(String, String)>>| ()), FORM),
        (post(|_: tambour::extract::RawForm| ()), FORM),
        #[cfg(feature = "multipart")]
        (
            post(|_: tambour::extract::Multipart| ()),
            "multipart/form-data; boundary=b",
        ),
    ] {
        let client = route_client("/", methods);
        let send = |coding| {
            let request = client.post("/").header("content-type", content_type);
            request.header("content-encoding", coding).body("1")
        };
        for coding in ["gzip", "identity, br"] {
            assert_error(send(coding), 415, &["Content-Encoding"]);
            assert_eq!(send(coding).send().headers()["accept-encoding"], "identity");
        }
        // Some clients put a charset in this header.
        for coding in ["Identity", "", "UTF-8"] {
            assert_text(send(coding), "");
        }
    }
    let raw = route_client("/", post(|body: Bytes| body)).post("/");
    assert_text(raw.header("content-encoding", "gzip").body("raw"), "raw");
}
