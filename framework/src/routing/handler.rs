//! The `Handler` trait, and its implementations for functions of extractors.

use std::marker::PhantomData;
use std::sync::Arc;

use super::Layer;
use super::{Route, Routed};
use crate::Reply;
use crate::extract::{FromRequest, FromRequestParts};
use crate::request::tuples::for_each_arity;
use crate::response::IntoResponse;

/// A function that handles requests with the state `S`, or a constant response.
///
/// `T` encodes its argument types and is always inferred. A closure is cloned for each request, so
/// put what it captures in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "a handler is a plain `fn` or closure that is `Clone + Send + Sync + 'static`",
    note = "its arguments are extractors, and only the last may consume the body",
    note = "it returns a type that implements `IntoResponse`, and is not `async`"
)]
pub trait Handler<T, S>: Clone + Send + Sync + 'static {
    #[doc(hidden)]
    fn into_route(self, state: Arc<S>) -> Route;

    /// Wraps only this handler in `layer`.
    fn layer(self, layer: impl Layer) -> Layered<Self, T, S> {
        Layered {
            handler: self,
            layer: Arc::new(layer),
            marker: PhantomData,
        }
    }

    /// Binds the handler to `state`, which makes it a [`Service`](crate::Service).
    fn with_state(self, state: S) -> Route {
        self.into_route(Arc::new(state))
    }
}

/// Converts a handler that needs no state into a [`Service`](crate::Service).
pub trait HandlerWithoutStateExt<T>: Handler<T, ()> {
    /// The handler as a service.
    fn into_service(self) -> Route {
        self.with_state(())
    }
}

impl<H: Handler<T, ()>, T> HandlerWithoutStateExt<T> for H {}

// One blanket implementation with three bounds, instead of one for each arity: the compiler then
// reports the unsatisfied bound, which names the argument or the return type.
impl<F, A, M, S> Handler<(M, A), S> for F
where
    F: Callable<A> + Clone + Send + Sync + 'static,
    A: Arguments<S, M>,
    F::Output: IntoResponse,
    S: Send + Sync + 'static,
{
    fn into_route(self, state: Arc<S>) -> Route {
        Route::in_place(move |routed| match A::extract(routed, &state) {
            Ok(arguments) => self.clone().call(arguments).into_reply(),
            Err(rejection) => rejection,
        })
    }
}

/// A handler wrapped in a layer; see [`Handler::layer`].
pub struct Layered<H, T, S> {
    handler: H,
    layer: Arc<dyn Layer>,
    marker: PhantomData<fn(T, S)>,
}

impl<H: Clone, T, S> Clone for Layered<H, T, S> {
    fn clone(&self) -> Self {
        Self {
            handler: self.handler.clone(),
            layer: self.layer.clone(),
            marker: PhantomData,
        }
    }
}

impl<H: Handler<T, S>, T: 'static, S: 'static> Handler<[T; 1], S> for Layered<H, T, S> {
    fn into_route(self, state: Arc<S>) -> Route {
        self.layer.layer(self.handler.into_route(state))
    }
}

/// A function whose arguments are the elements of the tuple `A`.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    note = "a handler is a function or closure of at most 16 arguments, or a response"
)]
pub trait Callable<A> {
    type Output;

    fn call(self, arguments: A) -> Self::Output;
}

/// A tuple of extractors. `M` marks whether the last one may consume the body.
#[doc(hidden)]
pub trait Arguments<S, M>: Sized {
    fn extract(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Reply>;
}

/// The argument type of a constant response that is used as a handler.
#[doc(hidden)]
pub struct ConstantResponse;

impl<R: IntoResponse> Callable<ConstantResponse> for R {
    type Output = R;

    fn call(self, _: ConstantResponse) -> R {
        self
    }
}

impl<S> Arguments<S, ()> for ConstantResponse {
    fn extract(_: &mut Routed<'_, '_>, _: &S) -> Result<Self, Reply> {
        Ok(Self)
    }
}

impl<F: FnOnce() -> R, R> Callable<()> for F {
    type Output = R;

    #[inline]
    fn call(self, (): ()) -> R {
        self()
    }
}

impl<S> Arguments<S, ()> for () {
    #[inline]
    fn extract(_: &mut Routed<'_, '_>, _: &S) -> Result<(), Reply> {
        Ok(())
    }
}

macro_rules! impl_arguments {
    ([$($head:ident),*] $last:ident) => {
        #[allow(non_snake_case)]
        impl<F, R, $($head,)* $last> Callable<($($head,)* $last,)> for F
        where
            F: FnOnce($($head,)* $last) -> R,
        {
            type Output = R;

            #[inline]
            fn call(self, ($($head,)* $last,): ($($head,)* $last,)) -> R {
                self($($head,)* $last)
            }
        }

        impl<S, M, $($head,)* $last> Arguments<S, M> for ($($head,)* $last,)
        where
            $($head: FromRequestParts<S>,)*
            $last: FromRequest<S, M>,
        {
            // Not inlined, so that the parsers' stack frames are popped before the handler parks.
            #[inline(never)]
            fn extract(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Reply> {
                Ok((
                    $($head::from_routed_parts(routed, state).map_err(IntoResponse::into_reply)?,)*
                    $last::from_routed(routed, state).map_err(IntoResponse::into_reply)?,
                ))
            }
        }
    };
}

for_each_arity!(impl_arguments);
