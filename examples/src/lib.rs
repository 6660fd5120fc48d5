//! What the examples share: where to listen.

use std::{env, io};

use tambour::{Router, Server};

/// `$ADDRESS`, or port 8080 on loopback.
pub fn address() -> String {
    env::var("ADDRESS").unwrap_or_else(|_| "127.0.0.1:8080".to_owned())
}

/// Prints the URL, then serves `app` until Ctrl-C.
pub fn serve(app: Router) -> io::Result<()> {
    let server = Server::bind(address())?;
    println!("Listening on http://{}", server.local_addr()?);
    server.serve(app)
}
