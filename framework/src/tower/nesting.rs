//! Makes a service under Tambour's `nest_service` see what it would under axum's.
//!
//! axum keeps the prefix and its parameters in extensions of private types, from which `Path`,
//! `MatchedPath` and `NestedPath` are derived. Only an axum router can create those, so one is built
//! for each prefix and matches the original URI.

use std::convert::Infallible;
use std::future::ready;
use std::pin::pin;
use std::sync::OnceLock;
use std::task::{Context, Poll, Waker};

use http::request::Parts;
use http::{Request, Response};
use tower::{Service, service_fn};

use super::AsyncBody;
use crate::extract::{FromRequestParts, NestedPath, OriginalUri};

/// An append-only list, read without a lock, with an entry for each prefix of one service.
#[derive(Default)]
pub(super) struct PrefixRouters(OnceLock<Box<Entry>>);

struct Entry {
    prefix: String,
    router: axum::Router,
    next: PrefixRouters,
}

impl PrefixRouters {
    pub(super) fn add_axum_extensions(&self, parts: &mut Parts) {
        let Some(OriginalUri(original_uri)) = parts.extensions.get().cloned() else {
            return;
        };
        let Ok(prefix) = NestedPath::from_request_parts(parts, &()) else {
            return;
        };
        let mut request = Request::new(AsyncBody::empty());
        *request.uri_mut() = original_uri;
        let future = pin!(self.get_router(prefix.as_str()).clone().call(request));
        if let Poll::Ready(Ok(response)) = future.poll(&mut Context::from_waker(Waker::noop())) {
            parts.extensions.extend(response.into_parts().0.extensions);
        }
    }

    fn get_router(&self, prefix: &str) -> &axum::Router {
        let entry = self.0.get_or_init(|| {
            Box::new(Entry {
                prefix: prefix.to_owned(),
                router: create_router(prefix),
                next: Self::default(),
            })
        });
        if entry.prefix == prefix {
            &entry.router
        } else {
            entry.next.get_router(prefix)
        }
    }
}

/// A router whose responses carry the extensions that it gave their requests.
fn create_router(prefix: &str) -> axum::Router {
    let return_extensions = service_fn(|request: Request<AsyncBody>| {
        let mut response = Response::new(AsyncBody::empty());
        *response.extensions_mut() = request.into_parts().0.extensions;
        ready(Ok::<_, Infallible>(response))
    });
    let router = axum::Router::new().without_v07_checks();
    router.nest_service(prefix, return_extensions)
}
