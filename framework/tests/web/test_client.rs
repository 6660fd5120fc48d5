use std::io::{self, Read};

use tambour::Body;
use tambour::routing::get;
use tambour_services::Latch;

use crate::route_client;

#[cfg(feature = "cookies")]
#[test]
fn cookie_store_follows_paths_expiry_and_removal() {
    use tambour::http::HeaderMap;
    let echo = |headers: HeaderMap| {
        let set_cookie = headers
            .get("x-set")
            .map(|value| [("set-cookie", value.clone())]);
        let cookies = headers
            .get("cookie")
            .map_or("", |value| value.to_str().unwrap());
        (set_cookie, cookies.to_owned())
    };
    let stateless = route_client("/{*path}", get(echo));
    let client = stateless.clone().cookie_store(true);
    for (path, set_cookie) in [
        ("/login", "session=old"),
        ("/a/b", "session=a%20b; Path=/; Secure; HttpOnly"),
        (
            "/admin/login",
            "role=admin; Max-Age=3600; Expires=Thu, 01 Jan 1970 00:00:00 GMT",
        ),
        ("/login", "expired=1; Expires=Thu, 01 Jan 1970 00:00:00 GMT"),
    ] {
        client.get(path).header("x-set", set_cookie).send();
    }
    let get_cookies = |path| client.clone().get(path).send().text();
    assert_eq!(get_cookies("/admin"), "role=admin; session=a%20b");
    assert_eq!(get_cookies("/administrator"), "session=a%20b");
    assert_eq!(stateless.get("/admin").send().text(), "");
    client
        .get("/logout")
        .header("x-set", "session=; Max-Age=0")
        .send();
    assert_eq!(get_cookies("/admin/users"), "role=admin");
}

#[cfg(feature = "multipart")]
#[test]
fn multipart_form_round_trips() {
    let list_fields = |mut form: tambour::extract::Multipart| {
        let mut fields = Vec::new();
        while let Some(field) = form.next_field()? {
            let head = format!(
                "{:?} {:?} {:?}",
                field.name(),
                field.file_name(),
                field.content_type()
            );
            fields.push(format!("{head} {:?}", field.bytes()?));
        }
        io::Result::Ok(fields.join("\n"))
    };
    let form = tambour::test::MultipartForm::new().text("a\"b", "").file(
        "f",
        "é\n.bin",
        "a/b",
        b"\r\n--\xff",
    );
    crate::assert_text(
        route_client("/", tambour::routing::post(list_fields))
            .post("/")
            .multipart(form),
        r#"Some("a\"b") None None b""
Some("f") Some("é\n.bin") Some("a/b") b"\r\n--\xff""#,
    );
}

#[test]
fn small_writes_of_a_stream_are_read_in_batches() {
    let latch = Latch::default();
    let producer_latch = latch.clone();
    let stream_rows = move || {
        Body::stream(move |writer| {
            for row in 0..2000 {
                writeln!(writer, "{row:09}")?;
                writer.flush()?;
            }
            producer_latch.wait();
            Ok(())
        })
    };
    let mut body = route_client("/", get(stream_rows))
        .get("/")
        .send()
        .into_body();
    let mut buffer = [0; 20_000];
    let first_len = body.read(&mut buffer).unwrap();
    // The producer does not wait for the reader after each write.
    latch.wait_for_arrivals(1);
    latch.open();
    body.read_exact(&mut buffer[first_len..]).unwrap();
    assert!(buffer.ends_with(b"000001999\n"));
    assert_eq!(io::read_to_string(body).unwrap(), "");
}
