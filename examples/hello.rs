//! The smallest server.
//!
//! `cargo run --example hello`, then `curl localhost:8080/hello/Ada`.

use tambour::extract::Path;
use tambour::routing::get;
use tambour::{Router, Server};

fn main() -> std::io::Result<()> {
    let app = Router::new().route("/", get(|| "Hello, World!")).route(
        "/hello/{name}",
        get(|Path(name): Path<String>| format!("Hello, {name}!")),
    );

    let server = Server::bind(tambour_examples::address())?;
    println!("Listening on http://{}", server.local_addr()?);
    server.serve(app)
}
