use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::{Duration, UNIX_EPOCH};

use tambour::services::{ServeDir, ServeFile};
use tambour::{Router, test::TestClient};
use tempfile::TempDir;

use crate::{assert_error, assert_text};

/// Creates a `public` directory with files outside it that must not be served.
fn create_site(configure: impl FnOnce(ServeDir, ServeFile) -> ServeDir) -> (TempDir, TestClient) {
    let directory = tempfile::tempdir().unwrap();
    for (path, content) in [
        ("secret", "secret"),
        ("public-too/secret", "secret"),
        ("public/.env", "secret"),
        ("public/.git/config", "secret"),
        ("public/index.html", "top"),
        ("public/docs/index.html", "docs"),
        ("public/bare/é +%.css", "style"),
        ("public/digits.txt", "0123456789"),
        ("public/digits.txt.gz", "packed"),
        ("public/empty", ""),
    ] {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    for (link, target) in [
        ("current", "public"),
        ("public/out", "../secret"),
        ("public/up", ".."),
        ("public/sibling", "../public-too"),
        ("public/hidden", ".env"),
        ("public/loop", "loop"),
        ("public/manual", "docs"),
    ] {
        symlink(target, directory.path().join(link)).unwrap();
    }
    let root = directory.path().join("current");
    assert!(
        std::process::Command::new("mkfifo")
            .arg(root.join("fifo"))
            .status()
            .unwrap()
            .success()
    );
    let files = configure(
        ServeDir::new(&root),
        ServeFile::new(root.join("index.html")),
    );
    (
        directory,
        TestClient::new(
            Router::new()
                .nest_service("/s", files.clone())
                .fallback_service(files),
        ),
    )
}

#[test]
fn files_are_served_with_their_content_type() {
    let (_directory, client) = create_site(|files, _| files);
    let response = client.get("/s/bare/%C3%A9%20+%25.css").send();
    assert_eq!(
        response.headers()["content-type"],
        "text/css; charset=utf-8"
    );
    assert_eq!(response.text(), "style");
    assert_text(client.get("/s/empty"), "");
    assert_text(client.get("/s/manual/index.html"), "docs");
    assert_eq!(
        client.head("/s/digits.txt").send().headers()["content-length"],
        "10"
    );
    assert_eq!(
        client.post("/s/digits.txt").send().headers()["allow"],
        "GET,HEAD"
    );
}

#[test]
fn directory_serves_its_index_with_a_trailing_slash() {
    let (_directory, client) = create_site(|files, _| files);
    assert_text(client.get("/s/"), "top");
    assert_text(client.get("/s/docs/"), "docs");
    for (path, expected) in [
        ("/s", "/s/"),
        ("/s/docs?a=1", "/s/docs/?a=1"),
        ("//docs", "/docs/"),
    ] {
        assert_eq!(client.get(path).send().headers()["location"], expected);
    }
    assert_error(client.get("/s/bare/"), 404, &[]);
    assert_error(client.get("/s/digits.txt/"), 404, &[]);
}

#[test]
fn paths_outside_the_root_and_dotfiles_are_not_served() {
    let (directory, client) = create_site(|files, _| files);
    let absolute = directory.path().join("secret").display().to_string();
    let (encoded, long) = (absolute.replace('/', "%2F"), "x".repeat(5000));
    for path in [
        "../secret",
        "%2e%2e/secret",
        "docs/..%2F..%2Fsecret",
        "..%5Csecret",
        &absolute,
        &encoded,
        "out",
        "up/secret",
        "sibling/secret",
        ".env",
        "%2Eenv",
        ".git/config",
        "hidden",
        "loop",
        "fifo",
        "fifo/x",
        "digits.txt%00",
        &long,
    ] {
        assert_eq!(
            client.get(&format!("/s/{path}")).send().status(),
            404,
            "{path}"
        );
    }
    let (_directory, client) = create_site(|files, _| files.dotfiles(true));
    assert_text(client.get("/s/.env"), "secret");
    assert_error(client.get("/s/../secret"), 404, &[]);
}

#[test]
fn range_request_returns_exactly_its_bytes() {
    let (_directory, client) = create_site(|files, _| files);
    for (range, expected) in [
        ("bytes=2-4", "206 bytes 2-4/10 234"),
        ("Bytes=7-", "206 bytes 7-9/10 789"),
        ("bytes=-2", "206 bytes 8-9/10 89"),
        ("bytes=-99", "206 bytes 0-9/10 0123456789"),
        ("bytes=9-99999999999999999999999", "206 bytes 9-9/10 9"),
        ("bytes=10-", "416 bytes */10 "),
        ("bytes=-0", "416 bytes */10 "),
        ("bytes=4-2", "200 - 0123456789"),
        ("bytes=0-1,4-5", "200 - 0123456789"),
        ("lines=1-2", "200 - 0123456789"),
    ] {
        let response = client.get("/s/digits.txt").header("range", range).send();
        let content_range = response
            .headers()
            .get("content-range")
            .map_or("-", |content_range| content_range.to_str().unwrap())
            .to_owned();
        assert_eq!(
            format!(
                "{} {content_range} {}",
                response.status().as_u16(),
                response.text()
            ),
            expected,
            "{range}"
        );
    }
}

#[test]
fn preconditions_are_evaluated_in_order() {
    const OLD_DATE: &str = "Sun, 06 Nov 1994 08:49:37 GMT";
    let (directory, client) = create_site(|files, _| files);
    let first = client.get("/s/digits.txt").send();
    let [tag, date] = ["etag", "last-modified"].map(|name| first.headers()[name].to_str().unwrap());
    let (weak, listed) = (format!("W/{tag}"), format!("\"other\", {tag}"));
    let get_status = |headers: &[(&str, &str)]| {
        headers
            .iter()
            .fold(client.get("/s/digits.txt"), |request, (name, value)| {
                request.header(*name, *value)
            })
            .send()
            .status()
    };
    for (headers, expected) in [
        (&[("if-none-match", &*listed)][..], 304),
        (&[("if-none-match", &weak), ("range", "bytes=0-1")], 304),
        (
            &[("if-none-match", "\"other\""), ("if-modified-since", date)],
            200,
        ),
        (&[("if-modified-since", date)], 304),
        (&[("if-modified-since", OLD_DATE)], 200),
        (&[("if-modified-since", "yesterday")], 200),
        (&[("if-match", &weak)], 412),
        (&[("if-match", "*"), ("if-unmodified-since", OLD_DATE)], 200),
        (&[("if-unmodified-since", OLD_DATE)], 412),
        (&[("if-range", tag), ("range", "bytes=0-1")], 206),
        (&[("if-range", date), ("range", "bytes=0-1")], 206),
        (&[("if-range", &weak), ("range", "bytes=0-1")], 200),
    ] {
        assert_eq!(get_status(headers), expected, "{headers:?}");
    }
    fs::write(directory.path().join("public/digits.txt"), "changed").unwrap();
    assert_eq!(get_status(&[("if-none-match", tag)]), 200);
}

#[test]
fn precompressed_file_is_sent_if_accepted() {
    let (_directory, client) =
        create_site(|files, _| files.precompressed_gzip().precompressed_br());
    let response = client
        .get("/s/digits.txt")
        .header("accept-encoding", "br, gzip")
        .send();
    assert_eq!(response.headers()["content-encoding"], "gzip");
    assert_eq!(
        response.headers()["content-type"],
        "text/plain; charset=utf-8"
    );
    assert_eq!(response.text(), "packed");
    assert_text(client.get("/s/digits.txt"), "0123456789");
}

#[test]
fn missing_file_is_routed_to_the_fallback() {
    let (_directory, client) = create_site(|files, index| files.fallback(index));
    assert_text(client.get("/s/app/route"), "top");
    let (_directory, client) = create_site(|files, index| files.not_found_service(index));
    assert_error(
        client.get("/s/app/route").header("range", "bytes=0-0"),
        404,
        &["top"],
    );
}

fn serve_empty_directory() -> (TempDir, TestClient) {
    let directory = tempfile::tempdir().unwrap();
    let app = Router::new().fallback_service(ServeDir::new(directory.path()));
    (directory, TestClient::new(app))
}

#[test]
fn kubernetes_volumes_and_well_known_are_served() {
    let (directory, client) = serve_empty_directory();
    let root = directory.path();
    for path in [
        "..2027_01_07_1.2/app.js",
        "..2027_01_07_1.2/css/site.css",
        "..2027_01_07_1.2/.env",
        ".well-known/acme-challenge/token",
        ".well-known/.secret",
        ".git/config",
    ] {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), "content").unwrap();
    }
    for (link, target) in [
        ("..data", "..2027_01_07_1.2"),
        ("app.js", "..data/app.js"),
        ("css", "..data/css"),
        (".env", "..data/.env"),
        ("env", "..data/.env"),
        ("git", ".git"),
    ] {
        symlink(target, root.join(link)).unwrap();
    }
    for path in [
        "/app.js",
        "/css/site.css",
        "/.well-known/acme-challenge/token",
    ] {
        assert_text(client.get(path), "content");
    }
    for path in [
        "/.env",
        "/env",
        "/git/config",
        "/..data/app.js",
        "/.well-known/.secret",
        "/.well-known/../.env",
    ] {
        assert_eq!(client.get(path).send().status(), 404, "{path}");
    }
}

