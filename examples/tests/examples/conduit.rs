//! The whole RealWorld flow.

use serde_json::{Value, json};

use crate::process::{ExampleProcess, get_example_command};

/// Somebody using the API, signed in or not.
struct ApiClient<'a>(&'a ExampleProcess, Option<String>);

impl<'a> ApiClient<'a> {
    #[track_caller]
    fn send(&self, line: &str, body: Value, status: u16) -> Value {
        let header = self.1.as_ref().map(|token| format!("Token {token}"));
        let header = header.as_deref().map(|value| ("authorization", value));
        let (found, answer) =
            self.0
                .send_json(&line.replacen(' ', " /api", 1), header.as_slice(), &body);
        assert_eq!(found, status, "{line}: {answer}");
        answer
    }

    #[track_caller]
    fn send_without_body(&self, line: &str, status: u16) -> Value {
        self.send(line, Value::Null, status)
    }

    fn register(&self, name: &str) -> ApiClient<'a> {
        let user = json!({ "username": name, "email": format!("{name}@example.com"), "password": "first" });
        let answer = self.send("POST /users", json!({ "user": user }), 201);
        ApiClient(self.0, answer["user"]["token"].as_str().map(str::to_owned))
    }

    fn write(&self, title: &str, tags: &[&str]) -> Value {
        let article = json!({ "title": title, "description": "d", "body": "b", "tagList": tags });
        self.send("POST /articles", json!({ "article": article }), 201)["article"].take()
    }

    /// The total, then the slugs on the page.
    #[track_caller]
    fn list_slugs(&self, path: &str) -> String {
        let page = self.send_without_body(&format!("GET {path}"), 200);
        let articles = page["articles"].as_array().unwrap();
        assert!(articles.iter().all(|article| article.get("body").is_none()));
        let slugs: Vec<_> = articles
            .iter()
            .map(|article| article["slug"].as_str().unwrap())
            .collect();
        format!("{}: {}", page["articlesCount"], slugs.join(" "))
    }
}

#[test]
fn the_whole_flow_works_and_survives_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let start = || {
        ExampleProcess::start(
            get_example_command("conduit").env("DATABASE", directory.path().join("data")),
        )
    };
    let server = start();
    let guest = ApiClient(&server, None);
    let (writer, reader) = (guest.register("writer"), guest.register("reader"));

    check_accounts(&guest, &writer);
    check_articles(&guest, &writer, &reader);
    check_following(&guest, &reader);
    check_comments(&guest, &writer, &reader);

    reader.send_without_body("DELETE /articles/tuning", 403);
    writer.send_without_body("DELETE /articles/tuning", 204);
    guest.send_without_body("GET /articles/tuning/comments", 404);
    assert_eq!(
        guest.send_without_body("GET /tags", 200),
        json!({ "tags": ["drums"] })
    );

    let token = reader.1;
    drop(server);
    assert_eq!(
        ApiClient(&start(), token).list_slugs("/articles"),
        "2: feed-2 on-drums-2"
    );
}

fn check_accounts(guest: &ApiClient<'_>, writer: &ApiClient<'_>) {
    let register = |user| guest.send("POST /users", json!({ "user": user }), 422)["errors"].take();
    let taken = json!({ "username": "new", "email": "WRITER@example.com", "password": "p" });
    assert_eq!(
        register(taken),
        json!({ "email": ["has already been taken"] })
    );
    let blank = json!({ "username": " ", "email": "e", "password": "p" });
    assert_eq!(register(blank), json!({ "username": ["can't be empty"] }));
    assert!(
        register(json!({ "username": "new" }))["body"][0]
            .as_str()
            .unwrap()
            .contains("`email`")
    );

    guest.send_without_body("GET /user", 401);
    let forged = writer.1.as_ref().map(|token| token.replacen('.', ".A", 1));
    ApiClient(guest.0, forged).send_without_body("GET /user", 401);

    writer.send(
        "PUT /user",
        json!({ "user": { "bio": "Plays.", "image": "i", "password": "second" } }),
        200,
    );
    writer.send("PUT /user", json!({ "user": { "image": null } }), 200);
    let login =
        |password| json!({ "user": { "email": "writer@example.com", "password": password } });
    guest.send("POST /users/login", login("first"), 401);
    let token = guest.send("POST /users/login", login("second"), 200)["user"]["token"].take();
    let mut user = ApiClient(guest.0, token.as_str().map(str::to_owned))
        .send_without_body("GET /user", 200)["user"]
        .take();
    assert_eq!(user["token"].take().as_str().unwrap().split('.').count(), 3);
    assert_eq!(
        user,
        json!({ "email": "writer@example.com", "token": null, "username": "writer", "bio": "Plays.", "image": null })
    );
}

