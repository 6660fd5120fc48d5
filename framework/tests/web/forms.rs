use std::collections::BTreeMap;

use serde::Deserialize;
use tambour::extract::{DefaultBodyLimit, Query, RawForm};
use tambour::routing::{any, get, post};
use tambour::{Form, test::TestRequest};

use crate::{assert_error, assert_text, route_client};

const FORM: &str = "application/x-www-form-urlencoded";

#[derive(Deserialize)]
struct Search {
    q: String,
    #[serde(default)]
    tag: Vec<u8>,
    page: Option<u32>,
    note: Option<String>,
    #[serde(default)]
    all: bool,
}

fn format_search(
    Search {
        q,
        tag,
        page,
        note,
        all,
    }: Search,
) -> String {
    format!("{q}|{tag:?}|{page:?}|{note:?}|{all}")
}

fn post_form(content_type: &str, body: &str) -> TestRequest {
    route_client("/", post(|Form(search)| format_search(search)))
        .post("/")
        .header("content-type", content_type)
        .body(body.to_owned())
}

/// Requests that send `text` to `Query`, to `Form` in the query string, and to `Form` in the body.
fn build_all_requests(text: &str) -> [TestRequest; 3] {
    let uri = format!("/?{text}");
    [
        route_client("/", get(|Query(search)| format_search(search))).get(&uri),
        route_client("/", get(|Form(search)| format_search(search))).get(&uri),
        post_form("Application/X-WWW-Form-Urlencoded; charset=UTF-8", text),
    ]
}

#[test]
fn fields_accept_browser_and_library_conventions() {
    for (text, expected) in [
        ("q=a+b%2B%26%C3%A9", "a b+&é|[]|None|None|false"),
        ("q=&page=&note=", "|[]|None|None|false"),
        (
            "tag=1&q=x&tag=2&page=3&tag=4",
            "x|[1, 2, 4]|Some(3)|None|false",
        ),
        ("q=x&tag%5B%5D=1&tag[]=2", "x|[1, 2]|None|None|false"),
        ("&&q=a=b&tag=1&utm=1&utm=2&", "a=b|[1]|None|None|false"),
        ("q=100%&all=on&note=n", "100%|[]|None|Some(\"n\")|true"),
        ("q&all=True", "|[]|None|None|true"),
    ] {
        build_all_requests(text)
            .into_iter()
            .for_each(|request| assert_text(request, expected));
    }
    assert_text(
        post_form(FORM, "\u{feff}q=x&page=2\r\n"),
        "x|[]|Some(2)|None|false",
    );
    assert_text(
        post_form(&format!("{FORM}; charset=ISO-8859-1"), "q=caf%E9"),
        "café|[]|None|None|false",
    );
}

#[test]
fn trailing_blank_lines_are_not_part_of_the_last_value() {
    assert_text(post_form(FORM, "q=x \r\n\n  \n"), "x |[]|None|None|false");
}

#[test]
fn invalid_field_is_reported_with_its_cause() {
    for (text, expected_fragments) in [
        ("page=1", &["missing field `q`"][..]),
        ("q=x&page=two", &["page", "`two`", "u32"]),
        ("q=x&tag=1&tag=999", &["tag", "`999`"]),
        ("q=x&page=1&page=2", &["page", "2 times"]),
        ("q=x&all=maybe", &["all", "`maybe`"]),
        ("q=caf%E9", &["q:", "utf-8"]),
    ] {
        for (request, status) in build_all_requests(text).into_iter().zip([400, 400, 422]) {
            assert_error(request, status, expected_fragments);
        }
    }
    assert_error(
        post_form("application/json", "q=x"),
        415,
        &[FORM, "application/json"],
    );
}

