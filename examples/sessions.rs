//! Sessions from tower-sessions: a shopping cart for each client.
//!
//! `cargo run -p tambour-ecosystem --example sessions`, then
//! `curl -b cookies.txt -c cookies.txt localhost:8080/cart -d apple`.
//!
//! `MemoryStore` loses its sessions at exit. In production, use a store on Redis or PostgreSQL.

use tambour::http::StatusCode;
use tambour::middleware::CrossOriginProtectionLayer;
use tambour::routing::get;
use tambour::tower::wrap_layer;
use tambour::{BoxError, Extension, Json, Router, block_on};
use tower_sessions::cookie::time::Duration;
use tower_sessions::{Expiry, MemoryStore, Session, SessionManagerLayer};

const CART_KEY: &str = "cart";

type Cart = Json<Vec<String>>;

fn get_cart(Extension(session): Extension<Session>) -> Result<Cart, BoxError> {
    Ok(Json(block_on(session.get(CART_KEY))?.unwrap_or_default()))
}

fn add_item(session: Extension<Session>, item: String) -> Result<Cart, BoxError> {
    let Json(mut items) = get_cart(session.clone())?;
    items.push(item);
    block_on(session.insert(CART_KEY, &items))?;
    Ok(Json(items))
}

/// Deletes the session from the store, and its cookie from the client.
fn end_session(Extension(session): Extension<Session>) -> Result<StatusCode, BoxError> {
    block_on(session.flush())?;
    Ok(StatusCode::NO_CONTENT)
}

fn main() -> std::io::Result<()> {
    let sessions = SessionManagerLayer::new(MemoryStore::default())
        .with_expiry(Expiry::OnInactivity(Duration::hours(1)));
    let app = Router::new()
        .route("/cart", get(get_cart).post(add_item).delete(end_session))
        .layer((CrossOriginProtectionLayer::new(), wrap_layer(sessions)));
    tambour_examples::serve(app)
}
