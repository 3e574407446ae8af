"""DeepStack's API, and the routes that the page at / uses. tests/system/page has the browser."""

import base64
import gzip
import hashlib
import re
from contextlib import ExitStack

import numpy as np
import pytest

from support import web
from support.daemon import Daemon
from support.frigate import FORM_TYPE, form
from support.images import mirror, noise, save
from support.tasks import exported, one_box_detector, replay

DETECTION = "/v1/vision/detection"
PHOTO = save(noise(128, 128), "JPEG")
TOKEN = "a+token&of=twenty%characters"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def crowd():
    """Scores fall from 0.99 in steps of 0.02, and the best has a class without a label."""
    rows = [[i, 1.2, i + 10, 20.4, 0.99 - 0.02 * i, 1 if i else 9] for i in range(40)]
    metadata = exported("detect", (64, 64), end2end=True)
    return replay({"y": np.array([rows], np.float32)}, ["N", 3, 64, 64], metadata)


@pytest.fixture(scope="module")
def site():
    models = {"crowd": crowd(), "one": one_box_detector(), "same.ini": b"[input]"}
    models["same"] = mirror(["N", 3, 8, 8], np.float32)
    with Daemon(models, [*web.FLAGS, "--detector", "crowd"]) as daemon:
        yield web.Web(daemon)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """It has one detector, and so needs no --detector."""
    tokens = tmp_path_factory.mktemp("deepstack") / "tokens"
    tokens.write_text(TOKEN)
    flags = [*web.FLAGS, "--token-file", tokens, "--max-memory-bytes", "256M"]
    with Daemon({"one": one_box_detector()}, flags) as daemon:
        yield web.Web(daemon)


def post(site, path=DETECTION, headers=None, **fields):
    return site.post(path, form(fields), FORM_TYPE | (headers or {}))


def test_without_a_threshold_the_best_twenty_come_in_whole_pixels(site):
    answer = post(site, headers={"Accept-Encoding": "gzip"}, api_key="", image=PHOTO)
    assert int(answer.headers["Content-Length"]) == len(answer.body)
    assert (answer.json["success"], answer.json["count"]) == (True, 20)
    assert 0 <= answer.json["inferenceMs"] <= answer.json["processMs"] + 1
    first, second, *rest = answer.json["predictions"]
    assert (first["label"], len(rest)) == ("9", 18)
    corners = {"x_min": 2, "y_min": 2, "x_max": 22, "y_max": 41}
    assert second == {"label": "men's hat", "confidence": pytest.approx(0.97), **corners}


@pytest.mark.parametrize(
    ("text", "count"), [("0.4", 30), ("0,9", 5), ("0", 40), ("1", 0), ("", 20)]
)
def test_thresholds(site, text, count):
    assert len(post(site, image=PHOTO, min_confidence=text).json["predictions"]) == count


def test_custom_models(site):
    assert site.post("/v1/vision/custom/list").json["models"] == ["crowd", "one"]
    assert post(site, "/v1/vision/custom/one", image=PHOTO).json["predictions"][0]["x_max"] == 96


def test_a_form_as_other_libraries_write_it(site):
    body = b"".join(
        [
            b"a preamble\r\n--a;b \r\nContent-Type: image/jpeg\r\n",
            b'content-disposition:form-data; filename="x\\"; name=y"; NAME=image\r\n\r\n',
            PHOTO + b"--a;b",
            b"\r\n--a;b\r\n\r\nno headers\r\n--a;b--",
        ]
    )
    kind = {"Content-Type": 'Multipart/Form-Data; charset=utf-8; boundary="a;b"'}
    assert site.post(DETECTION, body, kind).json["count"] == 20


def test_errors_name_their_cause(site):
    many = {f"f{i}": "" for i in range(65)}
    for answer, status, text in [
        (post(site, note="hello"), 400, 'no file "image"'),
        (post(site, image=b"no picture"), 400, "JPEG"),
        (post(site, image=PHOTO, min_confidence="40"), 400, 'from 0 to 1, got "40"'),
        (post(site, image=PHOTO, min_confidence="nan"), 400, "min_confidence"),
        (post(site, **many), 400, "more than 64 fields"),
        (post(site, "/v1/vision/custom/absent", image=PHOTO), 404, "absent"),
        (post(site, "/v1/vision/custom/same", image=PHOTO), 400, "decoder"),
        (post(site, "/v1/vision/face", image=PHOTO), 404, "no route"),
        (post(site, headers={"Origin": "http://example.org"}, image=PHOTO), 403, "pages from"),
        (site.post(DETECTION, form({"image": PHOTO})[:-12], FORM_TYPE), 400, "ends before"),
        (site.post(DETECTION, b"", FORM_TYPE), 400, "ends before"),
        (site.post(DETECTION, PHOTO), 400, "multipart/form-data"),
        (site.get(DETECTION), 405, "takes POST"),
    ]:
        assert answer.refused(status, text) and answer.json["success"] is False


