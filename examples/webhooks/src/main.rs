//! A multi-tenant webhook service. Tenants register endpoints and publish events, and workers
//! deliver each event to each endpoint, signed and with retries.
//!
//! ```sh
//! DATABASE_URL=postgresql://user@localhost/name ALLOWED_ORIGINS=http://localhost:9000 \
//!     cargo run -p tambour-webhooks
//! curl localhost:8080/v1/tenants --json '{"name": "acme", "password": "correct horse"}'
//! curl localhost:8080/openapi.json
//! ```
//!
//! | variable | default | meaning |
//! |---|---|---|
//! | `DATABASE_URL` | required | the PostgreSQL database |
//! | `ALLOWED_ORIGINS` | required | the `scheme://host[:port]` that endpoints may have, separated by commas |
//! | `ADDRESS` | `127.0.0.1:8080` | the API, `/live` and `/ready` |
//! | `ADMIN_ADDRESS` | `127.0.0.1:8081` | `/metrics` and the live page |
//! | `REQUESTS_PER_MINUTE` | 600 | for each tenant; before authentication, for each address |
//! | `RETRY_DELAY_MS` | 10000 | before the second attempt; it then doubles |
//! | `DRAIN_DELAY_MS` | 0 | how long `/ready` fails before shutdown begins |
//! | `OTEL_EXPORTER_OTLP_ENDPOINT` | none | the collector of traces |

mod auth;
mod delivery;
mod endpoints;
mod events;
mod telemetry;

use std::env;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use r2d2_postgres::PostgresConnectionManager;
use r2d2_postgres::postgres::NoTls;
use tambour::extract::{DefaultBodyLimit, FromRef};
use tambour::http::StatusCode;
use tambour::middleware::{
    ConcurrencyLimitLayer, CrossOriginProtectionLayer, PriorityLayer, RateLimitLayer,
    RequestIdLayer, TimeoutLayer, TraceLayer, from_fn_with_state,
};
use tambour::observe::Observer;
use tambour::openapi::{OpenApiRouter, routes};
use tambour::response::{HttpError, HttpErrorKind};
use tambour::routing::get;
use tambour::{BoxError, Json, Priority, Router, Server, ServerHandle};
use utoipa::OpenApi;

use auth::{SecuritySchemes, TenantId};
use delivery::Dispatcher;
use endpoints::AllowedOrigins;

const POOL_SIZE: u32 = 16;
/// Each import holds a connection, so this is well below [`POOL_SIZE`].
const MAX_IMPORT_COUNT: usize = 4;
const MAX_IMPORT_SIZE: usize = 16 << 20;
const WORKER_COUNT: usize = 8;

type Pool = r2d2::Pool<PostgresConnectionManager<NoTls>>;
/// An [`HttpError`] reaches the client. Any other error is logged, and gives 500.
type Result<T> = std::result::Result<T, BoxError>;

#[derive(Clone, FromRef)]
struct AppState {
    pool: Pool,
    allowed_origins: AllowedOrigins,
}

#[derive(OpenApi)]
#[openapi(
    info(title = "Webhooks", description = "Delivers each tenant's events to its endpoints."),
    modifiers(&SecuritySchemes),
    security(("api_key" = []), ("session" = [])),
)]
struct Api;

fn create_error(status: StatusCode, message: &str) -> HttpError {
    HttpError::new(status, HttpErrorKind::Other, message)
}

fn read_setting<T: FromStr<Err: ToString>>(name: &str, default: Option<&str>) -> Result<T> {
    let text = env::var(name).ok().or(default.map(String::from));
    let value = text.ok_or_else(|| format!("set {name}"))?.parse::<T>();
    value.map_err(|error| format!("invalid {name}: {}", error.to_string()).into())
}

fn build_router(state: AppState, server: ServerHandle) -> Result<Router> {
    let request_count = read_setting("REQUESTS_PER_MINUTE", Some("600"))?;
    let rate_limit = RateLimitLayer::new(request_count, Duration::from_secs(60));
    let timeout = TimeoutLayer::new(Duration::from_secs(30));

    let public_api = OpenApiRouter::new()
        .routes(routes!(auth::sign_up, auth::log_in, auth::log_out))
        .route_layer((rate_limit.clone(), timeout));
    let tenant_api = OpenApiRouter::new()
        .routes(routes!(
            endpoints::create_endpoint,
            endpoints::list_endpoints,
            endpoints::delete_endpoint
        ))
        .routes(routes!(
            events::publish_event,
            events::export_events,
            events::watch_progress
        ))
        .route_layer(timeout)
        .routes(routes!(events::import_events).layer((
            ConcurrencyLimitLayer::new(MAX_IMPORT_COUNT),
            DefaultBodyLimit::max(MAX_IMPORT_SIZE),
        )))
        .route_layer((
            from_fn_with_state(state.clone(), auth::authenticate),
            rate_limit.key_by(|request| request.extensions().get::<TenantId>().copied()),
        ));
    let (api, description) = OpenApiRouter::with_openapi(Api::openapi())
        .nest("/v1", public_api.merge(tenant_api))
        .layer((
            RequestIdLayer::new(),
            TraceLayer::new_for_http().propagate_trace_context(),
            CrossOriginProtectionLayer::new(),
        ))
        .problem_details()
        .with_state(state)
        .split_for_parts();

    let check_readiness = move || match server.is_shutting_down() {
        true => StatusCode::SERVICE_UNAVAILABLE,
        false => StatusCode::OK,
    };
    let probes = Router::new()
        .route("/live", get(StatusCode::OK))
        .route("/ready", get(check_readiness))
        .route_layer(PriorityLayer::new(Priority::High));
    Ok(api
        .merge(probes)
        .route("/openapi.json", get(Json(description))))
}

fn main() -> Result<()> {
    let tracer_provider = telemetry::init_tracing()?;
    let allowed_origins = read_setting("ALLOWED_ORIGINS", None)?;
    let manager = PostgresConnectionManager::new(read_setting("DATABASE_URL", None)?, NoTls);
    let pool = Pool::builder()
        .max_size(POOL_SIZE)
        .min_idle(Some(1))
        .build(manager)?;
    pool.get()?.batch_execute(include_str!("schema.sql"))?;

    let observer = Observer::new()?;
    let admin = Server::bind(read_setting::<String>(
        "ADMIN_ADDRESS",
        Some("127.0.0.1:8081"),
    )?)?;
    let server = Server::bind(read_setting::<String>("ADDRESS", Some("127.0.0.1:8080"))?)?
        .max_body_size(events::MAX_EVENT_SIZE)
        .drain_delay(Duration::from_millis(read_setting(
            "DRAIN_DELAY_MS",
            Some("0"),
        )?))
        .observer(&observer);

    let retry_delay = Duration::from_millis(read_setting("RETRY_DELAY_MS", Some("10000"))?);
    let dispatcher = Arc::new(Dispatcher::new(pool.clone(), retry_delay));
    for _ in 0..WORKER_COUNT {
        let dispatcher = dispatcher.clone();
        server.handle().spawn(move || dispatcher.run_worker());
    }
    observer.add_metrics(move || dispatcher.format_metrics());
    let cleanup_pool = pool.clone();
    server
        .handle()
        .spawn(move || auth::run_session_cleanup(&cleanup_pool));

    let router = build_router(
        AppState {
            pool,
            allowed_origins,
        },
        server.handle(),
    )?;
    println!("Listening on http://{}", server.local_addr()?);
    println!("Admin on http://{}", admin.local_addr()?);
    server.admin(admin, observer.router()).serve(router)?;
    Ok(tracer_provider.shutdown()?)
}
