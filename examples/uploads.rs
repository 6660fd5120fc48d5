//! Uploads streamed to disk in constant memory, and served again.
//!
//! `cargo run --example uploads -- DIRECTORY`, then open the URL or
//! `curl -F file=@photo.jpg localhost:8080`.

use std::path::PathBuf;
use std::{fs, io};

use tambour::extract::{DefaultBodyLimit, Multipart, State};
use tambour::http::{StatusCode, header};
use tambour::middleware::map_response;
use tambour::response::{Html, Response, Result};
use tambour::routing::get;
use tambour::services::ServeDir;
use tambour::{BoxError, Json, Router};

const PAGE: &str = r#"<!doctype html><title>Upload</title>
<form method="post" enctype="multipart/form-data">
<input type="file" name="file" multiple required> <button>Upload</button></form>"#;

fn save(State(directory): State<PathBuf>, mut form: Multipart) -> Result<Json<Vec<String>>> {
    let mut saved = Vec::new();
    while let Some(mut field) = form.next_field()? {
        let unnamed = (
            StatusCode::BAD_REQUEST,
            "each field must be a file with a usable name",
        );
        let name = field.safe_file_name().ok_or(unnamed)?.to_owned();
        // The file gets its name only once it is whole.
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        io::copy(&mut field, &mut file)?;
        file.persist(directory.join(&name))
            .map_err(io::Error::from)?;
        saved.push(name);
    }
    Ok(Json(saved))
}

fn main() -> Result<(), BoxError> {
    let directory = PathBuf::from(
        std::env::args()
            .nth(1)
            .ok_or("give the directory to save in")?,
    );
    fs::create_dir_all(&directory)?;

    // An uploaded page must not run as this site.
    let sandbox = |file: Response| ([(header::CONTENT_SECURITY_POLICY, "sandbox")], file);
    let app = Router::new()
        .nest_service("/files", ServeDir::new(&directory))
        .route_layer(map_response(sandbox))
        .route("/", get(Html(PAGE)).post(save))
        .layer(DefaultBodyLimit::max(1 << 30))
        .with_state(directory);
    Ok(tambour_examples::serve(app)?)
}
