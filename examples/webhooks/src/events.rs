//! Publishing events, singly or from a file; exporting them; and watching their delivery.

use std::io::{self, BufRead, BufReader};
use std::iter;
use std::time::Duration;

use r2d2_postgres::postgres::GenericClient;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tambour::extract::{Multipart, Path, State, Valid};
use tambour::http::{StatusCode, header::CONTENT_TYPE};
use tambour::middleware::get_trace_headers;
use tambour::response::sse::{Event, Sse};
use tambour::response::{ContentDisposition, IntoResponse};
use tambour::{Body, Extension, Json};
use utoipa::ToSchema;
use validator::Validate;

use crate::auth::{TenantId, validate_name};
use crate::{Pool, Result, create_error};

pub const MAX_EVENT_SIZE: usize = 16 * 1024;
/// How many events one statement imports or exports.
const BATCH_LEN: usize = 1000;
const MAX_REPORTED_ERROR_COUNT: usize = 100;
const PROGRESS_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Deserialize, Serialize, ToSchema, Validate)]
pub struct NewEvent {
    #[schema(pattern = "^[a-z0-9._-]{1,64}$")]
    #[validate(custom(function = validate_name))]
    kind: String,
    /// Any JSON. Its numbers and the order of its keys are preserved.
    #[schema(value_type = Value)]
    payload: Box<RawValue>,
}

#[derive(Serialize, ToSchema)]
pub struct PublishedEvent {
    id: i64,
}

/// The multipart form of an import.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes a body that is streamed")]
struct ImportForm {
    /// One `NewEvent` on each line.
    #[schema(format = Binary)]
    file: String,
}

#[derive(Default, Serialize, ToSchema)]
pub struct ImportReport {
    imported_count: usize,
    rejected_count: usize,
    /// The number and the error of each rejected line, up to 100 of them.
    errors: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
struct Progress {
    pending: i64,
    delivered: i64,
    failed: i64,
}

impl NewEvent {
    fn to_line(&self) -> Result<String> {
        // In JSON, a line break can only be whitespace.
        Ok(serde_json::to_string(self)?.replace(['\r', '\n'], " "))
    }

    fn parse_line(line: &[u8]) -> Result<Self> {
        if line.len() > MAX_EVENT_SIZE {
            return Err(format!("the event is larger than {MAX_EVENT_SIZE} bytes").into());
        }
        let event: Self = serde_json::from_slice(line)?;
        event.validate()?;
        Ok(event)
    }
}

/// Stores the events with a delivery for each endpoint, and returns the last one's id.
fn insert_events(
    client: &mut impl GenericClient,
    tenant_id: i64,
    bodies: &[String],
) -> Result<Option<i64>> {
    let trace_headers = get_trace_headers();
    let trace_parent = trace_headers
        .get("traceparent")
        .and_then(|value| value.to_str().ok());
    let sql = "WITH event AS (
                   INSERT INTO events (tenant_id, body, trace_parent) SELECT $1, unnest($2::text[]), $3 RETURNING id
               ), endpoint AS (
                   SELECT id FROM endpoints WHERE tenant_id = $1 FOR KEY SHARE
               ), delivery AS (
                   INSERT INTO deliveries (event_id, endpoint_id) SELECT event.id, endpoint.id FROM event, endpoint
               )
               SELECT max(id) FROM event";
    Ok(client
        .query_one(sql, &[&tenant_id, &bodies, &trace_parent])?
        .get(0))
}

/// Publish an event to every endpoint.
#[utoipa::path(post, path = "/events", request_body = NewEvent, responses((status = ACCEPTED, body = PublishedEvent)))]
pub fn publish_event(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
    Valid(Json(event)): Valid<Json<NewEvent>>,
) -> Result<impl IntoResponse> {
    let id = insert_events(&mut *pool.get()?, tenant_id, &[event.to_line()?])?;
    let id = id.ok_or("the event was not inserted")?;
    Ok((StatusCode::ACCEPTED, Json(PublishedEvent { id })))
}

