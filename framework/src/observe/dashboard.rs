//! The live page, and the metrics, dump, trace and profiles over HTTP.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, UNIX_EPOCH};

use http::StatusCode;
use http::header::{
    CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST,
};
use http::uri::Authority;
use serde_json::{Value, json};

use super::metrics::HAND_OFF_REASONS;
use super::{Histogram, NO_ROUTE, Observer, Profile};
use crate::extract::{Query, Request, State};
use crate::middleware::{ConcurrencyLimitLayer, Next, from_fn_with_state};
use crate::response::{Html, IntoResponse, Response};
use crate::routing::get;
use crate::{Body, Json, Router};

const MAX_RECORDING_SECONDS: f64 = 60.0;
/// Dumps, traces and profiles take tens of megabytes each, until their response is sent.
const MAX_RUNNING_RECORDING_COUNT: usize = 4;
const MAX_QUEUED_RECORDING_COUNT: usize = 16;
/// The page loads nothing from other origins, and cannot be framed.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; \
    style-src 'unsafe-inline'; connect-src 'self'; img-src data: blob:; frame-ancestors 'none'";

type QueryParameters = Query<HashMap<String, String>>;
type HandlerResult<T> = Result<T, (StatusCode, String)>;

impl Observer {
    /// Routes for the live page at `/`, and for `/metrics`, `/dump`, `/trace.json`, `/on-cpu.svg`
    /// and `/off-cpu.svg`. They show the program's internals to whoever can reach them, so serve
    /// them on a loopback address of their own.
    ///
    /// All but `/metrics` answer 403 unless the request's host is `localhost`, an IP address or an
    /// [allowed host](super::ObserverBuilder::allow_host).
    ///
    /// ```
    /// use tambour::{Server, observe::Observer};
    ///
    /// let observer = Observer::new()?;
    /// let (admin, pages) = (Server::bind("127.0.0.1:0")?.workers(1), observer.router());
    /// # admin.handle().shutdown();
    /// let thread = std::thread::spawn(move || admin.serve(pages));
    /// # thread.join().unwrap()?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn router(&self) -> Router {
        let serve_graph =
            |draw_graph| get(move |observer, query| get_flame_graph(observer, query, draw_graph));
        let recording_limit = ConcurrencyLimitLayer::new(MAX_RUNNING_RECORDING_COUNT)
            .queue(MAX_QUEUED_RECORDING_COUNT);
        Router::new()
            .route("/dump", get(get_dump))
            .route("/trace.json", get(get_trace))
            .route("/on-cpu.svg", serve_graph(draw_on_cpu_graph))
            .route("/off-cpu.svg", serve_graph(draw_off_cpu_graph))
            .route("/graphs.json", get(get_both_flame_graphs))
            .route_layer(recording_limit)
            .route("/", get(get_page))
            .route("/figures.json", get(get_statistics))
            .route_layer(from_fn_with_state(self.clone(), check_host))
            .route("/metrics", get(get_metrics))
            .with_state(self.clone())
    }

    fn is_host_allowed(&self, authority: &Authority) -> bool {
        let host = authority.host().to_ascii_lowercase();
        let name = host.strip_suffix('.').unwrap_or(&host);
        let is_same_name =
            |allowed: &String| name.eq_ignore_ascii_case(allowed.trim_end_matches('.'));
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name.rsplit('.').next() == Some("localhost")
            || self.state.allowed_hosts.iter().any(is_same_name)
    }
}

/// A loopback listener does not keep a web site out: the site can point its own name at 127.0.0.1
/// (DNS rebinding), and the browser then lets it read these pages. Its requests carry that name.
fn check_host(State(observer): State<Observer>, request: Request, next: Next) -> Response {
    let header = request.headers().get(HOST);
    let from_header = header.map(|value| Authority::try_from(value.as_bytes()).ok());
    let from_target = request.uri().authority().cloned().map(Some);
    // No browser omits both, as an HTTP/1.0 client may.
    let is_allowed = from_header
        .into_iter()
        .chain(from_target)
        .all(|authority| authority.is_some_and(|authority| observer.is_host_allowed(&authority)));
    if is_allowed {
        return next.run(request);
    }
    let message = "This page is served only under `localhost` or an IP address. To use another \
        host name, pass it to `Observer::builder().allow_host(..)`.";
    (StatusCode::FORBIDDEN, message).into_response()
}

