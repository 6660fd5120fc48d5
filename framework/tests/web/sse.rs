use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc;
use std::time::Duration;

use tambour::Body;
use tambour::response::IntoResponse;
use tambour::response::sse::{Event, KeepAlive, Sse};

use crate::TEST_TIMEOUT;

fn into_event_stream(sse: impl IntoResponse) -> Body {
    let response = sse.into_response();
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    response.into_body()
}

fn frequent_keep_alive() -> KeepAlive {
    KeepAlive::new()
        .interval(Duration::from_millis(1))
        .text("ping")
}

#[test]
fn line_breaks_do_not_inject_fields() {
    let events = [
        Event::default()
            .event("a\nid: 1")
            .id("2\r")
            .data(" x\r\n\nevent: y\rz\n"),
        Event::default()
            .retry(Duration::from_secs(2))
            .comment("a\nb")
            .json_data(["\n"])
            .unwrap(),
        Event::default().data(""),
    ];
    assert_eq!(
        io::read_to_string(into_event_stream(Sse::new(events))).unwrap(),
        "event: a id: 1\nid: 2 \ndata:  x\ndata: \ndata: event: y\ndata: z\ndata: \n\n\
         retry: 2000\n: a\n: b\ndata: [\"\\n\"]\n\ndata: \n\n"
    );
}

#[test]
fn idle_stream_sends_keep_alives() {
    let (sender, receiver) = mpsc::channel::<&str>();
    let events = receiver.into_iter().map(|text| Event::default().data(text));
    let mut lines = BufReader::new(into_event_stream(
        Sse::new(events).keep_alive(frequent_keep_alive()),
    ))
    .lines()
    .map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), ": ping");
    sender.send("late").unwrap();
    drop(sender);
    assert_eq!(
        lines
            .filter(|line| line.starts_with("data"))
            .collect::<Vec<_>>(),
        ["data: late"]
    );
}

#[test]
fn source_is_dropped_on_disconnect() {
    let (drop_sender, drop_receiver) = mpsc::channel::<()>();
    let endless = std::iter::repeat_with(move || Event::default().data(format!("{drop_sender:?}")));
    into_event_stream(Sse::new(endless))
        .read_exact(&mut [0; 100])
        .unwrap();
    assert_eq!(
        drop_receiver.recv_timeout(TEST_TIMEOUT),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );

    let (sender, receiver) = mpsc::sync_channel::<Event>(0);
    into_event_stream(Sse::new(receiver).keep_alive(frequent_keep_alive()))
        .read_exact(&mut [0; 1])
        .unwrap();
    while sender.send(Event::default()).is_ok() {}
}

#[test]
fn error_or_panic_aborts_the_stream() {
    let mut text = String::new();
    let failing = [Ok(Event::default().data("1")), Err("broken")];
    assert!(
        into_event_stream(Sse::new(failing))
            .read_to_string(&mut text)
            .is_err()
    );
    assert_eq!(text, "data: 1\n\n");
    let panicking = std::iter::from_fn(|| -> Option<Event> { panic!("broken") });
    assert!(io::read_to_string(into_event_stream(Sse::new(panicking))).is_err());
}
