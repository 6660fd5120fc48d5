"""HTTP/2 clients that are slow, or that fill every window. Arguments: a function's name and a URL."""

import select
import sys
import time

sys.dont_write_bytecode = True
from http2 import Client

GRPC_FIELDS = [("content-type", "application/grpc"), ("te", "trailers")]


def repeat_until_response(client, stream, send):
    """Calls `send` every 20 ms until `stream` has ended."""
    deadline = time.monotonic() + 25
    while stream not in client.outcomes:
        assert time.monotonic() < deadline, "the stream is still open"
        send()
        client.flush()
        time.sleep(0.02)
        while stream not in client.outcomes and select.select([client.socket], [], [], 0)[0]:
            client.receive_once()


def send_pings(client):
    for _ in range(100):
        client.h2.ping(b"12345678")


def fill_windows(client, streams):
    """Sends until no stream has any window, and returns the number of bytes."""
    total, previous_total = 0, None
    while total != previous_total:
        previous_total = total
        for stream in streams:
            while (window := min(client.h2.local_flow_control_window(stream), 16384)) > 0:
                client.h2.send_data(stream, bytes(window))
                total += window
            client.flush()
        client.get("/")
    return total


def bodies_that_never_start_get_408_and_others_are_served():
    clients = [Client() for _ in range(3)]
    streams = [[client.start("/text", end=False) for _ in range(10)] for client in clients]
    assert Client().get("/") == "hello"
    for client, own_streams in zip(clients, streams):
        for stream in own_streams:
            assert "min_data_rate" in client.read_response(stream)
            assert client.status[stream] == 408


def a_body_below_the_minimum_rate_gets_408():
    # A handler that buffers its body is no gRPC stream, whatever the content type says.
    for fields in [[], GRPC_FIELDS]:
        client = Client()
        stream = client.start("/text", fields, end=False)
        repeat_until_response(client, stream, lambda: client.h2.send_data(stream, b"x"))  # noqa: B023
        assert client.status[stream] == 408


def a_grpc_stream_has_no_minimum_rate():
    client = Client()
    stream = client.start("/echo", GRPC_FIELDS, end=False)
    for message in [b"one", b"two"]:
        time.sleep(0.5)
        client.h2.send_data(stream, message, end_stream=message == b"two")
        client.flush()
    assert client.read_response(stream) == "onetwo"


def an_upload_may_wait_for_another_on_its_connection():
    client = Client()
    first, second = (client.start("/text", end=False) for _ in range(2))
    for _ in range(12):
        client.h2.send_data(first, b"x" * 4000)
        client.flush()
        time.sleep(0.05)
    for stream in [first, second]:
        client.h2.send_data(stream, b"x", end_stream=True)
    assert [len(client.read_response(stream)) for stream in [first, second]] == [48001, 1]


def pings_are_not_progress():
    client = Client()
    upload = client.start("/text", end=False)
    repeat_until_response(client, upload, lambda: send_pings(client))
    assert client.status[upload] == 408
    download = client.start("/infinite")
    repeat_until_response(client, download, lambda: send_pings(client))
    assert client.outcomes[download] == "reset"


def a_response_below_the_minimum_rate_is_reset():
    client = Client()
    stream = client.start("/infinite")
    repeat_until_response(client, stream, lambda: client.h2.increment_flow_control_window(1, stream))
    assert client.outcomes[stream] == "reset"


def full_windows_hold_under_eight_mebibytes_and_block_no_other_upload():
    client = Client()
    client.get("/")
    streams = [client.start("/hold", end=False) for _ in range(126)]
    assert 4 << 20 < fill_windows(client, streams) < 8 << 20
    other = client.start("/text", end=False)
    client.h2.send_data(other, b"through", end_stream=True)
    assert client.read_response(other) == "through"
    client.get("/open")


def queued_streams_are_refused_reset_or_served():
    client = Client()
    holder = client.start("/hold")
    client.wait_for_text("/priority-count", "1")
    for stream in [client.start("/hold") for _ in range(30)]:
        client.reset(stream)
    refused = [client.start("/hold", end=False) for _ in range(40)]
    for stream in refused:
        assert "queue_timeout" in client.read_response(stream)
        assert client.status[stream] == 503
    client.get("/priority-open")
    assert client.read_response(holder) == "held"
    client.wait_for_text("/count", "1")


def a_connection_beyond_the_limit_is_refused_and_closed():
    first, second = Client(), Client()
    assert first.get("/") == "hello"
    second.start("/")
    frames = list(second.read_frames())
    assert any(kind == 0 and b"max_connections" in payload for kind, payload in frames)
    assert frames[-1][0] == 7


globals()[sys.argv[1]]()
