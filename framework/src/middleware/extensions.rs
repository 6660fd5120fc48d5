//! The layers that only attach a value to the request.

use super::Layer;
use crate::extract::{DefaultBodyLimit, Extension};
use crate::request::{BodyLimit, Request};
use crate::routing::{Route, Service};

impl Layer for DefaultBodyLimit {
    fn layer(&self, inner: Route) -> Route {
        let limit = BodyLimit(self.0);
        Route::in_place(move |routed| {
            routed.set_body_limit(limit);
            inner.serve(routed)
        })
    }
}

impl<T: Clone + Send + Sync + 'static> Layer for Extension<T> {
    fn layer(&self, inner: Route) -> Route {
        let value = self.0.clone();
        Route::from_fn(move |mut request: Request| {
            request.extensions_mut().insert(value.clone());
            inner.call(request)
        })
    }
}
