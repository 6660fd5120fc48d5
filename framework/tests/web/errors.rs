use std::collections::BTreeMap;
use std::error::Error;
use std::io;

use serde_json::{Value, json};
use tambour::extract::{DefaultBodyLimit, Path, Query};
use tambour::http::StatusCode;
use tambour::middleware::{CorsLayer, RequestBodyLimitLayer, RequestIdLayer};
use tambour::response::{HttpError, HttpErrorKind, IntoResponse, ProblemDetails};
use tambour::routing::{get, post};
use tambour::test::TestClient;
use tambour::{Form, Json, Router};

use crate::assert_error;

type Counts = BTreeMap<String, Vec<u8>>;

fn build_routes() -> Router {
    Router::new()
        .route("/path/{id}", get(|_: Path<u8>| ()))
        .route("/query", get(|_: Query<Counts>| ()))
        .route("/json", post(|_: Json<Counts>| ()))
        .route("/form", post(|_: Form<Counts>| ()))
        .route(
            "/buffered",
            post(|_: String| ()).layer(DefaultBodyLimit::max(1)),
        )
        .route("/limited", post(()).layer(RequestBodyLimitLayer::new(1)))
        .route("/io", get(|| io::Error::other("password=hunter2")))
        .route("/panic", get(|| -> String { panic!("password=hunter2") }))
        .route("/own", get((StatusCode::NOT_FOUND, "own text")))
}

#[test]
fn every_framework_error_becomes_problem_details() {
    // `map_error` comes first, to show that it covers routes and layers that are added later.
    let app = Router::new()
        .map_error(ProblemDetails::from)
        .merge(build_routes());
    let client = TestClient::new(app.layer((RequestIdLayer::new(), CorsLayer::permissive())));
    let post_json = |body| {
        client
            .post("/json")
            .header("content-type", "application/json")
            .body(body)
    };
    for (request, status, kind, field) in [
        (client.get("/missing"), 404, "not_found", None),
        (client.get("/json"), 405, "method_not_allowed", None),
        (client.get("/path/x"), 400, "invalid_path", Some("id")),
        (client.get("/query?a=x"), 400, "invalid_query", Some("a")),
        (post_json("]"), 400, "invalid_body", None),
        (
            post_json(r#"{"a": [1, -1]}"#),
            422,
            "invalid_data",
            Some("a[1]"),
        ),
        (
            client.post("/form").form(&[("a", "x")]),
            422,
            "invalid_data",
            Some("a"),
        ),
        (client.post("/json"), 415, "unsupported_media_type", None),
        (
            client.post("/buffered").body("ab"),
            413,
            "body_too_large",
            None,
        ),
        (
            client.post("/limited").body("ab"),
            413,
            "body_too_large",
            None,
        ),
        (client.get("/io"), 500, "internal", None),
        (client.get("/panic"), 500, "panic", None),
    ] {
        let response = request.send();
        let headers = response.headers().clone();
        assert_eq!(response.status(), status, "{kind}");
        assert_eq!(headers["content-type"], "application/problem+json");
        assert_eq!(headers.contains_key("allow"), status == 405);
        assert!(headers.contains_key("x-request-id"));
        assert_eq!(headers["access-control-allow-origin"], "*");
        let problem: Value = response.json();
        assert_eq!(
            (&problem["status"], &problem["kind"]),
            (&json!(status), &json!(kind))
        );
        assert_eq!(problem["errors"][0]["field"].as_str(), field, "{problem}");
        assert!(problem["title"].is_string() && problem["detail"] != "");
        assert!(!problem.to_string().contains("hunter2"));
    }
    assert_eq!(client.get("/own").send().text(), "own text");
}

#[test]
fn mapper_gets_the_source_and_can_change_the_status() {
    let format = |error: HttpError| match error.source() {
        Some(source) if source.is::<io::Error>() => {
            (StatusCode::BAD_GATEWAY, source.to_string()).into_response()
        }
        Some(source) => source.to_string().into_response(),
        None => error.into_response(),
    };
    let client = TestClient::new(build_routes().map_error(format));
    assert_error(client.get("/io"), 502, &["hunter2"]);
    assert_error(client.get("/panic"), 500, &["panicked", "hunter2"]);
    assert_error(client.get("/path/x"), 400, &["Invalid path parameter"]);
}

#[test]
fn innermost_mapper_formats_an_error_once() {
    let conflict = HttpError::new(StatusCode::CONFLICT, HttpErrorKind::Other, "taken");
    let build_router = |path, name: &'static str| {
        let format = move |error: HttpError| {
            HttpError::new(error.status(), error.kind(), format!("{name}({error})"))
        };
        Router::new()
            .route(path, get(conflict.clone()))
            .map_error(format)
    };
    let client = TestClient::new(
        build_router("/", "outer")
            .nest("/nested", build_router("/", "nested"))
            .nest_service("/service", build_router("/", "service"))
            .merge(build_router("/merged", "merged")),
    );
    for (path, expected) in [
        ("/", "outer(taken)"),
        ("/missing", "outer(Not Found)"),
        ("/nested", "nested(taken)"),
        ("/nested/missing", "nested(Not Found)"),
        ("/service/missing", "service(Not Found)"),
        ("/merged", "merged(taken)"),
    ] {
        assert_eq!(client.get(path).send().text(), expected);
    }
}