#[test]
fn maps_and_lists_preserve_values() {
    fn format_query<T: std::fmt::Debug>(Query(value): Query<T>) -> String {
        format!("{value:?}")
    }
    let send_query = |methods| route_client("/", methods).get("/?b=1&a=2&b=3");
    assert_text(
        send_query(get(format_query::<Vec<(String, u8)>>)),
        r#"[("b", 1), ("a", 2), ("b", 3)]"#,
    );
    assert_text(
        send_query(get(format_query::<BTreeMap<String, u8>>)),
        r#"{"a": 2, "b": 3}"#,
    );
    assert_text(
        send_query(get(format_query::<BTreeMap<char, Vec<u8>>>)),
        "{'a': [2], 'b': [1, 3]}",
    );
}

#[test]
fn many_interleaved_keys_are_all_kept() {
    let text: String = (0..100_000)
        .map(|n| format!("{}={n}&", n % 50_000))
        .collect();
    let count_correct_entries = |Form(map): Form<BTreeMap<u32, Vec<u32>>>| {
        map.iter()
            .filter(|(key, values)| **values == [**key, **key + 50_000])
            .count()
            .to_string()
    };
    assert_text(
        route_client("/", post(count_correct_entries))
            .post("/")
            .header("content-type", FORM)
            .body(text),
        "50000",
    );
}

#[test]
fn optional_and_raw_forms_are_extracted() {
    let client = route_client(
        "/",
        any(|form: Option<Form<Search>>| form.map_or("none".to_owned(), |form| form.0.q)),
    );
    assert_text(client.get("/"), "none");
    assert_text(client.post("/"), "none");
    assert_text(client.post("/").form(&[("q", "x")]), "x");
    assert_error(client.get("/?page=1"), 400, &["`q`"]);
    assert_text(
        route_client(
            "/",
            get(|query: Option<Query<Search>>| query.is_some().to_string()),
        )
        .get("/?"),
        "false",
    );
    assert_text(
        route_client("/", post(|RawForm(raw): RawForm| raw))
            .post("/")
            .form(&[("a", "b c")]),
        "a=b+c",
    );
}

#[test]
fn form_is_decoded_in_its_declared_charset() {
    for (charset, body, expected) in [
        ("windows-1252", "q=Zo%EB+%805", "Zoë €5"),
        ("ISO-8859-1", "q=Zo%EB+%805", "Zoë €5"),
        ("Shift_JIS", "q=%93%FA%96%7B", "日本"),
        ("UTF-16LE", "q\0=\0x\0", "x"),
    ] {
        let request = post_form(&format!("{FORM}; charset={charset}"), body);
        assert_text(request, &format!("{expected}|[]|None|None|false"));
    }
    assert_text(
        post_form(FORM, "").body(&b"\xff\xfeq\0=\0\xe9\0\r\0\n\0"[..]),
        "é|[]|None|None|false",
    );
    assert_error(
        post_form(&format!("{FORM}; charset=ebcdic"), "q=x"),
        415,
        &["ebcdic"],
    );
}

#[test]
fn indexed_keys_fill_a_list_in_index_order() {
    for (text, expected) in [
        ("tag[0]=7&tag[1]=9", "[7, 9]"),
        ("tag%5B10%5D=3&tag%5B9%5D=2&tag%5B0%5D=1", "[1, 2, 3]"),
        ("tag[4000000000]=7", "[7]"),
    ] {
        for request in build_all_requests(&format!("q=x&{text}")) {
            assert_text(request, &format!("x|{expected}|None|None|false"));
        }
    }
    for (text, expected_fragments) in [
        ("tag[first]=7", ["tag[first]", "index"]),
        ("tag[0]=7&tag[1]=x", ["tag[1]", "`x`"]),
        ("page[size]=7", ["page[size]", "single value"]),
    ] {
        assert_error(
            post_form(FORM, &format!("q=x&{text}")),
            422,
            &expected_fragments,
        );
    }
}