/// Publish each valid line of a file. If the upload fails, none is published.
#[utoipa::path(
    post,
    path = "/imports",
    request_body(content = ImportForm, content_type = "multipart/form-data"),
    responses((status = OK, body = ImportReport)),
)]
pub fn import_events(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
    mut form: Multipart,
) -> Result<Json<ImportReport>> {
    let file = loop {
        match form.next_field()? {
            Some(field) if field.name() == Some("file") => break field,
            Some(_) => {}
            None => {
                let error = create_error(StatusCode::UNPROCESSABLE_ENTITY, "The form has no file");
                return Err(error.with_field("file", "is required").into());
            }
        }
    };
    let mut connection = pool.get()?;
    let mut transaction = connection.transaction()?;
    let (mut report, mut batch) = (ImportReport::default(), Vec::new());
    for (line_number, line) in (1..).zip(BufReader::new(file).split(b'\n')) {
        let line = line?;
        let line = line
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&line)
            .trim_ascii();
        if line.is_empty() {
            continue;
        }
        match NewEvent::parse_line(line) {
            Ok(event) => {
                report.imported_count += 1;
                batch.push(event.to_line()?);
            }
            Err(error) => {
                report.rejected_count += 1;
                if report.errors.len() < MAX_REPORTED_ERROR_COUNT {
                    report.errors.push(format!("line {line_number}: {error}"));
                }
            }
        }
        if batch.len() == BATCH_LEN {
            insert_events(&mut transaction, tenant_id, &batch)?;
            batch.clear();
        }
    }
    insert_events(&mut transaction, tenant_id, &batch)?;
    transaction.commit()?;
    Ok(Json(report))
}

/// Export every event, in the format of an import.
#[utoipa::path(get, path = "/events", responses((status = OK, content_type = "application/x-ndjson")))]
pub fn export_events(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
) -> impl IntoResponse {
    let sql = r"SELECT max(id), string_agg(body || E'\n', '' ORDER BY id)
                FROM (SELECT id, body FROM events WHERE tenant_id = $1 AND id > $2 ORDER BY id LIMIT $3) AS batch";
    // One query for each batch, so that a slow client holds no connection.
    let query_batch = move |last_id: i64| -> Result<_> {
        Ok(pool
            .get()?
            .query_one(sql, &[&tenant_id, &last_id, &(BATCH_LEN as i64)])?)
    };
    let body = Body::stream(move |writer| {
        let mut batch = query_batch(0).map_err(io::Error::other)?;
        while let Some(last_id) = batch.get(0) {
            writer.write_all(batch.get::<_, &str>(1).as_bytes())?;
            batch = query_batch(last_id).map_err(io::Error::other)?;
        }
        Ok(())
    });
    let disposition = ContentDisposition::attachment("events.ndjson");
    (disposition, [(CONTENT_TYPE, "application/x-ndjson")], body)
}

fn query_progress(pool: &Pool, tenant_id: i64, event_id: i64) -> Result<Progress> {
    let sql = "SELECT count(*) FILTER (WHERE status = 'pending'),
                      count(*) FILTER (WHERE status = 'delivered'),
                      count(*) FILTER (WHERE status = 'failed')
               FROM events LEFT JOIN deliveries ON event_id = id
               WHERE tenant_id = $1 AND id = $2 GROUP BY id";
    let row = pool.get()?.query_opt(sql, &[&tenant_id, &event_id])?;
    let row = row.ok_or_else(|| create_error(StatusCode::NOT_FOUND, "There is no such event"))?;
    Ok(Progress {
        pending: row.get(0),
        delivered: row.get(1),
        failed: row.get(2),
    })
}

/// Watch an event's delivery.
///
/// The counts `pending`, `delivered` and `failed` are sent at each change, until none is pending.
#[utoipa::path(
    get,
    path = "/events/{id}/progress",
    params(("id" = i64, Path)),
    responses((status = OK, content_type = "text/event-stream")),
)]
pub fn watch_progress(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
    Path(event_id): Path<i64>,
) -> Result<impl IntoResponse> {
    let mut current = query_progress(&pool, tenant_id, event_id)?;
    let mut last_sent: Option<Progress> = None;
    let mut wait_for_change = move || -> Result<Option<Event>> {
        while last_sent == Some(current) {
            // The sleep fails when the client disconnects, and at shutdown.
            if current.pending == 0 || tambour::sleep(PROGRESS_POLL_INTERVAL).is_err() {
                return Ok(None);
            }
            current = query_progress(&pool, tenant_id, event_id)?;
        }
        last_sent = Some(current);
        Ok(Some(Event::default().json_data(current)?))
    };
    Ok(Sse::new(iter::from_fn(move || {
        wait_for_change().transpose()
    })))
}
