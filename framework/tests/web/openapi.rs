use serde_json::{Value, json};
use tambour::extract::{FromRef, Path, State};
use tambour::middleware::map_response;
use tambour::openapi::utoipa::{self, OpenApi, ToSchema};
use tambour::openapi::{OpenApiRouter, routes};
use tambour::response::Response;
use tambour::routing::get;
use tambour::test::TestClient;
use tambour::{Json, Router};

use crate::{assert_error, assert_panics, assert_text};

mod users {
    use super::*;

    #[derive(serde::Serialize, serde::Deserialize, ToSchema)]
    pub struct Item {
        name: String,
    }

    #[utoipa::path(method(get, post), path = "/", tag = "users", responses((status = OK, body = String)))]
    pub fn list(Path(tenant): Path<String>) -> String {
        format!("users of {tenant}")
    }

    #[utoipa::path(put, path = "/{id}", params(("id" = u32, Path)), request_body = Item, responses((status = OK, body = Item)))]
    pub fn replace(_: Path<(String, u32)>, item: Json<Item>) -> Json<Item> {
        item
    }
}

mod files {
    use super::*;

    #[derive(serde::Serialize, ToSchema)]
    pub struct Item {
        size: u64,
    }

    #[utoipa::path(get, path = "/files/{*path}", responses((status = OK, body = String)))]
    pub fn list(State(root): State<&'static str>, Path(path): Path<String>) -> String {
        format!("{root}/{path}")
    }

    #[utoipa::path(get, path = "/size", responses((status = OK, body = Item)))]
    pub fn get_size() -> Json<Item> {
        Json(Item { size: 0 })
    }
}

#[derive(OpenApi)]
#[openapi(security(("key" = [])))]
struct SecuredApi;

fn build_app() -> (TestClient, Value) {
    let add_marker = map_response(|response: Response| ([("x-marker", "1")], response));
    let users = OpenApiRouter::with_openapi(SecuredApi::openapi())
        .routes(routes!(users::list, users::replace,).layer(add_marker))
        .problem_details();
    let (app, description) = OpenApiRouter::new()
        .nest("/{tenant}/users", users)
        .merge(OpenApiRouter::new().routes(routes!(files::list)))
        .route("/hidden", get("hidden"))
        .with_state("/srv")
        .split_for_parts();
    let client = TestClient::new(app.route("/openapi.json", get(Json(description))));
    let description = client.get("/openapi.json").send().json();
    (client, description)
}

#[test]
fn the_attribute_routes_the_handler() {
    let (client, _) = build_app();
    assert_text(client.get("/acme/users"), "users of acme");
    assert_text(client.post("/acme/users"), "users of acme");
    assert_text(client.get("/files/a/b"), "/srv/a/b");
    assert_text(client.get("/hidden"), "hidden");
    assert_error(
        client.put("/acme/users/x"),
        400,
        &[r#""kind":"invalid_path""#],
    );
    let has_marker = |path| client.get(path).send().headers().contains_key("x-marker");
    assert_eq!(["/acme/users", "/hidden"].map(has_marker), [true, false]);
}

#[test]
fn the_description_has_each_full_path_with_its_parameters_errors_and_security() {
    let (_, description) = build_app();
    let paths = description["paths"].as_object().unwrap();
    assert!(
        paths
            .keys()
            .eq(["/files/{path}", "/{tenant}/users", "/{tenant}/users/{id}"])
    );
    let (list_files, list_users) = (&paths["/files/{path}"]["get"], &paths["/{tenant}/users"]);
    assert_eq!(list_files["operationId"], "list_get_files_path");
    assert_eq!(list_users["post"]["operationId"], "list_post_tenant_users");
    assert_eq!(list_users["get"]["tags"], json!(["users"]));

    let replace = &paths["/{tenant}/users/{id}"]["put"];
    assert_eq!(replace["operationId"], "replace");
    let parameters = replace["parameters"].as_array().unwrap().iter();
    let types: Value = parameters
        .map(|item| json!([item["name"], item["schema"]["type"]]))
        .collect();
    assert_eq!(types, json!([["id", "integer"], ["tenant", "string"]]));

    // What the nested router declares applies only to its own operations.
    assert!(replace["responses"]["4XX"]["content"]["application/problem+json"].is_object());
    assert_eq!(replace["security"], json!([{"key": []}]));
    for absent in [
        &list_files["responses"]["4XX"],
        &list_files["security"],
        &description["security"],
    ] {
        assert!(absent.is_null(), "{absent}");
    }
}

#[test]
fn the_description_passes_a_validator() {
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, &build_app().1).unwrap();
    let mut validator = tambour_services::create_python_command("openapi-spec-validator");
    assert!(validator.arg(file.path()).status().unwrap().success());
}

#[test]
fn conflicts_panic_at_start_up() {
    let create_router = || OpenApiRouter::<()>::new().routes(routes!(users::replace));
    assert_panics(
        || {
            create_router()
                .routes(routes!(files::get_size))
                .split_for_parts()
        },
        &["schema name `Item`", "#[schema(as"],
    );
    assert_panics(
        || create_router().routes(routes!(users::replace)),
        &["both handle PUT", "openapi.rs"],
    );
}

#[test]
fn derived_from_ref_extracts_each_field_that_is_not_skipped() {
    struct NotClone;

    #[derive(FromRef)]
    struct AppState<T> {
        name: String,
        port: u16,
        #[from_ref(skip)]
        _admin_port: u16,
        #[from_ref(skip)]
        _other: T,
    }

    #[derive(FromRef)]
    struct TupleState(u8, bool);

    let state = AppState {
        name: "a".into(),
        port: 80,
        _admin_port: 81,
        _other: NotClone,
    };
    let show = |State(name): State<String>, State(port): State<u16>| format!("{name}:{port}");
    let client = TestClient::new(Router::new().route("/", get(show)).with_state(state));
    assert_text(client.get("/"), "a:80");
    let state = TupleState(7, true);
    assert_eq!((u8::from_ref(&state), bool::from_ref(&state)), (7, true));
}
