"""Drive headless Chromium through its DevTools pipe."""

import json
import os
import select
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

_NAMES = ("chromium", "google-chrome")
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
)
_ON_DESCRIPTORS_3_AND_4 = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'
_PATIENCE_SECONDS = 60
_KEYS = {"Tab": (9, ""), "Enter": (13, "\r"), "Escape": (27, "")} | {
    f"Arrow{side}": (code, "") for code, side in enumerate(("Left", "Up", "Right", "Down"), 37)
}
DESKTOP, PHONE = (1180, 720), (390, 664)


def find_chromium():
    return next(filter(None, map(shutil.which, _NAMES)), None)


class Chromium:
    """One browser with one tab. ``events`` holds what the tab reported since it last opened."""

    def __init__(self, profile):
        # It refuses to start its sandbox as root.
        flags = [*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        self._process = subprocess.Popen(
            ["sh", "-c", _ON_DESCRIPTORS_3_AND_4, "sh", find_chromium(), *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        self._unread, self._session, self.events = b"", {}, []

    def __enter__(self):
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def open(self, path, theme="light", screen=DESKTOP):
        """Returns the seconds until the page had loaded and was drawn."""
        width, height = screen
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        scheme = {"name": "prefers-color-scheme", "value": theme}
        self.call("Emulation.setEmulatedMedia", features=[scheme])
        self.events.clear()
        started = time.perf_counter()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for_load()
        return time.perf_counter() - started

    def wait_for_load(self):
        while not self.reported("Page.loadEventFired"):
            self.events.append(self._receive())
        self.wait_for_frame()

    def wait_for_frame(self):
        self.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")

    def reported(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def evaluate(self, code):
        reply = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """The text of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def box(self, selector):
        """Where the first element that matches lies, in pixels from the window's corner."""
        found = f"document.querySelector({json.dumps(selector)})"
        return SimpleNamespace(**self.evaluate(f"{found}.getBoundingClientRect().toJSON()"))

    def scroll_to(self, selector):
        found = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{found}.scrollIntoView({{block: 'center'}})")
        self.wait_for_frame()

    def tap(self, selector, right_by=0):
        """Touch the middle of an element, or a point that many pixels to the right of it."""
        self.scroll_to(selector)
        box = self.box(selector)
        point = {"x": box.x + box.width / 2 + right_by, "y": box.y + box.height / 2}
        self.evaluate("void (clicked = new Promise((done) => (document.onclick = done)))")
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[point])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
        self.evaluate("clicked.then(() => {})")
        self.wait_for_frame()

    def press(self, *keys):
        for key in keys:
            code, text = _KEYS.get(key, (0, key))
            for kind, typed in (("keyDown", text), ("keyUp", "")):
                event = {"type": kind, "key": key, "text": typed, "windowsVirtualKeyCode": code}
                self.call("Input.dispatchKeyEvent", **event)

    def _receive(self):
        while b"\0" not in self._unread:
            ready, _, _ = select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)
            chunk = ready and self._process.stdout.read(1 << 20)
            assert chunk, "Chromium ended, or does not answer"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
