use std::convert::Infallible;

use http::request::Parts;

use super::FromRequestParts;
use super::traits::deref_to_inner;
use crate::request::Routed;

/// A clone of the state given to [`Router::with_state`](crate::Router::with_state), or of a part of
/// it that implements [`FromRef`].
///
/// ```
/// use std::sync::{Arc, Mutex};
/// use tambour::{Router, extract::State, routing::post, test::TestClient};
///
/// fn count(State(visits): State<Arc<Mutex<u32>>>) -> String {
///     let mut visits = visits.lock().unwrap();
///     *visits += 1;
///     visits.to_string()
/// }
///
/// let client = TestClient::new(Router::new().route("/", post(count)).with_state(Arc::default()));
/// assert_eq!(client.post("/").send().text(), "1");
/// assert_eq!(client.post("/").send().text(), "2");
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct State<S>(pub S);

deref_to_inner!(State);

/// Extracts a sub-state from the state `T`, so that a handler depends only on what it uses.
#[diagnostic::on_unimplemented(
    message = "`State<{Self}>` cannot be extracted from a router whose state is `{T}`",
    note = "call `with_state` with a `{Self}`, which must be `Clone`, or implement `FromRef<{T}>` for it"
)]
pub trait FromRef<T> {
    /// The sub-state.
    fn from_ref(state: &T) -> Self;
}

impl<T: Clone> FromRef<T> for T {
    fn from_ref(state: &T) -> Self {
        state.clone()
    }
}

impl<S, T: FromRef<S>> FromRequestParts<S> for State<T> {
    type Rejection = Infallible;

    fn from_request_parts(_: &mut Parts, state: &S) -> Result<Self, Infallible> {
        Ok(Self(T::from_ref(state)))
    }

    #[inline]
    fn from_routed_parts(_: &mut Routed<'_, '_>, state: &S) -> Result<Self, Infallible> {
        Ok(Self(T::from_ref(state)))
    }
}
