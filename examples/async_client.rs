//! Calling a client that is only async. `tambour::block_on` parks the request, not the core.
//!
//! `cargo run --example async_client -- http://localhost:9001/`

use tambour::http::StatusCode;
use tambour::routing::get;
use tambour::{BoxError, Router, block_on};

fn fetch_text(client: &reqwest::Client, url: &str) -> reqwest::Result<String> {
    let response = block_on(client.get(url).send())?;
    block_on(response.text())
}

fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("give the URL to fetch")?;
    let client = reqwest::Client::new();
    let handler = move || fetch_text(&client, &url).or(Err(StatusCode::BAD_GATEWAY));
    Ok(tambour_examples::serve(
        Router::new().route("/", get(handler)),
    )?)
}
