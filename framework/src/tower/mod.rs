//! Serves tower services, such as an axum router or a tonic server, and applies tower layers to
//! blocking routes.
//!
//! ```
//! use tambour::tower::{wrap_layer, wrap_service};
//! use tambour::{Router, routing::get, test::TestClient};
//!
//! let axum_router = axum::Router::new().route("/", axum::routing::get(async || "async"));
//! let timeout = tower::timeout::TimeoutLayer::new(std::time::Duration::from_secs(60));
//! let app = Router::new()
//!     .route("/new", get(|| "blocking"))
//!     .nest_service("/old", wrap_service(axum_router))
//!     .layer(wrap_layer(timeout));
//!
//! let client = TestClient::new(app);
//! assert_eq!(client.get("/old").send().text(), "async");
//! assert_eq!(client.get("/new").send().text(), "blocking");
//! ```

mod async_body;
mod blocking_body;
mod call;
mod grpc;
mod layer;
mod nesting;
mod service;
mod stop;
mod upgrade;

/// The body of the requests that services and layers receive.
#[doc(no_inline)]
pub use axum::body::Body as AsyncBody;
pub use call::HttpService;
pub use layer::{RouteService, WrappedLayer, wrap_layer};
pub use service::wrap_service;
