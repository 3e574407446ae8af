"""The page at / in Chromium, which is driven through its DevTools protocol on a pair of pipes."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image

from support import web
from support.daemon import Daemon, wait_until
from support.graphs import make_model, node, random
from support.images import mirror, save
from support.tasks import exported, replay

SCREENSHOTS = Path(__file__).parents[2] / "build/page"
TOKEN = "a-token-of-twenty-characters"
MARKUP = '<img src=x onerror="alert(1)">'
NAMES = {0: "person", 1: MARKUP, 2: "</script><b>héron"}
PHOTO = save(Image.fromarray(skimage.data.astronaut()), "JPEG")
INPUT = ["N", 3, 64, 64]


def detector(task, rows, more_outputs=None, **more):
    metadata = exported(task, (64, 64), names=NAMES, end2end=True, **more)
    return replay(
        {"output0": np.array([rows], np.float32), **(more_outputs or {})}, INPUT, metadata
    )


def models():
    y, x = np.mgrid[:16, :16]
    disc = (16 - (x - 6.5) ** 2 - (y - 7.5) ** 2).astype(np.float32)[None, None]
    layers = [
        node("Conv", "x w", "c", strides=[2, 2]),
        node("Relu", "c", "r"),
        node("GlobalAveragePool", "r", "p"),
        node("Flatten", "p", "y"),
    ]
    labels = "\n".join(NAMES.values()).encode()
    return {
        "boxes": detector("detect", [[3, 2, 45, 63, 0.92, 0], [35, 43, 62, 63, 0.61, 1]]),
        "masks": detector("segment", [[4, 4, 60, 60, 0.9, 2, 1]], {"output1": disc}),
        "pose": detector(
            "pose", [[4, 4, 60, 60, 0.9, 0, 28, 32, 0.9, 48, 48, 0.1]], kpt_shape=[2, 3]
        ),
        "classes": make_model(layers, {"x": INPUT}, constants={"w": random(3, 3, 3, 3)}),
        "classes.ini": b"[input]\n[output]\npostprocess = softmax\nlabels = all.labels",
        "map": mirror(INPUT, np.float32),
        "map.ini": b"[input]\n[task]\ntype = segment\nlabels = all.labels",
        "all.labels": labels,
        "./nested.pipeline": b"[step boxes]\n[step kind]\nmodel = classes",
        "<i>broken": b"no model",
    }


class Browser:
    def __init__(self, profile):
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe"]
        flags += ["--disable-background-networking", "--disable-component-update", "--no-first-run"]
        flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 >&2', "sh", *flags]
        self.process = subprocess.Popen(
            [*command, f"--user-data-dir={profile}"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.events, self.unread, self.session = [], b"", {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Log", "Network", "Runtime"):
            self.call(f"{domain}.enable")
        size = {"width": 1280, "height": 1080, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.unread:
                self.unread += self.process.stdout.read1() or pytest.fail("Chromium ended")
            text, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(text)
            if "id" in message:
                return message["result"]
            self.events.append(message)

    def run(self, script):
        script = f"{{ const $ = id => document.getElementById(id); {script} }}"
        done = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in done, done
        return done["result"].get("value")

    def wait_for(self, name, text):
        shown = f"$('{name}')?.checkVisibility() ? $('{name}').textContent : ''"
        wait_until(lambda: text in self.run(shown))

    def drop(self, file):
        self.run(f"""
            const dataTransfer = new DataTransfer();
            const bytes = Uint8Array.from({list(file)});
            dataTransfer.items.add(new File([bytes], "dropped"));
            $("drop").dispatchEvent(new DragEvent("drop", {{ dataTransfer, bubbles: true }}));
        """)

    def choose(self, model):
        self.run(
            f"[...$('models').children].find(b => b.firstChild.textContent == '{model}').click()"
        )
        self.wait_for("name", model)

    def color(self, x, y):
        """At a place in the models' own 64 pixels."""
        place = f"{x / 64} * $('canvas').width, {y / 64} * $('canvas').height"
        return self.run(f"[...$('canvas').getContext('2d').getImageData({place}, 1, 1).data]")[:3]

    def photograph(self, name):
        SCREENSHOTS.mkdir(parents=True, exist_ok=True)
        data = self.call("Page.captureScreenshot")["data"]
        (SCREENSHOTS / f"{name}.png").write_bytes(base64.b64decode(data))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """It has logged in. In the end it has asked nobody else, and broken no rule of its policy."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "tokens").write_text(TOKEN)
    with Daemon(models(), [*web.FLAGS, "--token-file", folder / "tokens"]) as daemon:
        url = f"http://{web.Web(daemon).address}/"
        browser = Browser(folder / "profile")
        try:
            browser.call("Page.navigate", url=url)
            browser.wait_for("login", "needs a token")
            browser.run("$('token').value = 'wrong'; $('login').requestSubmit()")
            browser.wait_for("refusal", "not one of")
            assert browser.run("$('models').textContent") == ""
            browser.run(f"$('token').value = '{TOKEN}'; $('login').requestSubmit()")
            browser.wait_for("models", "boxes")
            yield browser
            assert browser.run("document.querySelectorAll('img, b, i').length") == 0
        finally:
            browser.process.terminate()
            browser.process.communicate()
    for event in browser.events:
        assert event["method"] != "Runtime.exceptionThrown", event
        assert event["params"].get("entry", {}).get("source") != "security", event
        if event["method"] == "Network.requestWillBeSent":
            assert event["params"]["request"]["url"].startswith((url, "data:"))


def show(page, model, summary):
    page.choose(model)
    page.drop(PHOTO)
    page.wait_for("summary", summary)
    page.photograph(model)


def test_models_have_their_state(page):
    page.wait_for("models", "<i>brokenfailed")
    page.wait_for("health", "6 of 7 ready")


def test_boxes_with_the_time_and_the_plan(page):
    show(page, "boxes", "2 objects")
    page.wait_for("findings", f"person92%{MARKUP}61%")
    assert page.color(3, 30) == [255, 112, 112]
    page.wait_for("times", "Compute")
    page.wait_for("steps", "ReduceMean")
    page.run("$('score').value = 0.8; $('score').dispatchEvent(new Event('change'))")
    page.wait_for("summary", "1 object")


def test_masks_and_keypoints(page):
    show(page, "pose", "1 object")
    plain = {place: page.color(*place) for place in [(20, 32), (32, 12), (50, 32)]}
    assert page.color(28, 32) == [255, 112, 112] != page.color(48, 48)
    show(page, "masks", "1 object")
    assert [page.color(*place) != color for place, color in plain.items()] == [True, False, False]


def test_classes_and_an_embedding(page):
    show(page, "classes", "Best classes")
    page.wait_for("findings", MARKUP)
    page.wait_for("steps", "Conv")
    page.run("$('task').value = 'embed'; $('task').dispatchEvent(new Event('change'))")
    page.wait_for("summary", "3 dimensions")


def test_a_class_map_and_a_picture(page):
    page.call(
        "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}]
    )
    show(page, "map", "3 classes")
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[:, :48, 2] = stripes[:, 48:, 1] = 255
    page.drop(save(Image.fromarray(stripes), "PNG"))
    page.wait_for("findings", f"{NAMES[2]}75%{MARKUP}25%")
    page.run("$('task').value = 'render'; $('task').dispatchEvent(new Event('change'))")
    page.wait_for("summary", "64 × 64 pixels")  # noqa: RUF001


def test_a_pipeline_shows_its_steps(page):
    show(page, "nested", "2 objects")
    page.wait_for("findings", "person · ")
    page.wait_for("steps", "kind1 request")


def test_faults_are_shown(page):
    page.choose("classes")
    page.drop(PHOTO)
    page.run("$('task').value = 'detect'; $('task').dispatchEvent(new Event('change'))")
    page.wait_for("fault", "decoder")
    page.drop(b"no picture")
    page.wait_for("fault", "not a picture")
