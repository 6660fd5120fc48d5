//! Functions that handle requests.
//!
//! A handler is a plain function or closure. Each argument is an [extractor](crate::extract), of
//! which only the last may consume the body, and the result is anything that implements
//! [`IntoResponse`](crate::response::IntoResponse). It may block, sleep or compute for any
//! duration.
//!
//! ```
//! use tambour::{Json, Router, extract::Path, http::StatusCode, routing::put};
//!
//! fn rename(Path(id): Path<u32>, Json(name): Json<String>) -> Result<String, StatusCode> {
//!     if name.is_empty() { Err(StatusCode::BAD_REQUEST) } else { Ok(format!("{id} is {name}")) }
//! }
//!
//! let app: Router = Router::new().route("/users/{id}/name", put(rename));
//! ```

pub use crate::routing::handler::{Handler, HandlerWithoutStateExt, Layered};
