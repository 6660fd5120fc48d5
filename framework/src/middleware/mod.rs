//! Code that runs around handlers.
//!
//! Write your own as a plain function with [`from_fn`]. Add any layer with
//! [`Router::layer`](crate::Router::layer), where the last added runs first; in a tuple or a
//! [`ServiceBuilder`] they run in the order written:
//!
//! ```
//! use tambour::middleware::{ConcurrencyLimitLayer, CorsLayer, RequestIdLayer, TraceLayer};
//! use tambour::{Router, routing::get};
//!
//! let app: Router = Router::new().route("/", get(|| "Hello")).layer((
//!     RequestIdLayer::new(),
//!     TraceLayer::new_for_http(),
//!     CorsLayer::permissive(),
//!     ConcurrencyLimitLayer::new(1000),
//! ));
//! ```

mod body_limit;
#[cfg(feature = "compression")]
mod compression;
mod concurrency;
pub mod cors;
mod cross_origin;
mod extensions;
mod from_fn;
mod priority;
#[cfg(feature = "rate-limit")]
mod rate_limit;
mod request_id;
mod timeout;
mod trace;

pub use body_limit::RequestBodyLimitLayer;
#[cfg(feature = "compression")]
pub use compression::{CompressionLayer, CompressionLevel};
pub use concurrency::ConcurrencyLimitLayer;
pub use cors::CorsLayer;
pub use cross_origin::CrossOriginProtectionLayer;
pub use from_fn::{
    FromFnLayer, IntoMapRequestResult, MapRequestFn, MapResponseFn, MiddlewareFn, Next,
    from_extractor, from_extractor_with_state, from_fn, from_fn_with_state, map_request,
    map_request_with_state, map_response, map_response_with_state,
};
pub use priority::PriorityLayer;
#[cfg(feature = "rate-limit")]
pub use rate_limit::RateLimitLayer;
pub use request_id::{RequestId, RequestIdLayer};
pub use timeout::TimeoutLayer;
#[cfg(feature = "opentelemetry")]
pub use trace::context::get_trace_headers;
pub use trace::{CompletedRequest, TraceLayer};

pub use crate::routing::layer::{Layer, ServiceBuilder};
