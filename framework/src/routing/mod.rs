//! Handler selection by path and method.
//!
//! A [`Router`] is a builder. When it is served, its handlers are bound to their state and wrapped
//! in their layers once, so a request costs one path lookup, one method lookup and one dynamic call
//! for each layer.

mod app;
mod error_mapper;
pub(crate) mod handler;
pub(crate) mod handler_task;
pub(crate) mod layer;
mod load_group;
mod method_filter;
pub mod method_routing;
mod normalize;
pub(crate) mod request_metrics;
mod route;
mod router;
mod table;

pub use app::App;
pub(crate) use error_mapper::ErrorMapper;
pub(crate) use layer::Layer;
pub use method_filter::{MethodFilter, NoMatchingMethodFilter};
pub use method_routing::{
    MethodRouter, any, any_service, connect, connect_service, delete, delete_service, get,
    get_service, head, head_service, on, on_service, options, options_service, patch,
    patch_service, post, post_service, put, put_service, trace, trace_service,
};
pub use route::{Route, Service};
pub use router::Router;

#[doc(hidden)]
pub use crate::request::Routed;