#[test]
fn changed_file_with_a_fixed_date_is_sent_again() {
    let (directory, client) = serve_empty_directory();
    // The dates of Nix, Cloud Native Buildpacks, npm, and a `SOURCE_DATE_EPOCH`.
    for seconds in [0, 1, 315_532_801, 499_162_500, 1_700_000_000] {
        for len in [10, 5 << 20] {
            let modified = UNIX_EPOCH + Duration::from_secs(seconds);
            let deploy = |byte: u8| {
                let mut file = tempfile::NamedTempFile::new_in(directory.path()).unwrap();
                file.write_all(&vec![byte; len]).unwrap();
                file.as_file().set_modified(modified).unwrap();
                file.persist(directory.path().join("app.js")).unwrap();
            };
            let get_status =
                |name, value: &str| client.head("/app.js").header(name, value).send().status();
            deploy(b'1');
            let first = client.head("/app.js").send();
            let etag = first.headers()["etag"].to_str().unwrap();
            assert_eq!(get_status("if-none-match", etag), 304);
            deploy(b'2');
            assert_eq!(get_status("if-none-match", etag), 200, "{seconds} {len}");
            if seconds < 1_000_000_000 {
                assert!(!first.headers().contains_key("last-modified"));
                assert_eq!(
                    get_status("if-modified-since", &httpdate::fmt_http_date(modified)),
                    200
                );
            }
        }
    }
}

