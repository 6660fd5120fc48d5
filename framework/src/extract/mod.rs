//! Types that a handler takes as arguments to access the request.
//!
//! | from the head, in any position | from the body, last |
//! |---|---|
//! | [`Path`], [`RawPathParams`], [`Query`], [`RawQuery`] | [`Json`], [`Form`], [`RawForm`], `Multipart` |
//! | [`State`], [`Extension`] | `String`, [`Bytes`](crate::Bytes), `Vec<u8>` |
//! | `HeaderMap`, `Method`, `Uri`, `Version`, `Parts`, `CookieJar`, `TypedHeader` | [`Body`](crate::Body), to stream it |
//! | [`MatchedPath`], [`NestedPath`], [`OriginalUri`], [`ConnectInfo`], [`ClientIp`], [`Client`], `ClientCertificate` | [`Request`] |
//!
//! When one fails, its [rejection] is the response and the handler does not run. Take
//! `Result<T, T::Rejection>` to respond differently, or `Option<T>` if it may be absent. For an
//! extractor of your own, implement [`FromRequestParts`] or [`FromRequest`].

mod body;
mod charset;
#[cfg(feature = "tls")]
mod client_certificate;
mod connection;
#[cfg(feature = "cookies")]
pub mod cookie;
mod de;
mod extension;
mod form;
mod head;
mod json;
mod matched;
#[cfg(feature = "multipart")]
pub mod multipart;
mod path;
mod query;
pub mod rejection;
mod state;
mod traits;
#[cfg(feature = "headers")]
mod typed_header;
#[cfg(feature = "validator")]
mod valid;
#[cfg(feature = "ws")]
pub mod ws;

pub use body::DefaultBodyLimit;
#[cfg(feature = "tls")]
pub use client_certificate::ClientCertificate;
pub use connection::{Client, ConnectInfo};
#[cfg(feature = "cookies")]
pub use cookie::{CookieJar, PrivateCookieJar, SignedCookieJar};
pub use form::RawForm;
pub use matched::NestedPath;
#[cfg(feature = "multipart")]
pub use multipart::Multipart;
pub use path::{Path, RawPathParams};
pub use query::{Query, RawQuery};
pub use state::{FromRef, State};
/// Needs the `macros` feature.
///
/// ```
/// use tambour::{Router, extract::{FromRef, State}, routing::get};
///
/// #[derive(FromRef)]
/// struct AppState {
///     greeting: String,
///     #[from_ref(skip)]
///     secret: String,
/// }
///
/// let app: Router<AppState> = Router::new().route("/", get(|State(text): State<String>| text));
/// ```
///
#[cfg(feature = "macros")]
pub use tambour_macros::FromRef;
pub use traits::{
    FromRequest, FromRequestParts, OptionalFromRequest, OptionalFromRequestParts, RequestExt,
    RequestPartsExt,
};
#[cfg(feature = "headers")]
pub use typed_header::{TypedHeader, TypedHeaderRejection};
#[cfg(feature = "validator")]
pub use valid::{Valid, ValidRejection};
#[cfg(feature = "ws")]
pub use ws::WebSocketUpgrade;

pub use crate::request::Request;
pub use crate::request::client_ip::{ClientIp, TrustedProxy};
pub(crate) use crate::request::matched::Matched;
pub use crate::request::matched::{MatchedPath, OriginalUri};
#[doc(inline)]
pub use crate::response::{Extension, Form, Json};