fn check_articles(guest: &ApiClient<'_>, writer: &ApiClient<'_>, reader: &ApiClient<'_>) {
    guest.send("POST /articles", json!({}), 401);
    let first = writer.write("On Drums!", &["skins", "drums"]);
    let created = first["createdAt"].as_str().unwrap();
    assert_eq!(
        created.replace(char::is_numeric, "0"),
        "0000-00-00T00:00:00.000Z"
    );
    assert_eq!(
        first,
        json!({
            "slug": "on-drums", "title": "On Drums!", "description": "d", "body": "b", "tagList": ["drums", "skins"],
            "createdAt": created, "updatedAt": created, "favorited": false, "favoritesCount": 0,
            "author": { "username": "writer", "bio": "Plays.", "image": null, "following": false },
        })
    );
    assert_eq!(
        guest.send_without_body("GET /articles/on-drums", 200)["article"],
        first
    );
    writer.write("On drums", &["drums"]);
    reader.write("Feed", &[]);

    let retitle = json!({ "article": { "title": "Tuning" } });
    reader.send("PUT /articles/on-drums", retitle.clone(), 403);
    let changed = writer.send("PUT /articles/on-drums", retitle, 200)["article"].take();
    assert_eq!([&changed["slug"], &changed["body"]], ["tuning", "b"]);
    guest.send_without_body("GET /articles/on-drums", 404);

    let favor = |line| {
        let article = reader.send_without_body(line, 200)["article"].take();
        json!([article["favorited"], article["favoritesCount"]])
    };
    assert_eq!(favor("POST /articles/tuning/favorite"), json!([true, 1]));
    assert_eq!(favor("POST /articles/tuning/favorite"), json!([true, 1]));
    assert_eq!(guest.list_slugs("/articles?favorited=reader"), "1: tuning");
    assert_eq!(favor("DELETE /articles/tuning/favorite"), json!([false, 0]));

    assert_eq!(
        guest.list_slugs("/articles?tag=&limit="),
        "3: feed-2 on-drums-2 tuning"
    );
    assert_eq!(
        guest.list_slugs("/articles?limit=1&offset=1"),
        "3: on-drums-2"
    );
    assert_eq!(
        guest.list_slugs("/articles?author=writer&tag=skins"),
        "1: tuning"
    );
    assert_eq!(
        guest.send_without_body("GET /tags", 200),
        json!({ "tags": ["drums", "skins"] })
    );
}

fn check_following(guest: &ApiClient<'_>, reader: &ApiClient<'_>) {
    guest.send_without_body("GET /articles/feed", 401);
    guest.send_without_body("GET /profiles/nobody", 404);
    assert_eq!(
        reader.send_without_body("POST /profiles/writer/follow", 200)["profile"]["following"],
        true
    );
    assert_eq!(
        guest.send_without_body("GET /profiles/writer", 200)["profile"]["following"],
        false
    );
    assert_eq!(reader.list_slugs("/articles/feed"), "2: on-drums-2 tuning");
    assert_eq!(
        reader.send_without_body("DELETE /profiles/writer/follow", 200)["profile"]["following"],
        false
    );
    assert_eq!(reader.list_slugs("/articles/feed"), "0: ");
}

fn check_comments(guest: &ApiClient<'_>, writer: &ApiClient<'_>, reader: &ApiClient<'_>) {
    let say = |body, status| {
        reader.send(
            "POST /articles/tuning/comments",
            json!({ "comment": { "body": body } }),
            status,
        )["comment"]
            .take()
    };
    say("", 422);
    let (first, second) = (say("Loud.", 201), say("Too loud.", 201));
    assert_eq!(
        [&first["body"], &first["author"]["username"]],
        ["Loud.", "reader"]
    );
    let delete = format!("DELETE /articles/tuning/comments/{}", first["id"]);
    writer.send_without_body(&delete, 403);
    reader.send_without_body(&delete, 204);
    reader.send_without_body(&delete, 404);
    assert_eq!(
        guest.send_without_body("GET /articles/tuning/comments", 200),
        json!({ "comments": [second] })
    );
}
