use tambour::extract::{MatchedPath, NestedPath, OriginalUri, Path, Request};
use tambour::http::{Method, StatusCode, Uri};
use tambour::middleware::{ServiceBuilder, map_request};
use tambour::routing::{MethodFilter, any, get, on, post};
use tambour::{Router, test::TestClient};

use crate::{assert_error, assert_panics, assert_text, route_client};

#[test]
fn each_method_is_routed_to_its_handler() {
    let methods = get(|| "GET")
        .post(|| "POST")
        .put(|| "PUT")
        .patch(|| "PATCH")
        .delete(|| "DELETE");
    let client = route_client(
        "/",
        methods
            .options(|| "OPTIONS")
            .trace(|| "TRACE")
            .connect(|| "CONNECT"),
    );
    for name in [
        "GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT",
    ] {
        assert_text(client.request(name.parse().unwrap(), "/"), name);
    }
    let client = route_client("/", any(|method: Method| method.to_string()));
    assert_text(client.request("PROPFIND".parse().unwrap(), "/"), "PROPFIND");
}

#[test]
fn unrouted_method_gets_405_with_allow() {
    let app = Router::new()
        .route("/", get(|| ()))
        .route("/", on(MethodFilter::PUT.or(MethodFilter::POST), || ()));
    for method in ["DELETE", "PROPFIND"] {
        let response = TestClient::new(app.clone())
            .request(method.parse().unwrap(), "/")
            .send();
        assert_eq!(response.status(), 405);
        assert_eq!(response.headers()["allow"], "GET,HEAD,POST,PUT");
    }
    let app = app.method_not_allowed_fallback((StatusCode::METHOD_NOT_ALLOWED, "not so"));
    let response = TestClient::new(app).delete("/").send();
    assert_eq!(response.headers()["allow"], "GET,HEAD,POST,PUT");
    assert_eq!(response.text(), "not so");
}

#[test]
fn head_is_get_without_the_body_unless_it_has_a_handler() {
    let response = route_client("/", get(|| "four")).head("/").send();
    assert_eq!(response.headers()["content-length"], "4");
    assert_eq!(response.text(), "");
    assert_eq!(
        route_client("/", get(|| "four").head(StatusCode::ACCEPTED))
            .head("/")
            .send()
            .status(),
        202
    );
}

#[test]
fn literals_have_priority_and_wildcards_capture_the_suffix() {
    let client = TestClient::new(
        Router::new()
            .route("/users/me", get("me"))
            .route("/users/{id}", get(|Path(id): Path<String>| id))
            .route(
                "/v{major}.zip/{{x}}",
                get(|Path(major): Path<u8>| major.to_string()),
            )
            .route(
                "/tree/{top}/{*rest}",
                get(|Path((top, rest)): Path<(String, String)>| format!("{top}|{rest}")),
            ),
    );
    assert_text(client.get("/users/me"), "me");
    assert_text(client.get("/users/a%2Fb+c"), "a/b+c");
    assert_text(client.get("/v%31%32.zip/{x}"), "12");
    assert_text(client.get("/tree/a/b//c/"), "a|b//c/");
    for path in ["/users", "/users/", "/users/me/", "/tree/a/"] {
        assert_error(client.get(path), 404, &[]);
    }
}

#[test]
fn non_ascii_route_matches_upper_and_lower_case_escapes() {
    let client = route_client(
        "/café menu/é{pâtisserie fine}",
        get(|Path(item): Path<String>| item),
    );
    assert_text(client.get("/caf%C3%A9%20menu/%C3%A9clair"), "clair");
    assert_text(client.get("/caf%c3%a9%20menu/%c3%a9clair"), "clair");
}

#[test]
fn percent_encoding_does_not_affect_matching() {
    let client = TestClient::new(
        Router::new()
            .route("/~ada", get("tilde"))
            .route("/@ada/v1:batch|x", get("reserved"))
            .route("/caf%C3%A9/%7Bx%7D", get("encoded route"))
            .route("/a/b", get("two segments"))
            .route("/a%2fb", get("one segment"))
            .route("/100%", get("percent"))
            .route("/files/{name}.zip", get(|Path(name): Path<String>| name))
            .nest(
                "/~api",
                Router::new().route("/{id}", get(|Path(id): Path<String>| id)),
            ),
    );
    for (path, expected) in [
        ("/%7Eada", "tilde"),
        ("/%7e%61da", "tilde"),
        ("/%40ada/v1%3Abatch%7cx", "reserved"),
        ("/caf%c3%A9/%7bx%7d", "encoded route"),
        ("/café/{x}", "encoded route"),
        ("/%61/b", "two segments"),
        ("/a%2Fb", "one segment"),
        ("/100%25", "percent"),
        ("/100%", "percent"),
        ("/files/a%2520%2Ezip", "a%20"),
        ("/%7Eapi/%2541", "%41"),
        ("/~api/%%341", "%41"),
        ("/~api/%4%31", "%41"),
    ] {
        assert_text(client.get(path), expected);
    }
    for path in ["/a%252Fb", "/%257Eada", "/~api%2F1", "/%FFada"] {
        assert_error(client.get(path), 404, &[]);
    }
}

