//! Chromium and curl against a server, for behavior that only a real client can confirm.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::{fs, io, mem};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use tambour::extract::cookie::{Cookie, CookieJar};
use tambour::extract::{Multipart, RawQuery};
use tambour::middleware::{CompressionLayer, CrossOriginProtectionLayer};
use tambour::response::{ContentDisposition, Html, Redirect};
use tambour::routing::{get, post};
use tambour::services::ServeDir;
use tambour::{Body, Json, Router};

use crate::TEST_TIMEOUT;
use crate::wire::TestServer;

fn list_fields(mut form: Multipart) -> io::Result<Json<Vec<Value>>> {
    let mut fields = Vec::new();
    while let Some(field) = form.next_field()? {
        fields.push(json!([field.name(), field.file_name(), field.text()?]));
    }
    Ok(Json(fields))
}

fn list_cookies(jar: CookieJar) -> String {
    let mut pairs: Vec<_> = jar
        .iter()
        .map(|cookie| cookie.stripped().to_string())
        .collect();
    pairs.sort();
    pairs.join(" ")
}

fn build_app(directory: &Path) -> Router {
    let log_in = |jar: CookieJar| {
        jar.add(("__Host-id", "1"))
            .add(Cookie::build(("theme", "old")).path("/account"))
    };
    let log_out = |jar: CookieJar| {
        jar.remove("__Host-id")
            .remove(Cookie::build("theme").path("/account"))
            .add(Cookie::build(("theme", "new")).path("/"))
    };
    let short_stream = || {
        (
            [("content-length", 2000)],
            Body::stream(|out| out.write_all(&[b'x'; 1000])),
        )
    };
    let counter = Arc::new(Mutex::new(0));
    let increment = move || {
        *counter.lock().unwrap() += 1;
        Json(*counter.lock().unwrap())
    };
    Router::new()
        .route("/account/login", get(log_in))
        .route("/account/logout", get(log_out))
        .route("/account/cookies", get(list_cookies))
        .route("/upload", post(list_fields))
        .route("/redirect", get(Redirect::to("/~a|é?q={\"100%\"}")))
        .route("/~a|é", get(|RawQuery(query)| query.unwrap_or_default()))
        .route("/short", get(short_stream))
        .route(
            "/download",
            get((ContentDisposition::attachment("a; \"é\".txt"), "content")),
        )
        .route("/increment", post(increment))
        .fallback_service(ServeDir::new(directory))
        .layer((CompressionLayer::new(), CrossOriginProtectionLayer::new()))
}

const PAGE: &str = r#"<!doctype html><body><script type="module">
const getText = async (url, options) => (await fetch(url, options)).text();
const loadFrame = src => new Promise(resolve => {
    const frame = Object.assign(document.createElement("iframe"), { src });
    frame.onload = () => resolve(frame.contentDocument.body.innerText);
    document.body.append(frame);
});
const form = new FormData();
form.append("dir\\", new Blob(["\ufeffid"]), "\\\\host\\é \"1\".csv");
form.append("line\r\nbreak", "");
const checks = {
    loggedIn: () => getText("/account/login").then(() => getText("/account/cookies")),
    loggedOut: () => getText("/account/logout").then(() => getText("/account/cookies")),
    upload: async () => JSON.parse(await getText("/upload", { method: "POST", body: form })),
    redirect: async () => decodeURIComponent(await getText("/redirect")),
    shortStream: () => getText("/short").then(() => "complete", () => "broken"),
    shiftJis: () => loadFrame("/sjis.html"),
    utf8: () => loadFrame("/utf8.txt"),
    module: async () => (await import("/module.cjs")).default,
    sameOriginOnly: async () => {
        await fetch(`http://localhost:${location.port}/increment`, { method: "POST", mode: "no-cors" });
        return getText("/increment", { method: "POST" });
    },
};
const results = {};
for (const [name, check] of Object.entries(checks)) results[name] = await check().catch(String);
fetch("/results", { method: "POST", body: JSON.stringify(results) });
</script>"#;

#[test]
fn chromium_gets_the_expected_results() {
    let (directory, profile) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for (name, content) in [
        (
            "sjis.html",
            &b"<meta charset=Shift_JIS>\x93\xfa\x96\x7b"[..],
        ),
        ("utf8.txt", "Zoë €".as_bytes()),
        ("module.cjs", b"export default 7"),
    ] {
        fs::write(directory.path().join(name), content).unwrap();
    }
    let (sender, receiver) = mpsc::channel();
    let app = build_app(directory.path())
        .route("/", get(Html(PAGE)))
        .route(
            "/results",
            post(move |results: String| sender.send(results).unwrap()),
        );
    let server = TestServer::start(app);
    let browser = Command::new("chromium")
        .args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--no-proxy-server",
            "--remote-debugging-port=0",
        ])
        .arg("--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .arg(format!("http://{}/", server.0))
        .stderr(Stdio::null())
        .process_group(0)
        .spawn();
    let _browser = mem::DropGuard::new(
        browser.expect("Debian's `chromium` is installed"),
        |mut browser| {
            kill_process_group(Pid::from_child(&browser), Signal::KILL).unwrap();
            browser.wait().unwrap();
        },
    );
    let results: Value =
        serde_json::from_str(&receiver.recv_timeout(TEST_TIMEOUT).unwrap()).unwrap();
    let expected = json!({
        "loggedIn": "__Host-id=1 theme=old",
        "loggedOut": "theme=new",
        "upload": [["dir\\", "\\\\host\\é \"1\".csv", "id"], ["line\r\nbreak", null, ""]],
        "redirect": "q={\"100%\"}",
        "shortStream": "broken",
        "shiftJis": "日本",
        "utf8": "Zoë €",
        "module": 7,
        "sameOriginOnly": "1",
    });
    assert_eq!(results, expected);
}

/// The standard output of curl, or its exit code.
fn run_curl(
    directory: &Path,
    address: SocketAddr,
    path: &str,
    arguments: &[&str],
) -> Result<String, i32> {
    let mut curl = Command::new("curl");
    curl.current_dir(directory)
        .args(["--silent", "--noproxy", "*"])
        .args(arguments);
    let output = curl
        .arg(format!("http://{address}{path}"))
        .output()
        .unwrap();
    match output.status.code().unwrap() {
        0 => Ok(String::from_utf8(output.stdout).unwrap()),
        code => Err(code),
    }
}

#[test]
fn curl_gets_the_expected_results() {
    let directory = tempfile::tempdir().unwrap();
    let server = TestServer::start(build_app(directory.path()));
    let curl = |path, arguments| run_curl(directory.path(), server.0, path, arguments);

    fs::write(directory.path().join("é\\.csv"), "\u{feff}id").unwrap();
    let fields = curl(
        "/upload",
        &["--form", "dir\\=@é\\.csv", "--form", "say \"hi\"="],
    )
    .unwrap();
    assert_eq!(
        fields,
        json!([["dir\\", "é\\.csv", "id"], ["say \"hi\"", null, ""]]).to_string()
    );

    assert_eq!(
        curl("/redirect", &["--location"]).unwrap(),
        "q=%7B%22100%25%22%7D"
    );
    assert!(curl("/short", &["--compressed"]).is_err());

    // curl reads only `filename`.
    curl("/download", &["--remote-name", "--remote-header-name"]).unwrap();
    assert_eq!(
        fs::read(directory.path().join("a_ ___.txt")).unwrap(),
        b"content"
    );
}
