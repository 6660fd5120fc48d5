//! The URLs to which a tenant's events are delivered.

use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tambour::extract::{Path, State};
use tambour::http::{StatusCode, Uri};
use tambour::response::IntoResponse;
use tambour::{BoxError, Extension, Json};
use utoipa::ToSchema;

use crate::auth::{TenantId, generate_token};
use crate::{Pool, Result, create_error};

const MAX_ENDPOINTS_PER_TENANT: i64 = 10;

/// Without this list, a tenant could make the service call any address of its own network.
#[derive(Clone)]
pub struct AllowedOrigins(Arc<[Uri]>);

impl FromStr for AllowedOrigins {
    type Err = BoxError;

    fn from_str(list: &str) -> Result<Self> {
        let parse_origin = |text: &str| match text.trim().parse::<Uri>() {
            Ok(origin) if origin.scheme().is_some() && origin.path() == "/" => Ok(origin),
            _ => Err(format!("`{text}` is not scheme://host[:port]").into()),
        };
        list.split(',')
            .map(parse_origin)
            .collect::<Result<_>>()
            .map(Self)
    }
}

impl AllowedOrigins {
    fn contains_origin_of(&self, url: &Uri) -> bool {
        let is_same =
            |origin: &Uri| origin.scheme() == url.scheme() && origin.authority() == url.authority();
        self.0.iter().any(is_same)
    }
}

#[derive(Deserialize, ToSchema)]
pub struct NewEndpoint {
    /// Its origin must be one that the operator allows.
    url: String,
}

#[derive(Serialize, ToSchema)]
pub struct Endpoint {
    id: i64,
    url: String,
    /// The key of each delivery's `webhook-signature`.
    secret: String,
}

/// Register an endpoint.
#[utoipa::path(post, path = "/endpoints", request_body = NewEndpoint, responses((status = CREATED, body = Endpoint)))]
pub fn create_endpoint(
    State(pool): State<Pool>,
    State(allowed_origins): State<AllowedOrigins>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
    Json(endpoint): Json<NewEndpoint>,
) -> Result<impl IntoResponse> {
    let url = endpoint.url.trim().parse::<Uri>().ok();
    let Some(url) = url.filter(|url| allowed_origins.contains_origin_of(url)) else {
        let error = create_error(
            StatusCode::FORBIDDEN,
            "Deliveries to this URL are not allowed",
        );
        return Err(error
            .with_field("url", "must have an allowed origin")
            .into());
    };
    let (url, secret) = (url.to_string(), generate_token()?);

    let mut connection = pool.get()?;
    let mut transaction = connection.transaction()?;
    // The lock keeps concurrent requests from exceeding the quota together.
    transaction.execute(
        "SELECT FROM tenants WHERE id = $1 FOR NO KEY UPDATE",
        &[&tenant_id],
    )?;
    let sql = "INSERT INTO endpoints (tenant_id, url, secret) SELECT $1, $2, $3
               WHERE (SELECT count(*) FROM endpoints WHERE tenant_id = $1) < $4 RETURNING id";
    let Some(row) =
        transaction.query_opt(sql, &[&tenant_id, &url, &secret, &MAX_ENDPOINTS_PER_TENANT])?
    else {
        let message = format!("A tenant may have {MAX_ENDPOINTS_PER_TENANT} endpoints; delete one");
        return Err(create_error(StatusCode::CONFLICT, &message).into());
    };
    transaction.commit()?;
    let id = row.get("id");
    Ok((StatusCode::CREATED, Json(Endpoint { id, url, secret })))
}

/// List the endpoints.
#[utoipa::path(get, path = "/endpoints", responses((status = OK, body = [Endpoint])))]
pub fn list_endpoints(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
) -> Result<Json<Vec<Endpoint>>> {
    let sql = "SELECT id, url, secret FROM endpoints WHERE tenant_id = $1 ORDER BY id";
    let rows = pool.get()?.query(sql, &[&tenant_id])?;
    let endpoints = rows.iter().map(|row| Endpoint {
        id: row.get("id"),
        url: row.get("url"),
        secret: row.get("secret"),
    });
    Ok(Json(endpoints.collect()))
}

/// Delete an endpoint and its deliveries.
#[utoipa::path(delete, path = "/endpoints/{id}", params(("id" = i64, Path)), responses((status = NO_CONTENT)))]
pub fn delete_endpoint(
    State(pool): State<Pool>,
    Extension(TenantId(tenant_id)): Extension<TenantId>,
    Path(id): Path<i64>,
) -> Result<StatusCode> {
    let sql = "DELETE FROM endpoints WHERE tenant_id = $1 AND id = $2";
    match pool.get()?.execute(sql, &[&tenant_id, &id])? {
        0 => Err(create_error(StatusCode::NOT_FOUND, "There is no such endpoint").into()),
        _ => Ok(StatusCode::NO_CONTENT),
    }
}
