"""Types into the chat room at the given URL, from two tabs of headless Chromium."""

import asyncio
import itertools
import json
import os
import re
import shutil
import signal
import sys
import tempfile

import websockets


async def chat(browser):
    while not (found := re.search(rb"ws://\S+", line := await browser.stderr.readline())):
        assert line, "chromium ended"
    devtools, ids = await websockets.connect(found[0].decode()), itertools.count(1)

    async def call(method, tab=None, **params):
        request = {"id": next(ids), "method": method, "params": params}
        await devtools.send(json.dumps(request | ({"sessionId": tab} if tab else {})))
        while (reply := json.loads(await devtools.recv())).get("id") != request["id"]:
            pass
        return reply.get("result", {})

    async def until(tab, expression, value):
        while True:
            reply = await call("Runtime.evaluate", tab, expression=expression, returnByValue=True)
            if reply.get("result", {}).get("value") == value:
                return
            await asyncio.sleep(0.05)

    async def sees(tab, *lines):
        await until(tab, "[...document.querySelectorAll('li')].map(li => li.textContent)", list(lines))

    async def say(tab, text):
        await until(tab, "input.focus(), true", True)
        await call("Input.insertText", tab, text=text)
        await call("Input.dispatchKeyEvent", tab, type="keyDown", key="Enter", text="\r")

    async def enter(name):
        target = (await call("Target.createTarget", url=sys.argv[1], newWindow=True))["targetId"]
        tab = (await call("Target.attachToTarget", targetId=target, flatten=True))["sessionId"]
        await say(tab, name)
        await sees(tab, f"{name} joined")
        return target, tab

    _, ada = await enter("Ada")
    window, zoe = await enter("Zoë/?")
    await say(ada, "<b>hi</b>")
    await sees(zoe, "Zoë/? joined", "Ada: <b>hi</b>")
    await call("Target.closeTarget", targetId=window)
    await sees(ada, "Ada joined", "Zoë/? joined", "Ada: <b>hi</b>", "Zoë/? left")


async def main():
    profile = tempfile.mkdtemp()
    browser = await asyncio.create_subprocess_exec(
        "chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server",
        "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--remote-debugging-port=0", f"--user-data-dir={profile}", "about:blank",
        stderr=asyncio.subprocess.PIPE, start_new_session=True,
    )
    try:
        await asyncio.wait_for(chat(browser), 120)
    finally:
        os.killpg(browser.pid, signal.SIGKILL)
        await browser.wait()
        shutil.rmtree(profile, ignore_errors=True)


asyncio.run(main())
