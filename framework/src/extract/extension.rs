use std::any::type_name;
use std::convert::Infallible;

use http::request::Parts;

use super::rejection::{ExtensionRejection, MissingExtension};
use super::traits::deref_to_inner;
use super::{FromRequestParts, OptionalFromRequestParts};
use crate::response::Extension;

deref_to_inner!(Extension);

impl<S, T: Clone + Send + Sync + 'static> FromRequestParts<S> for Extension<T> {
    type Rejection = ExtensionRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ExtensionRejection> {
        let extension = parts.extensions.get().cloned().map(Self);
        extension.ok_or_else(|| MissingExtension::new(type_name::<T>()).into())
    }
}

impl<S, T: Clone + Send + Sync + 'static> OptionalFromRequestParts<S> for Extension<T> {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(parts.extensions.get().cloned().map(Self))
    }
}