def test_two_detectors_need_a_choice(serve):
    site = web.Web(serve({"a": one_box_detector(), "b": one_box_detector()}, web.FLAGS))
    assert post(site, image=PHOTO).refused(404, "2 detectors; name one with --detector")


def test_the_key_is_a_token(guarded):
    assert post(guarded, api_key=TOKEN, image=PHOTO).json["count"] == 1
    assert post(guarded, image=PHOTO, api_key=TOKEN).json["count"] == 1
    assert post(guarded, headers=BEARER, api_key="", image=PHOTO).json["count"] == 1
    for key in ("", "wrong", TOKEN[:-1], TOKEN + "\0", TOKEN * 100):
        assert post(guarded, api_key=key, image=PHOTO).refused(401, "api_key is not")
        assert post(guarded, image=PHOTO, api_key=key).refused(401, "api_key is not")
    assert post(guarded, image=PHOTO).refused(401, "needs a token")
    assert post(guarded, "/v1/vision/custom/absent", image=PHOTO).refused(401, "needs a token")
    assert post(guarded, "/v2/models/one/detect", api_key=TOKEN).refused(401, "Bearer")
    packed = gzip.compress(form({"api_key": TOKEN, "image": PHOTO}))
    assert guarded.post(DETECTION, packed, FORM_TYPE | {"Content-Encoding": "gzip"}).status == 401
    assert guarded.post("/v1/vision/custom/list").status == 401
    encoded = b"a=b&api_key=a%2Btoken%26of%3Dtwenty%25characters"
    assert guarded.post("/v1/vision/custom/list", encoded).json["models"] == ["one"]
    for route in ("status/ping", "server/status/ping", "status/updateavailable"):
        assert guarded.get(f"/v1/{route}").json["success"] is True


def test_a_large_form_must_begin_with_its_key(guarded):
    large = PHOTO + bytes(8 << 20)
    assert post(guarded, image=large, api_key=TOKEN).refused(401, "must begin with its api_key")
    assert post(guarded, api_key=TOKEN, image=large).json["count"] == 1


def test_forms_that_have_shown_no_key_share_an_eighth_of_the_budget(serve, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN)
    flags = [*web.FLAGS, "--token-file", tmp_path / "tokens", "--max-memory-bytes", "8M"]
    guarded = web.Web(serve({"one": one_box_detector()}, flags))
    body = form({"image": bytes(400 << 10), "api_key": TOKEN})
    head = web.head("POST", DETECTION, FORM_TYPE | {"Content-Length": len(body)})
    with ExitStack() as stack:
        senders = [stack.enter_context(guarded.connect()) for _ in range(20)]
        for sender in senders:
            sender.sendall(head + body[:-20])
        assert post(guarded, api_key=TOKEN, image=PHOTO + bytes(1 << 20)).json["count"] == 1
        for sender in senders:
            sender.sendall(body[-20:])
        statuses = [web.read_answer(sender).status for sender in senders]
    assert statuses.count(503) >= 10 and set(statuses) <= {400, 503}


def test_the_page_is_open_and_its_policy_admits_only_itself(guarded):
    answer = guarded.get("/")
    policy = answer.headers["Content-Security-Policy"]
    assert answer.headers["Content-Type"] == "text/html; charset=utf-8"
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    for tag, text in re.findall(rb"<(script|style)[^>]*>(.*?)</\1>", answer.body, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text).digest())
        assert f"{tag.decode()}-src 'sha256-{digest.decode()}';" in policy
    assert guarded.get("/v2/models/one/describe").status == 401
    described = guarded.get("/v2/models/one/describe", BEARER).json
    assert (described["task"]["type"], described["labels"]["output0"][0]) == ("detect", "person")


def test_a_profile_comes_with_the_result(site):
    assert "info" not in site.post("/v2/models/one/detect", PHOTO).json
    answer = site.post("/v2/models/one/detect?profile=true", PHOTO).json
    assert answer["info"]["steps"][0]["time_us"] >= 0 and len(answer["detections"]) == 1
    answer = site.post("/v2/models/same/segment?profile=true", PHOTO).json
    assert base64.b64decode(answer["png"]) == site.post("/v2/models/same/segment", PHOTO).body
    assert "compute_us" in answer["info"]