#[test]
fn middleware_sees_the_decoded_path_that_matched() {
    let deny_admin = |request: Request| match request.uri().path().starts_with("/admin") {
        true => Err(StatusCode::FORBIDDEN),
        false => Ok(request),
    };
    let show_uris = |uri: Uri, original: OriginalUri| format!("{uri} {}", original.0);
    let routes = Router::new()
        .route("/admin", get("secret"))
        .fallback(show_uris);
    let before_routing = ServiceBuilder::new().layer(map_request(deny_admin));
    for app in [
        routes.clone().layer(map_request(deny_admin)),
        Router::new().fallback_service(before_routing.service(routes)),
    ] {
        let client = TestClient::new(app);
        assert_error(client.get("/%61dmin"), 403, &[]);
        assert_text(
            client.get("/%7Ea%2F%20?%7E"),
            "/~a%2F%20?%7E /%7Ea%2F%20?%7E",
        );
    }
}

fn describe_request(
    uri: Uri,
    original: OriginalUri,
    matched: MatchedPath,
    nested: NestedPath,
    Path(all): Path<Vec<String>>,
) -> String {
    format!(
        "{uri} {} {} {} {all:?}",
        original.0,
        matched.as_str(),
        nested.as_str()
    )
}

#[test]
fn nested_handler_gets_stripped_uri_and_all_parameters() {
    let inner = Router::new()
        .route("/{post}", get(describe_request))
        .route("/", get(describe_request));
    let middle = Router::new().nest("/posts", inner);
    let as_router = Router::new().nest("/users/{user}", middle.clone());
    let as_service = Router::new().nest_service("/users/{user}", middle);
    for client in [as_router, as_service].map(TestClient::new) {
        assert_text(
            client.get("/users/ann/posts/7?x=1"),
            r#"/7?x=1 /users/ann/posts/7?x=1 /users/{user}/posts/{post} /users/{user}/posts ["ann", "7"]"#,
        );
        assert_text(
            client.get("/users/ann/posts"),
            r#"/ /users/ann/posts /users/{user}/posts /users/{user}/posts ["ann"]"#,
        );
    }
}

#[test]
fn innermost_fallback_is_used() {
    let api = Router::new()
        .route("/a", get("a"))
        .fallback(|uri: Uri| format!("api {uri}"));
    let app = Router::new()
        .nest("/api", api)
        .nest("/plain", Router::new().route("/a", get("a")))
        .route("/api/late", get("late"))
        .fallback(|matched: Option<MatchedPath>| format!("top {}", matched.is_some()));
    let client = TestClient::new(Router::new().merge(app));
    assert_text(client.get("/api"), "api /");
    assert_text(client.post("/api/b/c"), "api /b/c");
    assert_text(client.get("/api/late"), "late");
    assert_text(client.get("/apiary"), "top false");
    assert_text(client.get("/plain/b"), "top false");
}

#[test]
fn route_conflict_panics_with_both_paths() {
    let build_router = || Router::<()>::new().route("/users/{id}", get(()));
    assert_panics(
        || build_router().route("/users/{name}", post(())),
        &["`/users/{id}`", "`/users/{name}`", "routing.rs"],
    );
    assert_panics(
        || build_router().merge(build_router()),
        &["`/users/{id}`", "both handle GET"],
    );
    assert_panics(
        || build_router().nest("/users", Router::new().route("/{key}", get(()))),
        &["`/users/{id}`", "`/users/{key}`"],
    );
    assert_panics(
        || build_router().nest_service("/users", Router::new()),
        &["`/users/{id}`", "mount `/users`"],
    );
    assert_panics(
        || {
            build_router()
                .fallback(())
                .merge(Router::new().fallback(()))
        },
        &["fallback"],
    );
    assert_panics(|| get::<_, _, ()>(()).get(()), &["GET"]);
}

#[test]
fn malformed_route_panics() {
    for (path, expected_message) in [
        ("users", "start with `/`"),
        ("/:id", "{name}"),
        ("/{*a}/b", "not valid"),
        ("/{a", "not valid"),
    ] {
        assert_panics(
            || Router::<()>::new().route(path, get(())),
            &[path, expected_message],
        );
    }
}

#[test]
fn each_of_a_thousand_routes_is_matched() {
    let add_route = |app: Router, n| {
        app.route(
            &format!("/r{n}/{{id}}"),
            get(move |Path(id): Path<u32>| format!("{n} {id}")),
        )
    };
    let client = TestClient::new((0..1000).fold(Router::new(), add_route));
    for n in 0..1000 {
        assert_text(client.get(&format!("/r{n}/5")), &format!("{n} 5"));
    }
}

#[test]
fn handler_panic_returns_500_and_next_request_succeeds() {
    let client = route_client("/{n}", get(|Path(n): Path<u32>| (6 / n).to_string()));
    assert_error(client.get("/0"), 500, &[]);
    assert_text(client.get("/2"), "3");
}