#[test]
fn etag_follows_each_rewrite_in_place() {
    let (directory, client) = serve_empty_directory();
    let etags = (100..300).map(|version| {
        fs::write(directory.path().join("app.js"), version.to_string()).unwrap();
        client.get("/app.js").send().headers()["etag"].clone()
    });
    assert_eq!(etags.collect::<std::collections::HashSet<_>>().len(), 200);
}

#[test]
fn replicas_agree_on_the_etag_of_equal_content() {
    let etags = [(); 2].map(|()| {
        let (directory, client) = serve_empty_directory();
        fs::write(directory.path().join("app.js"), "content").unwrap();
        client.get("/app.js").send().headers()["etag"].clone()
    });
    assert_eq!(etags[0], etags[1]);
}

#[test]
fn content_type_is_the_registered_one_and_claims_utf8_only_if_true() {
    let (directory, client) = serve_empty_directory();
    let long_text = format!("x{}", "é".repeat(100_000));
    for (name, content, expected) in [
        (
            "sjis.html",
            &b"<meta charset=Shift_JIS>\x93\xfa\x96\x7b"[..],
            "text/html",
        ),
        (
            "jis.html",
            b"<META CHARSET=\"iso-2022-jp\">\x1b$BF|\x1b(B",
            "text/html",
        ),
        ("latin1.css", b"@charset \"latin1\"; /* \xe9 */", "text/css"),
        ("utf16.txt", b"\xff\xfea\0", "text/plain"),
        (
            "utf8.html",
            "<p>日本".as_bytes(),
            "text/html; charset=utf-8",
        ),
        (
            "ascii.html",
            b"<meta charset='UTF-8'>",
            "text/html; charset=utf-8",
        ),
        (
            "long.txt",
            long_text.as_bytes(),
            "text/plain; charset=utf-8",
        ),
        ("a.cjs", b"", "text/javascript; charset=utf-8"),
        ("a.mjs", b"", "text/javascript; charset=utf-8"),
        ("a.M4A", b"", "audio/mp4"),
        ("a.m4s", b"", "video/iso.segment"),
        ("a.m3u8", b"", "application/vnd.apple.mpegurl"),
        ("a.ts", b"", "video/mp2t"),
        ("a.woff", b"", "font/woff"),
        ("a.yaml", b"", "application/yaml"),
        ("a.png", b"", "image/png"),
        ("a.unknown", b"", "application/octet-stream"),
    ] {
        fs::write(directory.path().join(name), content).unwrap();
        assert_eq!(
            client.get(&format!("/{name}")).send().headers()["content-type"],
            expected,
            "{name}"
        );
    }
}

#[test]
fn if_range_date_does_not_resume_a_precompressed_file() {
    let (_directory, client) = create_site(|files, _| files.precompressed_gzip());
    let request = || client.get("/s/digits.txt");
    let first = request().header("accept-encoding", "gzip").send();
    let resume = |validator| {
        request()
            .header("range", "bytes=1-")
            .header("if-range", &first.headers()[validator])
    };
    assert_text(resume("last-modified"), "0123456789");
    assert_text(resume("etag"), "0123456789");
    assert_error(
        resume("etag").header("accept-encoding", "gzip"),
        206,
        &["acked"],
    );
}
