//! The `http` crate's own types as extractors.

use std::convert::Infallible;

use http::request::Parts;
use http::{Extensions, HeaderMap, Method, Uri, Version};

use super::FromRequestParts;
use crate::request::Routed;

macro_rules! impl_by_cloning {
    ($($type:ty: |$parts:ident| $field:expr $(, |$incoming:ident| $in_place:expr)?;)*) => {$(
        impl<S> FromRequestParts<S> for $type {
            type Rejection = Infallible;

            fn from_request_parts($parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
                Ok($field)
            }

            $(fn from_routed_parts(routed: &mut Routed<'_, '_>, _: &S) -> Result<Self, Infallible> {
                let $incoming = &*routed.incoming;
                Ok($in_place)
            })?
        }
    )*};
}

impl_by_cloning! {
    Method: |parts| parts.method.clone(), |incoming| incoming.method().clone();
    Version: |parts| parts.version, |incoming| incoming.version();
    Uri: |parts| parts.uri.clone();
    HeaderMap: |parts| parts.headers.clone();
    Extensions: |parts| parts.extensions.clone();
    Parts: |parts| parts.clone();
}
