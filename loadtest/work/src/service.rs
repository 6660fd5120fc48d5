//! The route that stands for a real service: about 4 KB of JSON behind the usual middleware.

use serde::Serialize;
use std::sync::LazyLock;
use std::time::Duration;

/// The timeout around the route, which never passes.
pub const TIMEOUT: Duration = Duration::from_secs(30);

const ORDER_COUNT: u64 = 28;
const STATUSES: [&str; 4] = ["pending", "paid", "shipped", "refunded"];

/// One element of the reply.
#[derive(Serialize)]
pub struct Order {
    id: u64,
    reference: String,
    email: String,
    status: &'static str,
    total_cents: u64,
    created_at: String,
}

/// The reply. Its values vary, so that it compresses about as well as real records do.
pub fn get_orders() -> &'static [Order] {
    static ORDERS: LazyLock<Vec<Order>> =
        LazyLock::new(|| (1..=ORDER_COUNT).map(create_order).collect());
    &ORDERS
}

fn create_order(index: u64) -> Order {
    let hash = index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
    Order {
        id: 48_000 + index,
        reference: format!("{hash:012x}"),
        email: format!("customer{}@example.com", hash % 9973),
        status: STATUSES[(hash % 4) as usize],
        total_cents: hash % 50_000,
        created_at: format!("2026-11-{index:02}T{:02}:{:02}:00Z", hash % 24, hash % 59),
    }
}

/// Writes the access log to standard output.
#[cfg(feature = "logging")]
pub fn start_logging() {
    tracing_subscriber::fmt().init();
}