#[test]
fn bracketed_keys_fill_nested_structs_and_maps() {
    #[derive(Default, Deserialize, serde::Serialize)]
    #[serde(default)]
    struct Node {
        id: u8,
        children: Vec<Node>,
        labels: BTreeMap<String, String>,
        #[serde(rename = "id[raw]")]
        raw_id: Option<u8>,
    }
    let client = route_client("/", get(|Query(node): Query<Node>| tambour::Json(node)));
    let send = |query: &str| client.get(&format!("/?{query}"));
    let query =
        "children[1][id]=2&labels[a.b]=c&children[0].id=1&children[1][labels][k]=v&id[raw]=5";
    let node: Node = send(query).send().json();
    assert_eq!((node.raw_id, &*node.labels["a.b"]), (Some(5), "c"));
    assert_eq!(
        node.children
            .iter()
            .map(|child| child.id)
            .collect::<Vec<_>>(),
        [1, 2]
    );
    assert_eq!(node.children[1].labels["k"], "v");

    assert_error(send("children[0][id]=x"), 400, &["children[0][id]", "`x`"]);
    assert_error(send("children[][id]=1"), 400, &["children[][id]", "index"]);
    assert_error(send("children[0][id=1"), 400, &["children[0][id"]);
    let too_deep = format!("children{}=1", "[0][children]".repeat(4000));
    assert_error(send(&too_deep), 400, &["children", "32 levels"]);
}

#[test]
fn undecodable_text_is_an_error_only_where_it_is_used() {
    for request in build_all_requests("q=Ada&utm_term=caf%E9&caf%E9=1") {
        assert_text(request, "Ada|[]|None|None|false");
    }

    #[derive(Deserialize)]
    struct Name {
        name: String,
    }
    #[derive(Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        inner: Name,
    }
    let client = route_client("/", get(|Query(query): Query<Flattened>| query.inner.name));
    assert_text(client.get("/?name=Ada&utm_term=caf%E9&caf%E9=1"), "Ada");
    assert_error(client.get("/?name=caf%E9"), 400, &[]);

    let client = route_client("/", get(|_: Query<BTreeMap<String, String>>| ()));
    assert_error(client.get("/?a=caf%E9"), 400, &["a:", "utf-8"]);
    assert_error(client.get("/?caf%E9=1"), 400, &["utf-8"]);
}

#[test]
fn pair_count_is_limited_in_proportion_to_the_body_limit() {
    let build_body = |pair_count: usize| format!("q=x{}", "&a".repeat(pair_count - 1));
    assert_text(
        post_form(FORM, &build_body(131_072)),
        "x|[]|None|None|false",
    );
    assert_error(post_form(FORM, &build_body(1_000_000)), 413, &["131072"]);

    let raised = post(|Form(search): Form<Search>| search.q).layer(DefaultBodyLimit::max(4 << 20));
    let request = route_client("/", raised)
        .post("/")
        .header("content-type", FORM);
    assert_text(request.body(build_body(131_073)), "x");
}

#[test]
fn every_short_key_is_accepted_or_rejected_without_a_panic() {
    #[derive(Deserialize)]
    struct Field<T> {
        #[serde(rename = "a")]
        _value: Option<T>,
    }
    const TOKENS: [&str; 7] = ["a", "[", "]", "[0]", ".", "%C3%A9", "%FF"];
    for index in 0..TOKENS.len().pow(5) {
        let digits =
            std::iter::successors(Some(index), |rest| Some(rest / 7).filter(|&rest| rest > 0));
        let key: String = digits.map(|digit| TOKENS[digit % 7]).collect();
        let uri = format!("/?a{key}=1&a{key}=2").parse().unwrap();
        // As the keys of a map, names are not split, so only undecodable text is an error.
        let lists = Query::<BTreeMap<String, Vec<Vec<u8>>>>::try_from_uri(&uri);
        assert_eq!(lists.is_err(), key.contains("%FF"), "{key}");
        for rejection in [
            Query::<Field<serde_json::Value>>::try_from_uri(&uri).err(),
            Query::<Field<Vec<Field<Vec<u8>>>>>::try_from_uri(&uri).err(),
        ] {
            assert!(
                rejection.is_none_or(|rejection| rejection.status() == 400),
                "{key}"
            );
        }
    }
}
