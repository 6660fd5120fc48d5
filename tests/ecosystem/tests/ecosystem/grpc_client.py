"""Calls the `echo.Echo` service with grpcio. Usage: grpc_client.py FUNCTION ADDRESS."""

import queue
import sys

import grpc

TIMEOUT = 60


def encode_text(text):
    """Encodes a `Text` message: field 1, a varint length, and the bytes."""
    data = text.encode()
    prefix, length = bytearray(b"\n"), len(data)
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + data


def decode_text(message):
    length_end = next(index for index in range(1, 6) if message[index] < 0x80)
    return message[length_end + 1 :].decode()


class EchoClient:
    def __init__(self, address):
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        grpc.channel_ready_future(channel).result(TIMEOUT)
        codec = (encode_text, decode_text)
        self.repeat = channel.unary_unary("/echo.Echo/Repeat", *codec)
        self.split = channel.unary_stream("/echo.Echo/Split", *codec)
        self.join = channel.stream_unary("/echo.Echo/Join", *codec)
        self.chat = channel.stream_stream("/echo.Echo/Chat", *codec)
        self.missing = channel.unary_unary("/echo.Echo/Missing", *codec)


def assert_fails(call, expected_code):
    try:
        call()
    except grpc.RpcError as error:
        assert error.code() == expected_code, error
    else:
        raise AssertionError(f"the call succeeded; expected {expected_code}")


def check_calls(client):
    for text in ["text", "large" * 400_000]:
        assert client.repeat(text, timeout=TIMEOUT) == text
    assert_fails(lambda: client.repeat(""), grpc.StatusCode.INVALID_ARGUMENT)
    assert_fails(lambda: client.missing("text"), grpc.StatusCode.UNIMPLEMENTED)

    words = [str(number) for number in range(1000)]
    assert list(client.split(" ".join(words), timeout=TIMEOUT)) == words
    assert client.join(iter(words), timeout=TIMEOUT) == " ".join(words)

    requests = queue.Queue()
    responses = client.chat(iter(requests.get, None), timeout=TIMEOUT)
    for word in words[:10]:
        requests.put(word)
        assert next(responses) == word
    requests.put(None)
    assert list(responses) == []
    assert responses.code() == grpc.StatusCode.OK


def check_error_after_messages(client):
    responses = client.split("first  last", timeout=TIMEOUT)
    assert next(responses) == "first"
    assert_fails(lambda: next(responses), grpc.StatusCode.INVALID_ARGUMENT)


def check_deadline(client):
    assert_fails(lambda: client.repeat("wait", timeout=1), grpc.StatusCode.DEADLINE_EXCEEDED)
    assert client.repeat("next", timeout=TIMEOUT) == "next"


def check_stream_deadline(client):
    responses = client.split("first wait", timeout=1)
    assert_fails(lambda: list(responses), grpc.StatusCode.DEADLINE_EXCEEDED)


def check_cancellation(client):
    responses = client.split("first wait", timeout=TIMEOUT)
    assert next(responses) == "first"
    responses.cancel()
    assert_fails(lambda: next(responses), grpc.StatusCode.CANCELLED)
    assert client.repeat("next", timeout=TIMEOUT) == "next"


if __name__ == "__main__":
    globals()[sys.argv[1]](EchoClient(sys.argv[2]))
