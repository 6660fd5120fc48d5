use super::Layer;
use crate::body::{BodyError, limit_body};
use crate::extract::Request;
use crate::routing::{Route, Service};

/// Limits the size of the request's body however it is read, including when a handler streams it.
///
/// A body that declares a greater length gets 413 before the handler runs. Otherwise the read that
/// exceeds the limit fails, with an error that gives 413 when it is returned. To raise the limit of
/// `Json` and the other buffering extractors, use
/// [`DefaultBodyLimit`](crate::extract::DefaultBodyLimit).
#[derive(Clone, Copy, Debug)]
pub struct RequestBodyLimitLayer(usize);

impl RequestBodyLimitLayer {
    /// At most `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self(bytes)
    }
}

impl Layer for RequestBodyLimitLayer {
    fn layer(&self, inner: Route) -> Route {
        let limit = self.0;
        Route::from_fn(move |request: Request| match request.body().exact_len() {
            Some(len) if len > limit as u64 => Err(BodyError::TooLarge { limit }),
            _ => Ok(inner.call(request.map(|body| limit_body(body, limit)))),
        })
    }
}
