"""Tests with the `websockets` package. Arguments: a function's name and a URL."""

import asyncio
import random
import ssl
import sys
import urllib.request

import websockets

URL = sys.argv[2]
TLS = ssl.create_default_context(cafile="cert.pem") if URL.startswith("https") else None


def connect(path, **options):
    return websockets.connect("ws" + URL[4:] + path, ssl=TLS, max_size=None, **options)


async def round_trip(socket, message):
    await socket.send(message)
    return await socket.recv()


async def get_close_code_after(socket, message):
    try:
        await round_trip(socket, message)
    except websockets.ConnectionClosed:
        pass
    await socket.wait_closed()
    return socket.close_code


async def messages_of_every_size_are_echoed():
    async with connect("/ws") as socket:
        for size in [0, 1, 125, 126, 1024, 1025, 4096, 65535, 65536, 1_000_003]:
            for message in [random.Random(size).randbytes(size), "é" * size]:
                assert await round_trip(socket, message) == message
        assert await round_trip(socket, ["in ", "three ", "frames"]) == "in three frames"
        await (await socket.ping(b"there?"))
        assert await round_trip(socket, "wait") == "TimedOut"
        assert await round_trip(socket, "still open") == "still open"


async def either_side_can_close():
    socket = await connect("/ws")
    await socket.close(3001, "bye")
    assert (socket.close_code, socket.close_reason) == (3001, "bye")
    for message, code in [("close", 4000), ("return", 1000), ("panic", 1011)]:
        assert await get_close_code_after(await connect("/ws"), message) == code


async def a_close_that_does_not_fit_a_frame_still_reports_a_failure():
    for message, reason in [("long reason", "é" * 61), ("invalid code", "cause")]:
        socket = await connect("/ws")
        assert (await get_close_code_after(socket, message), socket.close_reason) == (1011, reason)


async def the_default_limit_is_16_mib():
    socket, largest = await connect("/ws"), bytes(16 << 20)
    assert await round_trip(socket, largest) == largest
    assert await get_close_code_after(socket, largest + b"!") == 1009


async def a_limit_and_a_subprotocol_can_be_chosen():
    socket = await connect("/limited", subprotocols=["c", "a", "b"])
    assert socket.subprotocol == "b"
    assert await round_trip(socket, ["12345", "67890"]) == "1234567890"
    assert await get_close_code_after(socket, "12345678901") == 1009


async def two_tasks_read_and_write_at_once():
    # More than the sockets hold is sent before anything is read.
    messages = [bytes([n]) * 500_000 for n in range(24)]
    async with connect("/relay", max_queue=1) as socket:
        for message in messages:
            await socket.send(message)
        assert [await socket.recv() for _ in messages] == messages
    assert socket.close_code == 1000


async def shutdown_closes_with_1001():
    socket = await connect("/ws")
    await round_trip(socket, "open")
    await asyncio.to_thread(urllib.request.urlopen, URL + "/stop", context=TLS)
    await socket.wait_closed()
    assert socket.close_code == 1001


async def an_idle_client_that_answers_pings_stays_connected():
    async with connect("/ws") as socket:
        await asyncio.sleep(2.2)
        assert await round_trip(socket, "still open") == "still open"


asyncio.run(asyncio.wait_for(globals()[sys.argv[1]](), 60))
