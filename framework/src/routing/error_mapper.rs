//! The layer behind [`Router::map_error`](super::Router::map_error).

use std::sync::Arc;

use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};

use super::Layer;
use super::{Route, Service};
use crate::Reply;
use crate::response::{HttpError, IntoResponse};

#[derive(Clone)]
pub(crate) struct ErrorMapper(Arc<dyn Fn(HttpError) -> Reply + Send + Sync>);

impl ErrorMapper {
    pub(super) fn new<R: IntoResponse>(
        format: impl Fn(HttpError) -> R + Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(move |error| format(error).into_reply()))
    }

    /// Replaces `reply` if it was built from an [`HttpError`], and keeps the headers that layers
    /// added.
    #[cold]
    pub(crate) fn map_reply(&self, mut reply: Reply) -> Reply {
        // A different status means that the application has already handled the error.
        let error = reply.extensions_mut().remove::<HttpError>();
        let Some(error) = error.filter(|error| error.status() == reply.status) else {
            return reply;
        };
        let mut mapped = self.0(error);
        // The router of an outer `nest` must not format it again.
        mapped.extensions_mut().remove::<HttpError>();
        // A body without a status, such as `Json`, keeps the error's status.
        if mapped.status != http::StatusCode::OK {
            reply.status = mapped.status;
        }
        for name in [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_ENCODING] {
            reply.headers_mut().remove(name);
        }
        reply
            .headers_mut()
            .extend(std::mem::take(mapped.headers_mut()));
        reply
            .extensions_mut()
            .extend(std::mem::take(mapped.extensions_mut()));
        reply.body = reply.body.wrap_within_lifetime(|_| mapped.body);
        reply
    }
}

impl Layer for ErrorMapper {
    fn layer(&self, inner: Route) -> Route {
        let mapper = self.clone();
        let mut route = Route::in_place(move |routed| {
            let reply = inner.serve(routed);
            match reply
                .extensions()
                .and_then(|extensions| extensions.get::<HttpError>())
            {
                Some(_) => mapper.map_reply(reply),
                None => reply,
            }
        });
        route.settings_mut().error_mapper = Some(self.clone());
        route
    }
}
