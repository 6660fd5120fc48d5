use tambour::extract::cookie::{Cookie, CookieJar, Key, PrivateCookieJar, SignedCookieJar};
use tambour::response::IntoResponse;
use tambour::routing::get;

use crate::{assert_text, route_client};

#[test]
fn arbitrary_text_round_trips() {
    const TEXT: &str = "a; Domain=evil\r\né 100%";
    let response = route_client("/", get(|jar: CookieJar| jar.add(("note", TEXT))))
        .get("/")
        .header("cookie", "old=1")
        .send();
    let set_cookie: Vec<_> = response.headers().get_all("set-cookie").iter().collect();
    assert_eq!(set_cookie.len(), 1);
    assert!(!set_cookie[0].as_bytes().contains(&b';'));

    let reader = route_client(
        "/",
        get(|jar: CookieJar| jar.get("note").unwrap().value().to_owned()),
    );
    assert_text(reader.get("/").header("cookie", set_cookie[0]), TEXT);
    let malformed = reader
        .get("/")
        .header("cookie", &b"junk; bad=\xff;;note=first"[..])
        .header("cookie", "note=second");
    assert_text(malformed, "first");
}

#[test]
fn removal_expires_the_cookie_on_its_path() {
    let log_out = |jar: CookieJar| (jar.remove(Cookie::build("session").path("/app")), "bye");
    let response = route_client("/", get(log_out)).get("/").send();
    let set_cookie = response.headers()["set-cookie"].to_str().unwrap();
    assert!(
        set_cookie.starts_with("session=; Path=/app; Max-Age=0"),
        "{set_cookie}"
    );
}

/// The `Set-Cookie` values of `jar`, without `Expires`.
fn list_set_cookies(jar: impl IntoResponse) -> Vec<String> {
    let response = jar.into_response();
    let values = response.headers().get_all("set-cookie").iter();
    values
        .map(|value| {
            value
                .to_str()
                .unwrap()
                .split("; Expires")
                .next()
                .unwrap()
                .to_owned()
        })
        .collect()
}

#[test]
fn prefixed_cookies_get_the_attributes_that_browsers_require() {
    for (name, attributes) in [
        ("__Host-id", "Secure; Path=/"),
        ("__host-id", "Secure; Path=/"),
        ("__Secure-id", "Secure"),
        ("__Http-id", "HttpOnly; Secure"),
        ("__Host-Http-id", "HttpOnly; Secure; Path=/"),
    ] {
        assert_eq!(
            list_set_cookies(CookieJar::new().remove(name)),
            [format!("{name}=; {attributes}; Max-Age=0")]
        );
        assert_eq!(
            list_set_cookies(CookieJar::new().add((name, "1"))),
            [format!("{name}=1; {attributes}")]
        );
    }
    let with_domain = Cookie::build(("__Host-id", "1")).domain("example.com");
    assert_eq!(
        CookieJar::new().add(with_domain).into_response().status(),
        500
    );
}

#[test]
fn changes_to_one_name_with_different_scopes_are_all_sent() {
    let build = |value, path| Cookie::build(("id", value)).path(path);
    let jar = CookieJar::new()
        .add(build("1", "/"))
        .add(build("2", "/"))
        .remove(build("", "/old"))
        .remove(build("", "/").domain("example.com"));
    assert_eq!(jar.get("id").map(Cookie::value), Some("2"));
    assert_eq!(
        list_set_cookies(jar.clone()),
        [
            "id=2; Path=/",
            "id=; Path=/old; Max-Age=0",
            "id=; Path=/; Domain=example.com; Max-Age=0"
        ]
    );
    assert_eq!(jar.remove(build("", "/")).iter().count(), 0);
}

#[test]
fn path_and_domain_cannot_add_attributes() {
    let cookie = || Cookie::build(("id", "1"));
    let jar = CookieJar::new().add(cookie().path("/café; Domain=x"));
    assert_eq!(list_set_cookies(jar), ["id=1; Path=/caf%C3%A9"]);
    let jar = CookieJar::new().add(cookie().domain("x; Secure"));
    assert_eq!(list_set_cookies(jar), ["id=1; Domain=x"]);
}

#[test]
fn keyed_jars_accept_only_cookies_made_with_their_key() {
    const TEXT: &str = "ada; é";
    let create_client = |key: Key| {
        let format_value = |cookie: Option<Cookie>| {
            cookie.map_or("none".to_owned(), |cookie| cookie.value().to_owned())
        };
        let signed = get(move |jar: SignedCookieJar| format_value(jar.get("__Host-id")))
            .post(|jar: SignedCookieJar| jar.add(("__Host-id", TEXT)))
            .delete(|jar: SignedCookieJar| jar.remove("__Host-id"));
        let private = get(move |jar: PrivateCookieJar| format_value(jar.iter().next()))
            .post(|jar: PrivateCookieJar| jar.add(("__Host-id", TEXT)))
            .delete(|jar: PrivateCookieJar| jar.remove("__Host-id"));
        let app = tambour::Router::new()
            .route("/signed", signed)
            .route("/private", private);
        tambour::test::TestClient::new(app.with_state(key))
    };
    let (client, other_key_client) = (
        create_client(Key::generate()),
        create_client(Key::generate()),
    );
    for (path, is_readable) in [("/signed", true), ("/private", false)] {
        let response = client.post(path).send();
        let set_cookie = response.headers()["set-cookie"].to_str().unwrap();
        let pair = set_cookie.strip_suffix("; Secure; Path=/").unwrap();
        assert_eq!(pair.contains("ada%3B"), is_readable);
        assert_text(client.get(path).header("cookie", pair), TEXT);
        assert_text(other_key_client.get(path).header("cookie", pair), "none");
        for forged in [format!("{pair}x"), "__Host-id=ada".to_owned()] {
            assert_text(client.get(path).header("cookie", forged), "none");
        }
        let removal = client.delete(path).send();
        assert!(
            removal.headers()["set-cookie"]
                .as_bytes()
                .starts_with(b"__Host-id=; Secure; Path=/; Max-Age=0")
        );
    }
}
