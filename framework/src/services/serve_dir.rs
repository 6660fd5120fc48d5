use std::borrow::Cow;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use http::StatusCode;
use http::header::{ETAG, LAST_MODIFIED};
use percent_encoding::percent_decode_str;

use super::open::{is_not_found, open_beneath};
use super::send::{OpenFile, build_file_reply, check_method, define_precompressed_methods};
use crate::Reply;
use crate::extract::Request;
use crate::request::accept_encoding::CodingSet;
use crate::request::with_routed;
use crate::response::{
    IntoResponse, Redirect, Response, build_not_found_reply, report_internal_error,
};
use crate::routing::{Route, Routed, Service};

/// Serves the files under a directory.
///
/// A directory gives its `index.html`, after a redirect that adds the trailing slash; it is never
/// listed. These give 404: a path with `..`, a symbolic link whose target is outside the root or is
/// a dotfile, anything that is not a regular file, and any name that starts with a dot, except
/// `.well-known`. The links of a Kubernetes ConfigMap or Secret volume are followed.
///
/// ```
/// use tambour::{Router, services::ServeDir, test::TestClient};
///
/// let client = TestClient::new(Router::new().nest_service("/source", ServeDir::new("src")));
/// assert_eq!(client.get("/source/lib.rs").send().status(), 200);
/// assert_eq!(client.get("/source/../Cargo.toml").send().status(), 404);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ServeDir {
    root: PathBuf,
    serves_index: bool,
    serves_dotfiles: bool,
    codings: CodingSet,
    fallback: Option<Route>,
}

impl ServeDir {
    /// Serves the files under `root`, as they are at the time of each request.
    pub fn new(root: impl AsRef<Path>) -> Self {
        Self {
            root: Path::new(".").join(root),
            serves_index: true,
            serves_dotfiles: false,
            codings: CodingSet::default(),
            fallback: None,
        }
    }

    /// Whether a directory gives its `index.html`; it does by default.
    pub fn append_index_html_on_directories(self, serves_index: bool) -> Self {
        Self {
            serves_index,
            ..self
        }
    }

    /// Whether names that start with a dot are served. `.well-known` always is.
    pub fn dotfiles(self, serves_dotfiles: bool) -> Self {
        Self {
            serves_dotfiles,
            ..self
        }
    }

    define_precompressed_methods!();

    /// Calls `service` when there is no such file, as a single-page application needs.
    pub fn fallback(self, service: impl Service) -> Self {
        Self {
            fallback: Some(Route::new(service)),
            ..self
        }
    }

    /// As [`fallback`](Self::fallback), but the status is always 404.
    pub fn not_found_service(self, service: impl Service) -> Self {
        self.fallback(Route::from_fn(move |mut request: Request| {
            // These headers refer to the missing file, and would truncate or omit the error page.
            for name in [
                "range",
                "if-match",
                "if-none-match",
                "if-modified-since",
                "if-unmodified-since",
            ] {
                request.headers_mut().remove(name);
            }
            let mut response = service.call(request);
            response.headers_mut().remove(ETAG);
            response.headers_mut().remove(LAST_MODIFIED);
            (StatusCode::NOT_FOUND, response)
        }))
    }

    fn serve_path(&self, routed: &Routed<'_, '_>) -> io::Result<Reply> {
        let open =
            |path: &Path| OpenFile::new(open_beneath(&self.root, path, self.serves_dotfiles)?);
        let decoded: Cow<'_, [u8]> =
            percent_decode_str(routed.path().trim_start_matches('/')).into();
        let path = Path::new(OsStr::from_bytes(&decoded));
        let opened = open(path)?;

        let request_path = routed.original_path();
        if !opened.metadata.is_dir() && !request_path.ends_with('/') {
            return build_file_reply(routed.incoming, opened, path, self.codings, open);
        }
        if !self.serves_index {
            return Err(ErrorKind::NotFound.into());
        }
        let index = path.join("index.html");
        let opened = open(&index)?;
        if request_path.ends_with('/') {
            return build_file_reply(routed.incoming, opened, &index, self.codings, open);
        }
        // The page's relative links need the slash. Two leading slashes would name another host.
        let query = routed
            .incoming
            .query()
            .map(|query| format!("?{query}"))
            .unwrap_or_default();
        Ok(Redirect::temporary(&format!(
            "/{}/{query}",
            request_path.trim_start_matches('/')
        ))
        .into_reply())
    }
}

impl Service for ServeDir {
    fn call(&self, request: Request) -> Response {
        with_routed(request, |routed| self.serve(routed)).into()
    }

    fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        if let Err(rejection) = check_method(routed.incoming) {
            return rejection;
        }
        match (self.serve_path(routed), &self.fallback) {
            (Ok(reply), _) => reply,
            (Err(error), Some(fallback)) if is_not_found(&error) => fallback.serve(routed),
            (Err(error), None) if is_not_found(&error) => build_not_found_reply(),
            (Err(error), _) => report_internal_error(format!(
                "cannot open {} in {}: {error}",
                routed.path(),
                self.root.display()
            )),
        }
    }
}
