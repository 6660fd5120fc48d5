//! Cookie jars that sign or encrypt their values.

use std::convert::Infallible;
use std::fmt;
use std::marker::PhantomData;

use http::HeaderMap;
use http::request::Parts;

use super::{Cookie, CookieJar, Key};
use crate::extract::{FromRef, FromRequestParts};
use crate::response::{IntoResponseParts, InvalidHeader, ResponseParts, into_response_by_reply};

macro_rules! define_keyed_jar {
    ($(#[$doc:meta])* $name:ident, $view:ident, $view_mut:ident, $open:ident) => {
        $(#[$doc])*
        ///
        /// As an extractor, it takes its [`Key`] from the router's state, through [`FromRef`]. `K`
        /// is the type that the state provides, for a wrapper of `Key`. Otherwise it works as
        /// [`CookieJar`] does.
        #[must_use = "changes reach the client only if the jar is returned"]
        pub struct $name<K = Key> {
            /// Holds the values as the client sees them.
            jar: CookieJar,
            key: Key,
            marker: PhantomData<fn() -> K>,
        }

        impl $name {
            /// An empty jar.
            pub fn new(key: Key) -> Self {
                Self::from_headers(&HeaderMap::new(), key)
            }

            /// The cookies in `headers`.
            pub fn from_headers(headers: &HeaderMap, key: Key) -> Self {
                Self { jar: CookieJar::from_headers(headers), key, marker: PhantomData }
            }
        }

        impl<K> $name<K> {
            /// The cookie named `name`, or `None` if it is absent or not authentic.
            pub fn get(&self, name: &str) -> Option<Cookie<'static>> {
                self.$open(self.jar.get(name)?.clone())
            }

            /// `cookie` with its original value, or `None` if it is not authentic.
            pub fn $open(&self, cookie: Cookie<'static>) -> Option<Cookie<'static>> {
                self.jar.current.$view(&self.key).$open(cookie)
            }

            /// Sets a cookie.
            #[allow(clippy::should_implement_trait)]
            pub fn add(mut self, cookie: impl Into<Cookie<'static>>) -> Self {
                // The `cookie` crate signs and encrypts only while it adds to one of its jars.
                let mut scratch_jar = ::cookie::CookieJar::new();
                scratch_jar.$view_mut(&self.key).add(cookie);
                self.jar = scratch_jar.delta().cloned().fold(self.jar, CookieJar::add);
                self
            }

            /// Tells the client to delete a cookie; see [`CookieJar::remove`].
            pub fn remove(mut self, cookie: impl Into<Cookie<'static>>) -> Self {
                self.jar = self.jar.remove(cookie);
                self
            }

            /// Every authentic cookie, in no particular order.
            pub fn iter(&self) -> impl Iterator<Item = Cookie<'static>> {
                self.jar.iter().filter_map(|cookie| self.$open(cookie.clone()))
            }
        }

        impl<K> Clone for $name<K> {
            fn clone(&self) -> Self {
                Self { jar: self.jar.clone(), key: self.key.clone(), marker: PhantomData }
            }
        }

        impl<K> fmt::Debug for $name<K> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }

        impl<S, K: FromRef<S> + Into<Key>> FromRequestParts<S> for $name<K> {
            type Rejection = Infallible;

            fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Infallible> {
                let jar = CookieJar::from_headers(&parts.headers);
                Ok(Self { jar, key: K::from_ref(state).into(), marker: PhantomData })
            }
        }

        impl<K> IntoResponseParts for $name<K> {
            type Error = InvalidHeader;

            fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, InvalidHeader> {
                self.jar.into_response_parts(parts)
            }
        }

        into_response_by_reply!([K] $name<K>, |keyed| keyed.jar.into_reply());
    };
}

define_keyed_jar! {
    /// Cookies that the client can read but not forge (HMAC-SHA256).
    ///
    /// The signature covers only the value, so a client can copy it to a cookie of another name.
    /// [`PrivateCookieJar`] authenticates the name too.
    ///
    /// ```
    /// use tambour::extract::cookie::{Key, SignedCookieJar};
    /// use tambour::{Router, routing::post};
    ///
    /// let log_in = |jar: SignedCookieJar| jar.add(("user", "ada"));
    /// let app: Router = Router::new().route("/login", post(log_in)).with_state(Key::generate());
    /// ```
    SignedCookieJar, signed, signed_mut, verify
}

define_keyed_jar! {
    /// Cookies that the client can neither read nor forge (AES-256-GCM).
    PrivateCookieJar, private, private_mut, decrypt
}