#[cfg(feature = "compression")]
#[test]
fn mapped_error_is_not_labelled_as_compressed() {
    let app = build_routes().layer(tambour::middleware::CompressionLayer::new());
    let client = TestClient::new(app.map_error(ProblemDetails::from));
    let response = client
        .get("/path/x")
        .header("accept-encoding", "gzip")
        .send();
    assert!(!response.headers().contains_key("content-encoding"));
    assert_eq!(response.json::<Value>()["status"], 400);
}

#[cfg(feature = "validator")]
#[test]
fn valid_reports_every_field_path_and_no_value() {
    use tambour::extract::Valid;
    use validator::{Validate, ValidationError, ValidationErrors};

    #[derive(serde::Deserialize)]
    struct User {
        password: String,
        #[serde(default)]
        friends: Vec<User>,
    }

    // What `#[derive(Validate)]` generates for `length(min = 8)` and `nested`.
    impl Validate for User {
        fn validate(&self) -> Result<(), ValidationErrors> {
            let mut errors = ValidationErrors::new();
            if self.password.len() < 8 {
                let mut error = ValidationError::new("length");
                error.add_param("min".into(), &8);
                error.add_param("value".into(), &self.password);
                errors.add("password", error);
            }
            errors.merge_self("friends", self.friends.validate());
            if errors.is_empty() {
                Ok(())
            } else {
                Err(errors)
            }
        }
    }

    let methods = get(|user: Valid<Query<User>>, _: String| user.password.clone())
        .post(|Valid(Json(users)): Valid<Json<Vec<User>>>| users.len().to_string());
    let client = TestClient::new(
        Router::new()
            .route("/", methods)
            .map_error(ProblemDetails::from),
    );
    crate::assert_text(client.get("/?password=long+enough"), "long enough");
    crate::assert_text(
        client.post("/").json(&json!([{"password": "long enough"}])),
        "1",
    );
    assert_error(
        client.get("/?password=short"),
        422,
        &["password", "validation"],
    );
    assert_error(client.post("/"), 415, &[]);

    let invalid = json!({"password": "hunter2"});
    let users = json!([{"password": "long enough", "friends": [invalid]}, invalid]);
    let problem: Value = client.post("/").json(&users).send().json();
    let detail = "violates the rule `length`, min = 8";
    assert_eq!(
        problem["errors"],
        json!([{"field": "[0].friends[0].password", "detail": detail}, {"field": "[1].password", "detail": detail}])
    );
    assert!(!problem.to_string().contains("hunter2"));

    let problem: Value = client.post("/").json(&vec![invalid; 1000]).send().json();
    assert_eq!(problem["errors"].as_array().unwrap().len(), 100);
}
