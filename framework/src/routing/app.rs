use std::borrow::Cow;

use http::Method;
use tambour_reactor::metrics::{MetricsLabel, Operation, begin_operation};
use tambour_reactor::{set_load_group, set_priority};

use super::Routed;
use super::method_filter::get_method_index;
use super::normalize::{decode_unreserved, to_match_form};
use super::request_metrics::record_request;
use super::route::RouteSettings;
use super::table::{BoundTable, Target};
use crate::request::client_ip::TrustedProxy;
use crate::request::replace_path;
use crate::{Incoming, Reply};

/// A [`Router`](super::Router) that is bound to its state, which the server calls.
#[doc(hidden)]
pub struct App {
    pub(super) routes: BoundTable,
    pub(super) nested_fallbacks: BoundTable,
    pub(super) fallback: Target,
    pub(crate) trusted_proxies: Vec<TrustedProxy>,
}

impl App {
    /// Routes the request, runs its handler, and records it in its route's metrics.
    #[inline]
    pub fn call(&self, incoming: &mut Incoming<'_>) -> Reply {
        let target = self.find_target(incoming);
        let (settings, load_group) = target.classify(incoming.method(), || incoming.path());
        set_priority(settings.priority.unwrap_or_default());
        set_load_group(load_group);
        let operation = begin_operation(&target.pattern.route);
        if operation.is_observed() {
            return self.serve_observed(operation, target, incoming);
        }
        self.serve(target, incoming)
    }

    #[inline(never)]
    fn serve_observed(
        &self,
        operation: Operation,
        target: &Target,
        incoming: &mut Incoming<'_>,
    ) -> Reply {
        let method = incoming.method().clone();
        let mut reply = self.serve(target, incoming);
        record_request(operation, method, &mut reply);
        reply
    }

    /// Each route's label, and the methods that it has a handler for.
    pub(crate) fn list_routes(
        &self,
    ) -> impl Iterator<Item = (&'static MetricsLabel, Vec<&'static str>)> {
        let targets = self
            .routes
            .targets
            .iter()
            .chain(&self.nested_fallbacks.targets);
        targets
            .chain([&self.fallback])
            .map(|target| (&target.pattern.route, target.dispatcher.list_methods()))
    }

    /// The settings and the load group that [`call`](Self::call) will apply to a request.
    pub(crate) fn classify_request(&self, method: &Method, path: &str) -> (&RouteSettings, u16) {
        let cached = self.routes.find_cached(path);
        let target = cached.unwrap_or_else(|| self.search_tables(&to_match_form(path)));
        target.classify(method, || path)
    }

    /// As [`call`](Self::call), for a request that an outer router records.
    pub(super) fn call_nested(&self, incoming: &mut Incoming<'_>) -> Reply {
        let target = self.find_target(incoming);
        self.serve(target, incoming)
    }

    #[inline]
    fn serve(&self, target: &Target, incoming: &mut Incoming<'_>) -> Reply {
        let mut routed = Routed::new(incoming, Some(target.pattern), &self.trusted_proxies);
        target.dispatcher.serve(&mut routed)
    }

    #[inline]
    fn find_target(&self, incoming: &mut Incoming<'_>) -> &Target {
        let cached = self.routes.find_cached(incoming.path());
        cached.unwrap_or_else(|| self.search_target(incoming))
    }

    /// Not inlined, so that the matcher's stack frame is popped before the handler runs.
    #[inline(never)]
    fn search_target(&self, incoming: &mut Incoming<'_>) -> &Target {
        let path = to_match_form(incoming.path());
        let target = self.search_tables(&path);
        if matches!(path, Cow::Owned(_))
            && let Some(decoded) = decode_unreserved(incoming.path())
        {
            replace_path(incoming.parts_mut(), decoded);
        }
        target
    }

    /// `path` is in match form.
    fn search_tables(&self, path: &str) -> &Target {
        let target = self.routes.search(path);
        let target = target.or_else(|| self.nested_fallbacks.search(path));
        target.unwrap_or(&self.fallback)
    }
}

impl Target {
    #[inline]
    fn classify<'a>(
        &self,
        method: &Method,
        get_path: impl FnOnce() -> &'a str,
    ) -> (&RouteSettings, u16) {
        let method_index = get_method_index(method);
        let route = self.dispatcher.get_route(method_index);
        (
            route.settings(),
            self.load_groups.select(method_index, get_path),
        )
    }
}
