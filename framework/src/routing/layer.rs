use std::fmt;
use std::sync::Arc;

use super::{Route, Service};
use crate::request::tuples::for_each_arity;

/// Wraps a route in another. [`from_fn`](crate::middleware::from_fn) creates one from a plain
/// function.
///
/// A layer is applied once to each handler that it covers, so shared state belongs in an `Arc`.
/// A tuple of layers is a layer; the first is the outermost.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer",
    note = "turn a function `(Request, Next) -> impl IntoResponse` into one with `middleware::from_fn`"
)]
pub trait Layer: Send + Sync + 'static {
    /// The route that runs instead of `inner`.
    fn layer(&self, inner: Route) -> Route;
}

/// `None` changes nothing.
impl<L: Layer> Layer for Option<L> {
    fn layer(&self, inner: Route) -> Route {
        match self {
            Some(layer) => layer.layer(inner),
            None => inner,
        }
    }
}

fn apply_layers<'a>(
    outermost_first: impl DoubleEndedIterator<Item = &'a dyn Layer>,
    inner: Route,
) -> Route {
    outermost_first.rfold(inner, Route::wrap_in_layer)
}

macro_rules! impl_for_tuple {
    ([$($head:ident),*] $last:ident) => {
        #[allow(non_snake_case)]
        impl<$($head: Layer,)* $last: Layer> Layer for ($($head,)* $last,) {
            fn layer(&self, inner: Route) -> Route {
                let ($($head,)* $last,) = self;
                apply_layers([$($head as &dyn Layer,)* $last as &dyn Layer].into_iter(), inner)
            }
        }
    };
}

for_each_arity!(impl_for_tuple);

/// Layers that run in the order they are written, top to bottom.
#[derive(Clone, Default)]
#[must_use]
pub struct ServiceBuilder(Vec<Arc<dyn Layer>>);

impl ServiceBuilder {
    /// No layers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `layer` inside those added so far.
    pub fn layer(mut self, layer: impl Layer) -> Self {
        self.0.push(Arc::new(layer));
        self
    }

    /// Wraps `service`. Around a whole router, the layers run before routing.
    pub fn service(&self, service: impl Service) -> Route {
        Layer::layer(self, Route::new(service))
    }
}

impl Layer for ServiceBuilder {
    fn layer(&self, inner: Route) -> Route {
        apply_layers(self.0.iter().map(|layer| &**layer), inner)
    }
}

impl fmt::Debug for ServiceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceBuilder({} layers)", self.0.len())
    }
}
