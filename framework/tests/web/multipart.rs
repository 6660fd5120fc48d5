use std::io::{self, Read};

use tambour::extract::{DefaultBodyLimit, Multipart};
use tambour::routing::{MethodRouter, post};
use tambour::{Body, test::TestRequest};

use crate::{assert_error, assert_text, route_client};

fn list_fields(mut form: Multipart) -> io::Result<String> {
    let mut summary = String::new();
    while let Some(field) = form.next_field()? {
        summary += &format!(
            "{:?} {:?} {:?}",
            field.name(),
            field.file_name(),
            field.content_type()
        );
        summary += &format!(" {:?};", field.text()?);
    }
    Ok(summary)
}

fn count_bytes(mut form: Multipart) -> io::Result<String> {
    Ok(io::copy(&mut form.next_field()?.unwrap(), &mut io::sink())?.to_string())
}

fn build_request(methods: MethodRouter, body: impl Into<Body>) -> TestRequest {
    route_client("/", methods)
        .post("/")
        .header(
            "content-type",
            "Multipart/Form-Data; charset=utf-8; Boundary=\"b;1\"",
        )
        .body(body)
}

fn build_single_field_body(disposition: &str, content: &str) -> String {
    format!("--b;1\r\nContent-Disposition: form-data; {disposition}\r\n\r\n{content}\r\n--b;1--")
}

/// Returns at most `self.1` bytes from each read.
struct ShortReader(&'static [u8], usize);

impl Read for ShortReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.by_ref().take(self.1 as u64).read(buffer)
    }
}

const FORM: &[u8] = b"preamble\r\n--b;1 \r\ncontent-disposition: form-data; name=title\r\n\r\n\r\n--b;\r\n\r\n\
    --b;1\r\nContent-Disposition: form-data; name=\"empty\"; filename=\"\"\r\nContent-Type: a/b\r\n\r\n\r\n\
    --b;1\r\n\r\nbare--b;1\r\n--b;1--\r\nepilogue";

#[test]
fn fields_do_not_depend_on_read_sizes() {
    let expected = r#"Some("title") None None "\r\n--b;\r\n";Some("empty") Some("") Some("a/b") "";None None None "bare--b;1";"#;
    assert_text(build_request(post(list_fields), FORM), expected);
    for max_read_len in 1..FORM.len() {
        assert_text(
            build_request(
                post(list_fields),
                Body::from_reader(ShortReader(FORM, max_read_len)),
            ),
            expected,
        );
    }
    assert_text(build_request(post(list_fields), "--b;1--\r\n"), "");
}

#[test]
fn unread_fields_are_skipped() {
    let read_first_bytes = |mut form: Multipart| {
        let fields = std::iter::from_fn(|| {
            form.next_field()
                .unwrap()
                .map(|mut field| field.read(&mut [0]).unwrap())
        });
        format!("{:?}", fields.collect::<Vec<_>>())
    };
    assert_text(build_request(post(read_first_bytes), FORM), "[1, 0, 1]");
}

#[test]
fn body_truncated_at_any_offset_is_rejected() {
    for len in 0..FORM.len() - "\r\nepilogue".len() {
        assert_error(
            build_request(post(list_fields), &FORM[..len]),
            400,
            &["closing boundary"],
        );
    }
}

