//! Queries through async drivers. Each connects on first use, and stays connected.

use axum::body::Bytes;
use axum::http::{StatusCode, Uri};
use deadpool_postgres::{Manager, Pool};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::{Client as HttpClient, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use std::env;
use std::error::Error;
use std::sync::LazyLock;
use tokio::sync::OnceCell;
use tokio_postgres::{Client, NoTls, Statement};
use work::database::{POSTGRES_PARAMETER, POSTGRES_QUERY, REDIS_KEY};

type BoxError = Box<dyn Error + Send + Sync>;

/// The reply of a route: the value, or 502 with the driver's message.
pub type QueryReply = Result<String, (StatusCode, String)>;

/// One connection for each of the load's, as the blocking driver has.
const POOL_SIZE: usize = 64;

async fn run_query(query: impl Future<Output = Result<String, BoxError>>) -> QueryReply {
    let result = query.await;
    result.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))
}

/// Every request shares one multiplexed connection.
pub async fn query_redis() -> QueryReply {
    static CONNECTION: OnceCell<MultiplexedConnection> = OnceCell::const_new();
    let connect = async || -> Result<MultiplexedConnection, BoxError> {
        let client = redis::Client::open(env::var("REDIS_URL")?)?;
        Ok(client.get_multiplexed_async_connection().await?)
    };
    // Boxed, so that the future of every later request does not hold room for connecting.
    let connection = CONNECTION.get_or_try_init(|| Box::pin(connect()));
    run_query(async { Ok(connection.await?.clone().get(REDIS_KEY).await?) }).await
}

/// Every request is pipelined on one connection.
pub async fn query_postgres_pipelined() -> QueryReply {
    static CONNECTION: OnceCell<(Client, Statement)> = OnceCell::const_new();
    let connect = async || -> Result<(Client, Statement), BoxError> {
        let url = env::var("POSTGRES_URL")?;
        let (client, connection) = tokio_postgres::connect(&url, NoTls).await?;
        tokio::spawn(connection);
        let statement = client.prepare(POSTGRES_QUERY).await?;
        Ok((client, statement))
    };
    run_query(async {
        let (client, statement) = CONNECTION.get_or_try_init(|| Box::pin(connect())).await?;
        query_row(client, statement).await
    })
    .await
}

/// Each request takes a connection from a pool.
pub async fn query_postgres_pooled() -> QueryReply {
    static POOL: OnceCell<Pool> = OnceCell::const_new();
    let create_pool = async || -> Result<Pool, BoxError> {
        let manager = Manager::new(env::var("POSTGRES_URL")?.parse()?, NoTls);
        Ok(Pool::builder(manager).max_size(POOL_SIZE).build()?)
    };
    run_query(async {
        let client = POOL.get_or_try_init(create_pool).await?.get().await?;
        query_row(&client, &client.prepare_cached(POSTGRES_QUERY).await?).await
    })
    .await
}

async fn query_row(client: &Client, statement: &Statement) -> Result<String, BoxError> {
    let row = client.query_one(statement, &[&POSTGRES_PARAMETER]).await?;
    Ok(row.try_get(0)?)
}

/// One GET of `$UPSTREAM_URL`.
pub async fn fetch_upstream() -> QueryReply {
    static CLIENT: LazyLock<HttpClient<HttpConnector, Empty<Bytes>>> = LazyLock::new(|| {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        HttpClient::builder(TokioExecutor::new()).build(connector)
    });
    static URL: LazyLock<Uri> = LazyLock::new(|| work::get_upstream_url().parse().expect("a URL"));
    run_query(async {
        let body = CLIENT.get(URL.clone()).await?.into_body().collect().await?;
        Ok(String::from_utf8(body.to_bytes().into())?)
    })
    .await
}

/// Four concurrent GETs of `$UPSTREAM_URL`, concatenated.
pub async fn fetch_upstream_concurrently() -> QueryReply {
    let fetch = fetch_upstream;
    let bodies = futures_util::future::try_join4(fetch(), fetch(), fetch(), fetch()).await?;
    Ok(<[String; 4]>::from(bodies).concat())
}
