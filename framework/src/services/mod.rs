//! Static files. Needs the `fs` feature, which is on by default.
//!
//! Both services send a content type from the file's extension, `ETag` and `Last-Modified`, and
//! support conditional and range requests. A large file is sent with `sendfile`.

mod conditions;
mod content_type;
mod fingerprint;
mod open;
mod send;
mod serve_dir;
mod serve_file;

pub use serve_dir::ServeDir;
pub use serve_file::ServeFile;
