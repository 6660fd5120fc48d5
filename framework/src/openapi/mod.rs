//! An OpenAPI 3.1 description, generated from the router with [utoipa]. Needs the `openapi` feature.
//!
//! A handler's `#[utoipa::path]` attribute is the only place where its method and path are written.
//! [`OpenApiRouter`] builds both the route and the description from it.
//!
//! ```
//! use tambour::openapi::{OpenApiRouter, routes, utoipa};
//! use tambour::{Json, extract::Path, routing::get, test::TestClient};
//!
//! #[derive(serde::Serialize, utoipa::ToSchema)]
//! struct User { id: u32 }
//!
//! /// Read a user.
//! #[utoipa::path(get, path = "/{id}", params(("id" = u32, Path)), responses((status = OK, body = User)))]
//! fn get_user(Path(id): Path<u32>) -> Json<User> {
//!     Json(User { id })
//! }
//!
//! let users = OpenApiRouter::new().routes(routes!(get_user));
//! let (app, description) = OpenApiRouter::new().nest("/users", users).split_for_parts();
//! assert!(description.paths.paths.contains_key("/users/{id}"));
//!
//! let client = TestClient::new(app.route("/openapi.json", get(Json(description))));
//! assert_eq!(client.get("/users/7").send().text(), r#"{"id":7}"#);
//! ```

mod description;
mod problem;
mod router;

pub use router::{OpenApiRouter, Routes};
pub use tambour_macros::routes;
pub use utoipa;
