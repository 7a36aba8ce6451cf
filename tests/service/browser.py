"""Headless Chromium, driven over its DevTools pipe."""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress

from harness import eventually

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--disable-dev-shm-usage", "--hide-scrollbars", "--remote-debugging-pipe"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self):
        # Chromium puts a Unix socket there, and pytest's own folders have too long a path for one.
        self._profile = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        profile = self._profile.name
        self.events = []
        self._unread = b""
        self._last_id = 0
        on_pipe = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null'  # it talks on descriptors 3 and 4
        self._process = subprocess.Popen(
            ["sh", "-c", on_pipe, "sh", CHROMIUM, *FLAGS, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"HOME": profile, "TMPDIR": profile},
            bufsize=0,
            process_group=0,
        )

    def call(self, method, session=None, **parameters):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": parameters}
        request |= {"sessionId": session} if session else {}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._last_id:
            self.events.append(message)
        if "navigated" in message.get("error", {}).get("message", ""):
            return self.call(method, session, **parameters)  # ask the page that took its place
        assert "result" in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            piece = self._process.stdout.read(1 << 20)
            assert piece, "Chromium has exited"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._profile, self._process, suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class Tab:
    def __init__(self, browser, width=1200, height=800):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")["targetId"]
        attached = browser.call("Target.attachToTarget", targetId=self._target, flatten=True)
        self._session = attached["sessionId"]
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.resize(width, height)

    def call(self, method, **parameters):
        return self._browser.call(method, self._session, **parameters)

    def resize(self, width, height):
        sizes = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **sizes)

    def prefer(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])

    def go(self, url):
        self.call("Page.navigate", url=url)

    def run(self, script):
        answer = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        """Of the visible elements that match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.run(f"{found}.filter(e => e.checkVisibility()).map(e => e.innerText)")

    def wait_for(self, selector, text=""):
        eventually(lambda: any(text in found for found in self.texts(selector)), 40)

    def _place_of(self, selector, x, y):
        self.wait_for(selector)
        found = f"document.querySelector({json.dumps(selector)})"
        self.run(f"{found}.scrollIntoView({{block: 'nearest'}})")
        box = self.run(f"{found}.getBoundingClientRect().toJSON()")
        return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}

    def point_at(self, selector, x=0.5, y=0.5):
        place = self._place_of(selector, x, y)
        self.call("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector):
        place = self.point_at(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def type(self, selector, text, *, enter=False):
        """In place of what the field holds."""
        self.click(selector)
        self.run("document.activeElement.select()")
        self.call("Input.insertText", text=text)
        if enter:
            self.press_enter()

    def tap(self, selector, x=0.5, y=0.5):
        point = self._place_of(selector, x, y)
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[point])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def press_enter(self):
        key = {"key": "Enter", "text": "\r", "windowsVirtualKeyCode": 13}
        self.call("Input.dispatchKeyEvent", type="keyDown", **key)

    def reload(self):
        self.run("window.isOld = true; location.reload()")
        eventually(lambda: not self.run("window.isOld"))

    def is_on_screen(self, selector):
        box = f"document.querySelector({json.dumps(selector)}).getBoundingClientRect()"
        return self.run(f"{box}.top >= -1 && {box}.top < innerHeight && {box}.right <= innerWidth")

    def scrolls_sideways(self):
        return self.run("document.documentElement.scrollWidth > innerWidth")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def events(self, method):
        self.run("0")  # collects those that have come
        ours = [event for event in self._browser.events if event.get("sessionId") == self._session]
        return [event["params"] for event in ours if event["method"] == method]

    def errors(self):
        """Uncaught exceptions and breaches of the content policy."""
        logged = [event["entry"] for event in self.events("Log.entryAdded")]
        breaches = [entry for entry in logged if entry["source"] == "security"]
        return self.events("Runtime.exceptionThrown") + breaches

    def close(self):
        self._browser.call("Target.closeTarget", targetId=self._target)
