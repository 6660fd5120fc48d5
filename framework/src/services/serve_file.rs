use std::path::{Path, PathBuf};

use super::open::{is_not_found, open_file};
use super::send::{OpenFile, build_file_reply, check_method, define_precompressed_methods};
use crate::Reply;
use crate::extract::Request;
use crate::request::accept_encoding::CodingSet;
use crate::request::with_routed;
use crate::response::{Response, build_not_found_reply, report_internal_error};
use crate::routing::{Routed, Service};

/// Serves one file, regardless of the request's path.
///
/// ```
/// use tambour::{Router, services::ServeFile, test::TestClient};
///
/// let app = Router::new().route_service("/manifest", ServeFile::new("Cargo.toml"));
/// assert!(TestClient::new(app).get("/manifest").send().text().contains("[package]"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeFile {
    path: PathBuf,
    codings: CodingSet,
}

impl ServeFile {
    /// Serves the file at `path`, which is opened for each request.
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self {
            path: path.as_ref().to_owned(),
            codings: CodingSet::default(),
        }
    }

    define_precompressed_methods!();
}

impl Service for ServeFile {
    fn call(&self, request: Request) -> Response {
        with_routed(request, |routed| self.serve(routed)).into()
    }

    fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        if let Err(rejection) = check_method(routed.incoming) {
            return rejection;
        }
        let open = |path: &Path| OpenFile::new(open_file(path, 0)?);
        match open(&self.path).and_then(|file| {
            build_file_reply(routed.incoming, file, &self.path, self.codings, open)
        }) {
            Ok(reply) => reply,
            Err(error) if is_not_found(&error) => build_not_found_reply(),
            Err(error) => {
                report_internal_error(format!("cannot open {}: {error}", self.path.display()))
            }
        }
    }
}
