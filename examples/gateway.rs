//! A gateway that calls several services at once with the blocking client ureq, and so answers in
//! the time of the slowest.
//!
//! `cargo run --example gateway -- http://localhost:9001/ http://localhost:9002/`

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tambour::extract::State;
use tambour::routing::get;
use tambour::{Json, Router};
use ureq::Agent;

struct Gateway {
    agent: Agent,
    services: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum UpstreamResult {
    Body(String),
    Error(String),
}

fn fetch_url(agent: &Agent, url: &str) -> UpstreamResult {
    match agent
        .get(url)
        .call()
        .and_then(|response| response.into_body().read_to_string())
    {
        Ok(body) => UpstreamResult::Body(body),
        Err(error) => UpstreamResult::Error(error.to_string()),
    }
}

fn fetch_all(State(gateway): State<Arc<Gateway>>) -> Json<Vec<UpstreamResult>> {
    Json(tambour::scope(|scope| {
        let calls = gateway
            .services
            .iter()
            .map(|url| scope.spawn(|| fetch_url(&gateway.agent, url)));
        let calls: Vec<_> = calls.collect();
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    }))
}

fn main() -> std::io::Result<()> {
    let config = Agent::config_builder().timeout_global(Some(Duration::from_secs(30)));
    let gateway = Gateway {
        agent: config.build().into(),
        services: std::env::args().skip(1).collect(),
    };
    tambour_examples::serve(
        Router::new()
            .route("/", get(fetch_all))
            .with_state(Arc::new(gateway)),
    )
}
