"""HTTP/2 tests that need control of each frame. Arguments: a function's name and a URL."""

import collections
import socket
import ssl
import sys
import time

import h2.config
import h2.connection
import h2.events

SCHEME, ADDRESS = sys.argv[2].split("://")


class Client:
    def __init__(self):
        host, port = ADDRESS.split(":")
        self.socket = socket.create_connection((host, port), timeout=25)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if SCHEME == "https":
            context = ssl.create_default_context(cafile="cert.pem")
            context.set_alpn_protocols(["h2"])
            self.socket = context.wrap_socket(self.socket, server_hostname=host)
        config = h2.config.H2Configuration(validate_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.status, self.outcomes = {}, {}
        self.reset_codes = {}
        self.bodies = collections.defaultdict(bytes)

    def flush(self):
        self.socket.sendall(self.h2.data_to_send())

    def start(self, path, fields=(), end=True):
        stream = self.h2.get_next_available_stream_id()
        head = {":method": "GET" if end else "POST", ":scheme": SCHEME, ":authority": ADDRESS, ":path": path}
        self.h2.send_headers(stream, [*head.items(), *fields], end_stream=end)
        self.flush()
        return stream

    def receive_until(self, is_done):
        while not is_done():
            self.receive_once()

    def receive_once(self):
        self.flush()
        data = self.socket.recv(65536)
        assert data, "the server closed the connection"
        for event in self.h2.receive_data(data):
            if isinstance(event, h2.events.ResponseReceived):
                self.status[event.stream_id] = int(dict(event.headers)[b":status"])
            elif isinstance(event, h2.events.DataReceived):
                self.bodies[event.stream_id] += event.data
            elif isinstance(event, h2.events.StreamEnded):
                self.outcomes[event.stream_id] = "end"
            elif isinstance(event, h2.events.StreamReset):
                self.outcomes.setdefault(event.stream_id, "reset")
                self.reset_codes[event.stream_id] = event.error_code

    def read_response(self, stream):
        self.receive_until(lambda: stream in self.outcomes)
        assert self.outcomes[stream] == "end"
        return self.bodies[stream].decode()

    def get(self, path, fields=()):
        return self.read_response(self.start(path, fields))

    def wait_for_text(self, path, text):
        while self.get(path) != text:
            time.sleep(0.005)

    def reset(self, stream):
        self.h2.reset_stream(stream, 8)
        self.flush()

    def read_frames(self):
        """Each frame's type and payload until the close: the library stops at a GOAWAY."""
        file = self.socket.makefile("rb")
        while head := file.read(9):
            yield head[3], file.read(int.from_bytes(head[:3], "big"))


def blocked_and_spinning_streams_delay_no_other():
    client = Client()
    slow = [client.start(path) for path in ["/hold"] * 20 + ["/spin"]]
    client.wait_for_text("/count", "20")
    assert not any(stream in client.outcomes for stream in slow)
    client.get("/open")
    assert [client.read_response(stream) for stream in slow] == ["held"] * 20 + ["spun"]


def an_unread_upload_is_flow_controlled_and_blocks_no_other():
    client = Client()
    stream, sent = client.start("/hold", end=False), 0
    client.wait_for_text("/count", "1")
    while window := min(client.h2.local_flow_control_window(stream), 16384):
        client.h2.send_data(stream, bytes(window))
        sent += window
        client.get("/")
    assert sent == 256 * 1024
    other = client.start("/text", end=False)
    client.h2.send_data(other, b"through", end_stream=True)
    assert client.read_response(other) == "through"
    client.get("/open")
    assert client.read_response(stream) == "held"


def an_unread_response_blocks_its_producer():
    client = Client()
    stream = client.start("/infinite")
    client.receive_until(lambda: len(client.bodies[stream]) == 65535)
    time.sleep(0.1)
    assert int(client.get("/count")) < 100_000
    client.h2.increment_flow_control_window(1_000_000, stream)
    client.receive_until(lambda: len(client.bodies[stream]) == 1_065_535)
    client.reset(stream)
    client.wait_for_text("/status", "ended")


def a_reset_stream_counts_until_its_handler_ends():
    client, observer = Client(), Client()
    streams = [client.start("/hold") for _ in range(4)]
    observer.wait_for_text("/count", "4")
    for stream in streams:
        client.reset(stream)
    for _ in range(3):
        client.reset(client.start("/hold"))
    last = client.start("/hold")
    time.sleep(0.1)
    assert observer.get("/count") == "4"
    observer.get("/open")
    assert client.read_response(last) == "held"
    assert observer.get("/count") == "5"


def a_timed_out_stream_counts_until_its_handler_ends():
    client, observer = Client(), Client()
    # On a loaded machine a request can time out first, and then its handler never starts.
    while observer.get("/count") == "0":
        assert client.get("/timeout") == "No answer within 50ms"
        time.sleep(0.5)
    queued = client.start("/hold")
    time.sleep(0.1)
    assert observer.get("/count") == "1"
    observer.get("/open")
    assert client.read_response(queued) == "held"


def streams_wait_under_the_cap_on_coroutines():
    client = Client()
    # Routes take turns, so the cap must be full before another route's request arrives.
    holders = [client.start("/hold") for _ in range(3)]
    client.wait_for_text("/priority-count", "3")
    streams = [client.start("/text", end=False) for _ in range(20)]
    last = client.start("/")
    client.socket.settimeout(0.3)
    try:
        client.read_response(last)
        assert False, "a handler ran past the cap"
    except TimeoutError:
        client.socket.settimeout(25)
    client.get("/priority-open")
    assert [client.read_response(stream) for stream in holders] == ["held"] * 3
    for stream in streams:
        client.h2.send_data(stream, b"late", end_stream=True)
    assert [client.read_response(stream) for stream in streams + [last]] == ["late"] * 20 + ["hello"]


def a_handler_sees_its_stream_reset():
    client = Client()
    stream = client.start("/watch")
    client.wait_for_text("/status", "watching")
    client.reset(stream)
    client.wait_for_text("/status", "ended")


def large_header_lists_are_refused():
    client = Client()
    for fields in [[(f"x-{n}", "v") for n in range(300)], [(f"x-{n}", "a" * 1000) for n in range(70)]]:
        stream = client.start("/", fields)
        client.receive_until(lambda stream=stream: stream in client.outcomes)
        assert client.status[stream] == 431
    assert client.get("/") == "hello"


def split_cookie_fields_are_joined():
    assert Client().get("/field/cookie", [("cookie", "a=1"), ("cookie", "b=2")]) == "a=1; b=2"


def stalled_streams_time_out():
    client = Client()
    upload, download = client.start("/text", end=False), client.start("/infinite")
    client.receive_until(lambda: upload in client.outcomes and download in client.outcomes)
    assert (client.status[upload], client.outcomes[download]) == (408, "reset")


def the_host_and_the_target_are_validated_as_in_http_1():
    client = Client()

    def send(*fields, path="/field/host"):
        stream = client.h2.get_next_available_stream_id()
        client.h2.send_headers(stream, [(":method", "GET"), (":scheme", SCHEME), (":path", path), *fields], True)
        return client.read_response(stream), client.status[stream]

    default_port = {"http": "a:80", "https": "a:443"}[SCHEME]
    assert send(("host", "a:1")) == ("a:1", 200)
    assert send((":authority", "[::1]:1")) == ("[::1]:1", 200)
    assert send((":authority", "A"), ("host", default_port)) == ("A", 200)
    for fields, cause in [
        ([], "is missing"),
        ([("host", "")], "is missing"),
        ([("host", "a b")], "host and port"),
        ([("host", "user:x@a")], "host and port"),
        ([("host", "a"), ("host", "a")], "more than one"),
        ([(":authority", "user:x@a")], "target"),
        ([(":authority", "a:b")], "target"),
        ([(":authority", ":80")], "target"),
        ([(":authority", "a"), ("host", "a/b")], "host and port"),
        ([(":authority", "a"), ("host", "b")], "differs"),
    ]:
        text, status = send(*fields)
        assert status == 400 and cause in text, (fields, status, text)
    assert send((":authority", "a"), path="*")[1] == 400


def uploads_in_small_frames_wait_for_their_handlers():
    client = Client()
    streams = [client.start("/hold-then-count", end=False) for _ in range(6)]
    client.wait_for_text("/count", "6")
    for stream in streams:
        # Raw frames, because the library is too slow for this many.
        header = b"\0\0\x14\0\0" + stream.to_bytes(4, "big")
        client.socket.sendall((header + bytes(20)) * 13_000)
        client.h2.end_stream(stream)
    client.get("/open")
    assert [client.read_response(stream) for stream in streams] == ["260000"] * 6


def an_unread_upload_is_discarded_after_the_response():
    client = Client()
    stream = client.start("/absent", end=False)
    client.read_response(stream)
    for _ in range(40):
        client.receive_until(lambda: client.h2.local_flow_control_window(stream) >= 16384)
        client.h2.send_data(stream, bytes(16384))
    client.h2.end_stream(stream)
    assert client.get("/") == "hello"
    assert (client.status[stream], client.reset_codes) == (404, {})


def an_unread_upload_that_never_ends_is_reset():
    client = Client()
    stream = client.start("/absent", end=False)
    while stream not in client.reset_codes:
        client.h2.send_data(stream, b"more")
        client.get("/")
    assert (client.status[stream], client.reset_codes[stream]) == (404, 0)


DATA, GOAWAY = 0, 7


def an_idle_connection_gets_goaway():
    client = Client()
    client.get("/")
    assert list(client.read_frames())[-1] == (GOAWAY, bytes([0, 0, 0, 1, 0, 0, 0, 0]))


def shutdown_sends_goaway_and_finishes_streams():
    client = Client()
    stream = client.start("/text", end=False)
    client.get("/")
    shutdown_client = Client()
    shutdown_client.start("/stop")
    frames = client.read_frames()
    assert next(payload for kind, payload in frames if kind == GOAWAY)[4:] == bytes(4)
    client.h2.send_data(stream, b"last", end_stream=True)
    client.flush()
    assert (DATA, b"last") in list(frames)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
