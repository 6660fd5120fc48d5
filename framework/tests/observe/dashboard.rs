use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{fs, thread};

use serde_json::{Value, json};
use tambour::Router;
use tambour::routing::get;
use tambour_services::{Latch, wait_until};

use crate::{TestServer, create_quiet_builder, millis, with_clones};

/// Headless Chromium, driven through the DevTools protocol on its descriptors 3 and 4.
struct Browser {
    child: Child,
    responses: BufReader<ChildStdout>,
    session: Option<Value>,
    _profile: tempfile::TempDir,
}

impl Browser {
    fn open(url: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        let start = "exec chromium --headless --no-sandbox --disable-gpu --remote-debugging-pipe \
            --disable-background-networking --disable-component-update --no-first-run \
            '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
            --window-size=1280,1900 --user-data-dir=\"$0\" 3<&0 4>&1 >/dev/null 2>&1";
        let mut command = Command::new("sh");
        command.args(["-c", start]).arg(profile.path());
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let responses = BufReader::new(child.stdout.take().unwrap());
        let mut browser = Self {
            child,
            responses,
            session: None,
            _profile: profile,
        };
        let target = browser.call("Target.createTarget", json!({"url": url}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        let mut request = json!({"id": 1, "method": method, "params": params});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        let pipe = self.child.stdin.as_mut().unwrap();
        pipe.write_all(format!("{request}\0").as_bytes()).unwrap();
        loop {
            let mut message = Vec::new();
            self.responses.read_until(0, &mut message).unwrap();
            assert_eq!(
                message.pop(),
                Some(0),
                "Chromium ended; is Debian's `chromium` installed?"
            );
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == 1 {
                return message["result"].take();
            }
        }
    }

    fn evaluate(&mut self, expression: &str) -> Value {
        let params = json!({"expression": expression, "returnByValue": true});
        self.call("Runtime.evaluate", params)["result"]["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends when its pipe closes.
        drop(self.child.stdin.take());
        let _ = self.child.wait();
    }
}

#[test]
fn the_page_draws_live_statistics_and_keeps_text_as_text() {
    const MARKUP: &str = "/blocked/{<b><img><script>document.title=1}";
    let (observer, latch) = (
        create_quiet_builder()
            .parked_after(millis(50))
            .build()
            .unwrap(),
        Latch::default(),
    );
    let count_digits = || {
        (0..20_000)
            .map(|n| n.to_string().len())
            .sum::<usize>()
            .to_string()
    };
    let app = Router::new()
        .route(MARKUP, get(with_clones!(latch => latch.wait())))
        .route("/digits", get(count_digits))
        .route("/sleep/{name}", get(|| thread::sleep(millis(10))));
    let app_server = TestServer::start(app, Some(&observer));
    let admin_server = TestServer::start(Router::new().nest("/admin", observer.router()), None);
    let _pending_request = app_server.send_get("/blocked/1");

    let mut browser = Browser::open(&format!("http://{}/admin", admin_server.address));
    let mut wait_until_true = |action: &str, condition: &str| {
        wait_until(condition, || {
            for path in ["/digits", "/sleep/%3Cb%3E", "/sleep/b", "/%3Cb%3E"] {
                app_server.get(path);
            }
            browser.evaluate(&format!("({condition}) || void {action}")) == true
        })
    };
    let format_markup_check = |id| format!("getElement('{id}').textContent.includes('{MARKUP}')");
    wait_until_true("0", &format_markup_check("routes"));
    wait_until_true("0", &format_markup_check("reports"));
    wait_until_true(
        "getElement('refresh-dump').click()",
        &format_markup_check("dump"),
    );
    let graphs = "['on', 'off'].every(id => getElement(id).complete && getElement(id).height > 50)";
    wait_until_true("getElement('profile').click()", graphs);
    let lines = "[...document.querySelectorAll('polyline')]";
    wait_until_true(
        "0",
        &format!("{lines}.filter(line => line.points.length > 2).length == 14"),
    );
    wait_until_true(
        "0",
        "charts[0].lines[0].values.some(requests => requests > 0)",
    );
    let page_state = "[document.title, document.querySelectorAll('b, img').length,
        performance.getEntriesByType('resource').every(entry => entry.name.includes(location.origin))]";
    assert_eq!(browser.evaluate(page_state), json!(["Tambour", 2, true]));
    let graph = admin_server.get("/admin/off-cpu.svg?seconds=0.05").1;
    assert!(graph.contains("&lt;img&gt;") && !graph.contains("<img"));

    let screenshot = browser.call("Page.captureScreenshot", json!({}));
    let mut decoder = Command::new("base64");
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dashboard.png");
    decoder
        .arg("-d")
        .stdin(Stdio::piped())
        .stdout(fs::File::create(&file).unwrap());
    let mut decoder = decoder.spawn().unwrap();
    decoder
        .stdin
        .take()
        .unwrap()
        .write_all(screenshot["data"].as_str().unwrap().as_bytes())
        .unwrap();
    assert!(decoder.wait().unwrap().success());
    // A blank page of this size compresses to about 10 KB.
    assert!(
        fs::metadata(&file).unwrap().len() > 60_000,
        "see {}",
        file.display()
    );
    latch.open();
}

#[test]
fn an_invalid_recording_duration_is_rejected_with_the_cause() {
    let admin_server = TestServer::start(create_quiet_builder().build().unwrap().router(), None);
    for seconds in ["0", "-1", "61", "NaN", "inf", "soon", ""] {
        let (status, text) = admin_server.get(&format!("/trace.json?seconds={seconds}"));
        assert!(
            status == 400 && text.contains("up to 60"),
            "{seconds}: {text}"
        );
    }
    let trace: Value =
        serde_json::from_str(&admin_server.get("/trace.json?seconds=0.01").1).unwrap();
    assert_eq!(trace["dropped"], 0);
    assert!(
        admin_server
            .get("/on-cpu.svg?seconds=0.01")
            .1
            .contains("no samples")
    );
}

#[test]
fn only_the_metrics_are_served_under_a_foreign_host() {
    let observer = create_quiet_builder()
        .allow_host("Admin.Internal")
        .build()
        .unwrap();
    let server = TestServer::start(observer.router(), None);
    let get_status = |target: &str, host: &str| {
        let request = format!("GET {target} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\r\n");
        crate::read_response(server.send_raw(&request)).0
    };
    let private_paths = "/ /dump /figures.json /trace.json /graphs.json /on-cpu.svg /off-cpu.svg";
    let foreign_hosts = "evil.test evil.test:9090 localhost.evil.test 127.0.0.1.evil.test notlocalhost x.admin.internal";
    for host in foreign_hosts.split(' ') {
        for path in private_paths.split(' ') {
            assert_eq!(get_status(path, host), 403, "{host}{path}");
        }
        assert_eq!(get_status("/metrics", host), 200, "{host}");
    }
    assert_eq!(
        get_status("http://evil.test/figures.json", "localhost"),
        403
    );
    let allowed_hosts = "localhost LOCALHOST.:9090 app.localhost 127.0.0.1:1 10.1.2.3 [::1]:9090 admin.internal:8443";
    for host in allowed_hosts.split(' ') {
        assert_eq!(get_status("/figures.json", host), 200, "{host}");
    }
    for host in [
        "",
        "admin.internal:9090",
        "http://admin.internal",
        "*.internal",
    ] {
        let error = create_quiet_builder().allow_host(host).build().unwrap_err();
        assert!(
            error.to_string().contains("no scheme, port or wildcard"),
            "{error}"
        );
    }
}
