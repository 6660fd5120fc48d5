use tambour_reactor::{Priority, set_priority};

use crate::routing::{Layer, Route, Service};

/// Sets the [`Priority`] of the routes that it wraps, and of their other layers, their response
/// bodies and the tasks that they spawn. If several wrap one route, the innermost applies.
///
/// A `High` route is never refused for overload, and may start above `max_coroutines` and on a
/// connection beyond `max_connections`. Use it for brief handlers, such as health probes.
///
/// ```
/// use tambour::{Priority, Router, middleware::PriorityLayer, routing::get, test::TestClient};
///
/// let probe = get(|| format!("{:?}", Priority::current())).layer(PriorityLayer::new(Priority::High));
/// let client = TestClient::new(Router::new().route("/live", probe));
/// assert_eq!(client.get("/live").send().text(), "High");
/// ```
///
/// Admission control sees the routes of the served router, including those from `nest` and `merge`.
/// Inside a service that is mounted with `nest_service` or `fallback_service`, the layer takes effect
/// only once the request has been admitted.
#[derive(Clone, Copy, Debug)]
pub struct PriorityLayer(Priority);

impl PriorityLayer {
    /// A layer that gives its routes `priority`.
    pub fn new(priority: Priority) -> Self {
        Self(priority)
    }
}

impl Layer for PriorityLayer {
    fn layer(&self, inner: Route) -> Route {
        let priority = inner.settings().priority.unwrap_or(self.0);
        let mut route = Route::in_place(move |routed| {
            set_priority(priority);
            inner.serve(routed)
        });
        route.settings_mut().priority = Some(priority);
        route
    }
}