fn get_page() -> impl IntoResponse {
    let headers = [
        (CONTENT_SECURITY_POLICY, PAGE_POLICY),
        (CACHE_CONTROL, "no-store"),
    ];
    (headers, Html(include_str!("dashboard.html")))
}

fn get_metrics(State(observer): State<Observer>) -> impl IntoResponse {
    let headers = [(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (headers, observer.metrics())
}

fn get_dump(Query(query): QueryParameters) -> String {
    match query.contains_key("all") {
        true => format!("{:#}", super::dump()),
        false => super::dump().to_string(),
    }
}

fn parse_duration(Query(query): &QueryParameters) -> HandlerResult<Duration> {
    let text = query.get("seconds").map_or("2", |seconds| seconds.trim());
    match text.parse() {
        Ok(seconds) if seconds > 0.0 && seconds <= MAX_RECORDING_SECONDS => {
            Ok(Duration::from_secs_f64(seconds))
        }
        _ => Err((
            StatusCode::BAD_REQUEST,
            format!(
                "`seconds` is {text:?}; use a number above 0 and up to {MAX_RECORDING_SECONDS}"
            ),
        )),
    }
}

fn get_trace(
    State(observer): State<Observer>,
    query: QueryParameters,
) -> HandlerResult<impl IntoResponse> {
    let trace = observer.trace(parse_duration(&query)?);
    let headers = [
        (CONTENT_TYPE, "application/json"),
        (CONTENT_DISPOSITION, "attachment; filename=\"trace.json\""),
    ];
    Ok((headers, Body::stream(move |writer| trace.write_to(writer))))
}

fn draw_on_cpu_graph(profile: &Profile) -> String {
    profile.on_cpu.flame_graph("On CPU, by route")
}

fn draw_off_cpu_graph(profile: &Profile) -> String {
    profile.off_cpu.flame_graph("Parked, by route")
}

fn get_flame_graph(
    State(observer): State<Observer>,
    query: QueryParameters,
    draw_graph: fn(&Profile) -> String,
) -> HandlerResult<impl IntoResponse> {
    let svg = draw_graph(&observer.profile(parse_duration(&query)?));
    Ok(([(CONTENT_TYPE, "image/svg+xml")], svg))
}

fn get_both_flame_graphs(
    State(observer): State<Observer>,
    query: QueryParameters,
) -> HandlerResult<Json<Value>> {
    let profile = observer.profile(parse_duration(&query)?);
    Ok(Json(
        json!({"on": draw_on_cpu_graph(&profile), "off": draw_off_cpu_graph(&profile)}),
    ))
}

fn get_statistics(State(observer): State<Observer>) -> Json<Value> {
    let totals = observer.totals();
    let get_counts =
        |histogram: &Histogram| Vec::from_iter(histogram.cumulative().map(|(_, count)| count));
    let bounds = totals
        .queue_delay
        .cumulative()
        .filter_map(|(bound, _)| Some(bound?.as_secs_f64()));
    let routes = totals.routes.iter().map(|(&name, route)| {
        json!({
            "name": if name.is_empty() { NO_ROUTE } else { name },
            "requests": route.latency.count(),
            "failures": route.requests[4],
            "latency": get_counts(&route.latency),
            "cpu": route.cpu.as_secs_f64(),
            "parked": route.parked.as_secs_f64(),
            "queued": route.queued.as_secs_f64(),
            "preemptions": route.preemptions,
        })
    });
    let reports = observer.reports().into_iter().rev().map(|report| {
        let timestamp = report.at.duration_since(UNIX_EPOCH).unwrap_or_default();
        json!({"at": timestamp.as_secs(), "text": report.to_string()})
    });
    Json(json!({
        "bounds": Vec::from_iter(bounds),
        "routes": Vec::from_iter(routes),
        "queueDelay": get_counts(&totals.queue_delay),
        "handOffs": HashMap::<_, _>::from_iter(HAND_OFF_REASONS.into_iter().zip(totals.hand_offs)),
        "connections": observer.connections(),
        "coroutines": observer.count_coroutines_by_state(),
        "reports": Vec::from_iter(reports),
    }))
}