#[test]
fn file_names_accept_client_quoting_conventions() {
    let format_file_names = |mut form: Multipart| {
        let field = form.next_field().unwrap().unwrap();
        format!(
            "{}|{}",
            field.file_name().unwrap(),
            field.safe_file_name().unwrap_or("-")
        )
    };
    for (disposition, expected) in [
        (
            "filename=\"résumé; 日本.pdf\"",
            "résumé; 日本.pdf|résumé; 日本.pdf",
        ),
        (
            "filename=\"x\"; filename*=UTF-8''caf%C3%A9.txt",
            "café.txt|café.txt",
        ),
        (
            r#"filename="a%22b\"c 100%.txt""#,
            "a\"b\"c 100%.txt|a\"b\"c 100%.txt",
        ),
        (r#"filename="C:\docs\a.txt""#, r"C:\docs\a.txt|a.txt"),
        ("filename=../../a.txt", "../../a.txt|a.txt"),
        ("filename=a/..", "a/..|-"),
    ] {
        assert_text(
            build_request(
                post(format_file_names),
                build_single_field_body(&format!("name=\"filename=no\"; {disposition}"), ""),
            ),
            expected,
        );
    }
}

#[test]
fn buffered_fields_use_the_body_limit() {
    let large_body = build_single_field_body("name=a", &"x".repeat(3 << 20));
    assert_text(
        build_request(post(count_bytes), large_body.clone()),
        "3145728",
    );
    assert_error(
        build_request(post(list_fields), large_body.clone()),
        413,
        &["2097152"],
    );
    assert_error(
        build_request(
            post(count_bytes).layer(DefaultBodyLimit::max(1000)),
            large_body,
        ),
        413,
        &["1000"],
    );
    assert_error(
        build_request(post(list_fields), "--b;1\r\n\r\n\r\n".repeat(600_000)),
        413,
        &[],
    );
}

#[test]
fn malformed_body_reports_its_cause() {
    assert_error(
        build_request(
            post(list_fields),
            build_single_field_body(&"x".repeat(20_000), ""),
        ),
        400,
        &["headers exceed"],
    );
    assert_error(
        build_request(post(list_fields), "--b;1\r\nno colon\r\n\r\n\r\n--b;1--"),
        400,
        &["`no colon`"],
    );
    assert_error(
        build_request(post(list_fields), "--b;12\r\n\r\n\r\n--b;12--"),
        400,
        &["boundary"],
    );
    assert_error(
        route_client("/", post(list_fields))
            .post("/")
            .header("content-type", "multipart/form-data"),
        400,
        &["boundary"],
    );
}

#[test]
fn chunks_concatenate_to_each_field() {
    fn concatenate_chunks(mut form: Multipart) -> io::Result<Vec<u8>> {
        let mut chunks = Vec::new();
        while let Some(mut field) = form.next_field()? {
            while let Some(chunk) = field.chunk()? {
                chunks.push(chunk);
            }
            chunks.push("|".into());
        }
        Ok(chunks.concat())
    }
    for count in [1, 10_000, 100_000] {
        let text: String = (0..count).map(|n| format!("{n}\r\n-")).collect();
        let body = build_single_field_body("name=a", &format!("{text}\r\n--b;1\r\n\r\n{text}"));
        assert!(
            build_request(post(concatenate_chunks), body).send().text()
                == format!("{text}|{text}|")
        );
    }
}

#[test]
fn empty_part_without_its_own_line_break_is_a_field() {
    const EXPECTED: &str =
        r#"Some("a") None None "";Some("b") None None "x";Some("c") None None "";"#;
    for body in [
        "--b;1\r\ncontent-disposition: form-data; name=a\r\n\r\n\
         --b;1\r\ncontent-disposition: form-data; name=b\r\n\r\nx\r\n\
         --b;1\r\ncontent-disposition: form-data; name=c\r\n\r\n--b;1--",
        "--b;1\r\ncontent-disposition: form-data; name=a\r\n\
         --b;1\r\ncontent-disposition: form-data; name=b\r\n\r\nx\r\n\
         --b;1\r\ncontent-disposition: form-data; name=c\r\n--b;1--",
    ] {
        for max_read_len in 1..body.len() {
            let body = Body::from_reader(ShortReader(body.as_bytes(), max_read_len));
            assert_text(build_request(post(list_fields), body), EXPECTED);
        }
    }
}

#[test]
fn boundary_after_a_bare_line_feed_is_rejected() {
    let body = build_single_field_body("name=a", "x\n--b;1\r\n\r\ny");
    assert_error(build_request(post(list_fields), body), 400, &["CRLF"]);
}

#[test]
fn one_quoting_rule_covers_browsers_curl_and_dotnet() {
    let format_names = |mut form: Multipart| {
        let field = form.next_field().unwrap().unwrap();
        format!("{}|{}", field.name().unwrap(), field.file_name().unwrap())
    };
    for (disposition, expected) in [
        (r#"name="dir\"; filename="a.txt""#, r"dir\|a.txt"),
        (r#"name="a"; filename="dir\""#, r"a|dir\"),
        (r#"name="a"; filename="\\host\a.txt""#, r"a|\\host\a.txt"),
        (
            r#"name="a%0D%0Ab%22"; filename="%41.txt""#,
            "a\r\nb\"|%41.txt",
        ),
        (
            r#"name="say \"hi\""; filename="a\"; b.txt""#,
            r#"say "hi"|a"; b.txt"#,
        ),
        (
            r#"name="=?utf-8?B?Y2Fmw6k=?="; filename="=?utf-8?B?w6kudHh0?="; filename*=utf-8''%C3%A9.txt"#,
            "café|é.txt",
        ),
        ("name*=utf-8''caf%C3%A9; filename=a", "café|a"),
    ] {
        assert_text(
            build_request(post(format_names), build_single_field_body(disposition, "")),
            expected,
        );
    }
}

#[test]
fn text_is_decoded_and_bytes_are_unchanged() {
    let get_text = |mut form: Multipart| form.next_field()?.unwrap().text();
    let get_bytes = |mut form: Multipart| form.next_field()?.unwrap().bytes();
    let build_body = |header: &str, content: &[u8]| {
        let head = format!("--b;1\r\ncontent-disposition: form-data; name=a\r\n{header}\r\n\r\n");
        [head.as_bytes(), content, b"\r\n--b;1--"].concat()
    };
    for (content_type, content, expected) in [
        ("text/csv", &b"\xef\xbb\xbfid,name"[..], "id,name"),
        ("text/csv", b"\xff\xfei\0d\0", "id"),
        ("text/plain; charset=UTF-16BE", b"\0i\0d", "id"),
        (
            "text/plain; name=\"é\"; charset=windows-1252",
            b"\x805",
            "€5",
        ),
    ] {
        let body = build_body(&format!("content-type: {content_type}"), content);
        assert_text(build_request(post(get_text), body.clone()), expected);
        assert_eq!(build_request(post(get_bytes), body).send().bytes(), content);
    }
    for (header, expected_fragment) in [
        ("content-type: text/plain; charset=ebcdic", "ebcdic"),
        ("content-transfer-encoding: base64", "base64"),
        ("content-encoding: gzip", "gzip"),
    ] {
        assert_error(
            build_request(post(get_text), build_body(header, b"eA==")),
            415,
            &[expected_fragment],
        );
    }
}

#[test]
fn streamed_upload_has_a_default_limit_that_a_route_can_raise() {
    let build_body = || {
        let content = io::repeat(b'x').take(64 << 20);
        Body::from_reader(b"--b;1\r\n\r\n".chain(content).chain(&b"\r\n--b;1--"[..]))
    };
    assert_error(
        build_request(post(count_bytes), build_body()),
        413,
        &["67108864"],
    );
    let raised = post(count_bytes).layer(DefaultBodyLimit::max(65 << 20));
    assert_text(build_request(raised, build_body()), "67108864");
}

#[test]
fn boxed_multipart_error_keeps_its_status() {
    let read_field = |mut form: Multipart| -> Result<String, tambour::BoxError> {
        Ok(form.next_field()?.unwrap().text()?)
    };
    let limited = post(read_field).layer(DefaultBodyLimit::max(10));
    assert_error(build_request(limited, FORM), 413, &["10 bytes"]);
    assert_error(
        build_request(post(read_field), "--b;1"),
        400,
        &["closing boundary"],
    );
}

#[test]
fn a_control_character_in_a_name_is_percent_encoded() {
    let body = build_single_field_body("name=\"é\x0e\"; filename=\"a\x1b\x7f.txt\"", "text");
    assert_text(
        build_request(post(list_fields), body),
        r#"Some("é%0E") Some("a%1B%7F.txt") None "text";"#,
    );
}
