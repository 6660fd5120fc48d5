use std::collections::HashMap;
use std::io;

use tambour::http::{HeaderMap, StatusCode};
use tambour::response::{
    AppendHeaders, ContentDisposition, Html, IntoResponse, NoContent, Redirect, Response,
};
use tambour::{Body, Bytes, Extension, Form, Json};

fn summarize(value: impl IntoResponse) -> String {
    let (head, body) = value.into_response().into_parts();
    let content_type = head
        .headers
        .get("content-type")
        .map_or("-", |content_type| content_type.to_str().unwrap());
    format!(
        "{} {content_type} {}",
        head.status.as_u16(),
        io::read_to_string(body).unwrap()
    )
}

#[test]
fn each_type_has_its_status_and_content_type() {
    assert_eq!(summarize(()), "200 - ");
    assert_eq!(summarize(NoContent), "204 - ");
    assert_eq!(summarize("a"), "200 text/plain; charset=utf-8 a");
    assert_eq!(
        summarize(Bytes::from("a")),
        "200 application/octet-stream a"
    );
    assert_eq!(summarize(b"a"), "200 application/octet-stream a");
    assert_eq!(summarize(Html("<p>")), "200 text/html; charset=utf-8 <p>");
    assert_eq!(summarize(Json([1])), "200 application/json [1]");
    assert_eq!(
        summarize(Form([("a", "b c")])),
        "200 application/x-www-form-urlencoded a=b+c"
    );
    assert_eq!(summarize(Body::from_reader(&b"read"[..])), "200 - read");
    assert_eq!(
        summarize(Response::builder().status(418).body("tea")),
        "418 - tea"
    );
    assert_eq!(
        summarize(Err::<(), _>((StatusCode::GONE, "gone"))),
        "410 text/plain; charset=utf-8 gone"
    );
}

#[test]
fn tuple_applies_its_status_and_parts() {
    let map = HeaderMap::from_iter([("x-map".parse().unwrap(), "1".parse().unwrap())]);
    let links = AppendHeaders([("link", "a"), ("link", "b")]);
    let response = (
        StatusCode::CREATED,
        [("content-type", "text/csv")],
        map,
        links,
        Extension(7_u8),
        "a,b",
    )
        .into_response();
    assert_eq!(response.headers()["x-map"], "1");
    assert_eq!(
        response
            .headers()
            .get_all("link")
            .iter()
            .collect::<Vec<_>>(),
        ["a", "b"]
    );
    assert_eq!(response.extensions().get(), Some(&7_u8));
    assert_eq!(summarize(response), "201 text/csv a,b");
}

const INTERNAL_ERROR: &str = "500 text/plain; charset=utf-8 Internal Server Error";

#[test]
fn response_build_error_is_500_regardless_of_tuple_status() {
    let build_unserializable = || Json(HashMap::from([((1, 2), 3)]));
    assert_eq!(
        summarize((StatusCode::CREATED, build_unserializable())),
        INTERNAL_ERROR
    );
    assert_eq!(
        summarize((
            StatusCode::CREATED,
            [("content-type", "a/b")],
            build_unserializable()
        )),
        INTERNAL_ERROR
    );
    assert_eq!(
        summarize((
            StatusCode::CREATED,
            ([("x-name", "a\r\nset-cookie: b")], "made")
        )),
        INTERNAL_ERROR
    );
}

#[test]
fn internal_error_text_is_not_sent_to_the_client() {
    assert_eq!(
        summarize(io::Error::other("password=hunter2")),
        INTERNAL_ERROR
    );
    assert_eq!(
        summarize(tambour::BoxError::from("password=hunter2")),
        INTERNAL_ERROR
    );
}

#[test]
fn redirect_target_cannot_inject_a_header() {
    let response = Redirect::permanent("/\\a b\r\nx: y?q=%20").into_response();
    assert_eq!(response.status(), 308);
    assert_eq!(
        response.headers()["location"],
        "/%5Ca%20b%0D%0Ax:%20y?q=%20"
    );
}

#[test]
fn redirect_target_is_a_valid_uri_reference() {
    for (target, expected) in [
        ("/a|b?q={\"c\"}", "/a%7Cb?q=%7B%22c%22%7D"),
        ("/<^`>", "/%3C%5E%60%3E"),
        ("/100%/%4/%41", "/100%25/%254/%41"),
        ("/a#b#c", "/a#b%23c"),
        (
            "http://u@[::1]:80/a;b=~!$&'()*+,?c[]=/?#d",
            "http://u@[::1]:80/a;b=~!$&'()*+,?c[]=/?#d",
        ),
    ] {
        assert_eq!(Redirect::to(target).location(), expected);
    }
}

#[test]
fn header_value_may_be_non_ascii_text() {
    let text = String::from("attachment; filename=\"résumé.pdf\"");
    for response in [
        [("x-name", text.clone())].into_response(),
        [("x-name", text.as_str())].into_response(),
        AppendHeaders([("x-name", &text)]).into_response(),
    ] {
        assert_eq!(response.status(), 200);
        assert_eq!(response.headers()["x-name"].as_bytes(), text.as_bytes());
    }
}

#[test]
fn content_disposition_encodes_any_file_name() {
    for (file_name, expected) in [
        ("my report.pdf", r#"inline; filename="my report.pdf""#),
        (
            "é €.pdf",
            r#"inline; filename="_ _.pdf"; filename*=UTF-8''%C3%A9%20%E2%82%AC.pdf"#,
        ),
        (
            "a\";\\\r\n%41",
            r#"inline; filename="a______41"; filename*=UTF-8''a%22%3B%5C%0D%0A%2541"#,
        ),
    ] {
        let response = (ContentDisposition::inline(file_name), ()).into_response();
        assert_eq!(response.headers()["content-disposition"], expected);
    }
}
