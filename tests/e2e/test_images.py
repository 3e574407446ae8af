"""`image` and `pixels` inputs: decoding, resizing, normalising and batching, against Pillow."""

import io
import random as seeded
import struct
import zlib

import ml_dtypes
import numpy as np
import pytest
from PIL import Image, ImageOps

from support.client import OpdError, Result, encode
from support.daemon import Daemon
from support.graphs import assert_close, make_model, node, random, run_onnxruntime
from support.images import mirror, noise, pixels, save

FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "area": Image.Resampling.BOX,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
ANY_SIZE = ["N", "H", "W", 3]
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
NORMALIZE = "mean = 0.485, 0.456, 0.406\nstd = 0.229, 0.224, 0.225\n"
DTYPES = ["float32", "float16", "float64", ml_dtypes.bfloat16]
LIMIT = 1_000_000

CONVOLUTION = make_model(
    [node("Conv", "x w", "y", pads=[1, 1, 1, 1])],
    {"x": ["N", 3, 12, 16]},
    constants={"w": random(8, 3, 3, 3)},
)
MODELS = {
    "same": (mirror(ANY_SIZE), ""),
    "same_gray": (mirror(["N", "H", "W", 1]), ""),
    "same_bgr": (mirror(ANY_SIZE), "color = bgr\nbackground = 10, 20, 30"),
    "gray": (mirror(["N", 37, 45, 1]), ""),
    "large": (mirror(["N", 300, 400, 3]), "interpolation = bicubic"),
    "third": (mirror(["N", 201, 300, 3]), "antialias = no"),
    "crop": (mirror(["N", 32, 32, 3]), "resize = 37\nfit = crop"),
    "crop_floor": (mirror(["N", 32, 32, 3]), "resize = 37\nfit = crop\nalign = center_floor"),
    "letterbox": (mirror(["N", 40, 48, 3]), "fit = letterbox\npad = 114, 0, 255"),
    "corner": (mirror(["N", 40, 48, 3]), "fit = letterbox\nalign = top_left\npad = 114"),
    "shorter": (mirror(ANY_SIZE), "resize = 20\nfit = crop"),
    "multiple": (mirror(ANY_SIZE), "resize = 64\nfit = letterbox\nmultiple = 16"),
    "line": (mirror(["N", 8, "W", 3]), ""),
    "chw": (mirror([3, "H", "W"]), ""),
    "hwc": (mirror(["H", "W", 3]), ""),
    "nhw": (mirror(["N", 5, 7]), ""),
    "single": (mirror([1, 3, 6, 6]), ""),
    "int8": (mirror(["N", 3, "H", "W"], np.int8), "mean = 128"),
    "convolution": (CONVOLUTION, NORMALIZE),
    "pair": (
        make_model(
            [node("Sub", "a b", "d"), node("Mul", "d gain", "y")],
            {"a": ["N", 3, 6, 6], "b": ["N", 3, 6, 6], "gain": ["N", 1, 1, 1]},
        ),
        None,
    ),
    "plain": (mirror(["N", 3, 4, 4]), None),
    "flat": (
        make_model(
            [node("Reshape", "x shape", "y")],
            {"x": [1, 3, 2, 2]},
            constants={"shape": np.array([1, -1])},
        ),
        "",
    ),
    "lit": (
        make_model([node("NonZero", "x", "y")], {"x": [1, 3, 2, 2]}, {"y": (np.int64, [4, "M"])}),
        "",
    ),
}
for dtype in DTYPES:
    MODELS[np.dtype(dtype).name] = (mirror(["N", 3, "H", "W"], dtype), NORMALIZE)
for name in FILTERS:
    MODELS[name] = (mirror(["N", 37, 45, 3]), f"interpolation = {name}")
    MODELS[f"{name}_plain"] = (mirror(["N", 37, 45, 3]), f"interpolation = {name}\nantialias = no")


def files(names):
    found = {name: MODELS[name][0] for name in names}
    for name in names:
        if MODELS[name][1] is not None:
            found[f"{name}.ini"] = f"[input]\n{MODELS[name][1]}".encode()
    return found


@pytest.fixture(scope="module")
def daemon():
    models = files(MODELS) | {"pair.ini": b"[input a]\n[input b]\nscale = 1/510"}
    with Daemon(models, ["--max-image-pixels", LIMIT, "--threads", 2]) as daemon:
        yield daemon


def sample(daemon, model, value):
    value = {"image": value} if isinstance(value, bytes) else value
    return daemon.client.infer(model, {"x": value}).output[0]


def resized(array, size, filter="bilinear"):
    return np.asarray(Image.fromarray(array).resize(size, FILTERS[filter]))


def as_pillow_shows(file):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, color_type, rows, before=b"", interlace=0):
    header = struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, interlace)
    body = chunk(b"IHDR", header) + before + chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + body + chunk(b"IEND", b"")


def unfiltered(array):
    return b"".join(b"\0" + row.tobytes() for row in array)


def over(array, background):
    alpha = array[..., -1:] / 255
    return np.round(array[..., :-1] * alpha + np.array(background) * (1 - alpha))


SIZES = [(1, 1), (45, 37), (45, 90), (90, 37), (2, 300), (1100, 3), (641, 479)]
SIZES += [tuple(map(int, size)) for size in np.random.default_rng(0).integers(1, 200, (12, 2))]


@pytest.mark.parametrize("filter", FILTERS)
def test_antialiased_resizing_is_pillows(daemon, filter):
    for size in SIZES:
        array = noise(*size)
        expected = resized(array, (45, 37), filter)
        assert np.array_equal(sample(daemon, filter, pixels(array)), expected), size


def resample_plainly(array, axis, size, filter):
    """One axis without antialiasing, as OpenCV's manual defines it."""
    source, scale = array.shape[axis], array.shape[axis] / size
    weights = np.zeros((size, source))
    for i in range(size):
        center = (i + 0.5) * scale - 0.5
        near = np.arange(-3, 5) + int(np.floor(center))
        x = np.abs(near - center)
        if filter == "nearest":
            weights[i, min(int(i * (1 / (size / source))), source - 1)] = 1
        elif filter == "area":
            edges = np.clip(np.arange(source + 1), i * scale, (i + 1) * scale)
            weights[i] = np.diff(edges)
        else:
            cubic = np.where(x < 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x - 1) * (x - 2) ** 2)
            kernel = {
                "bilinear": np.maximum(1 - x, 0),
                "bicubic": cubic * (x < 2),
                "lanczos": np.sinc(x) * np.sinc(x / 4),
            }
            np.add.at(weights[i], np.clip(near, 0, source - 1), kernel[filter])
    weights /= weights.sum(1, keepdims=True)
    return np.moveaxis(np.tensordot(weights, array, (1, axis)), 0, axis)


@pytest.mark.parametrize("filter", FILTERS)
def test_resizing_without_antialiasing_is_opencvs(daemon, filter):
    for size in SIZES:
        array = noise(*size)
        expected = resample_plainly(resample_plainly(array, 0, 37, filter), 1, 45, filter)
        for view in (array, np.asfortranarray(array), array[::-1, ::-1].copy()[::-1, ::-1]):
            got = sample(daemon, f"{filter}_plain", pixels(view))
            assert np.abs(got - expected.clip(0, 255)).max() < 1.4, size


def test_resizing_needs_neither_avx2_nor_threads(daemon, serve):
    other = serve(files(["large"]), ["--threads", 1, "--cpu-mask", "avx2"])
    for size in [(1300, 700), (150, 100)]:
        expected = resized(noise(*size), (400, 300), "bicubic")
        assert np.array_equal(sample(daemon, "large", pixels(noise(*size))), expected)
        assert np.array_equal(sample(other, "large", pixels(noise(*size))), expected)


VIEWS = {
    "planar": lambda a: np.ascontiguousarray(a.transpose(2, 0, 1)).transpose(1, 2, 0),
    "fortran": np.asfortranarray,
    "mirrored": lambda a: a[::-1, ::-1],
    "channels reversed": lambda a: a[..., ::-1],
    "turned": np.rot90,
    "sparse": lambda a: a[3::2, 1::3],
    "of four channels": lambda a: np.dstack([a, a[..., :1]])[..., :3],
    "broadcast": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
}


@pytest.mark.parametrize("view", VIEWS)
def test_pixels_may_have_any_strides_and_either_colour_order(daemon, view):
    array = VIEWS[view](noise(131, 70))
    for color, rgb in [("rgb", array.copy()), ("bgr", array[..., ::-1].copy())]:
        value = pixels(array, color)
        gray = np.asarray(Image.fromarray(rgb).convert("L"))
        assert np.array_equal(sample(daemon, "bicubic", value), resized(rgb, (45, 37), "bicubic"))
        assert np.array_equal(sample(daemon, "same", value), rgb)
        assert np.array_equal(sample(daemon, "same_bgr", value), rgb[..., ::-1])
        assert np.array_equal(sample(daemon, "gray", value)[..., 0], resized(gray, (45, 37)))
        plain = sample(daemon, "bilinear_plain", value)
        assert np.array_equal(plain, sample(daemon, "bilinear_plain", pixels(rgb)))


def test_gray_pixels_fill_every_channel(daemon):
    gray = noise(50, 60, 1)
    expected = resized(gray.repeat(3, 2), (45, 37))
    assert np.array_equal(sample(daemon, "bilinear", pixels(gray, "gray")), expected)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("RGB", "JPEG", {"keep_rgb": True, "restart_marker_rows": 1}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "PNG", {}),
        ("L", "PNG", {}),
        ("1", "PNG", {}),
        ("P", "PNG", {}),
        ("P", "PNG", {"bits": 2}),
    ],
)
def test_files_are_read_as_pillow_shows_them(daemon, mode, format, options):
    picture = Image.frombytes("CMYK", (67, 41), noise(67, 41, 4).tobytes())
    file = save(
        picture if mode == "CMYK" else picture.convert("RGB").convert(mode), format, **options
    )
    expected = as_pillow_shows(file)
    assert np.array_equal(sample(daemon, "same", file), expected)
    gray = np.asarray(Image.fromarray(expected).convert("L"))
    assert np.array_equal(sample(daemon, "same_gray", file)[..., 0], gray)


def test_transparency_shows_the_background(daemon):
    rgba, gray = noise(9, 7, 4), noise(9, 7, 2)
    palette = noise(4, 1, 4)[0]
    indices = noise(9, 7, 1)[..., 0] % 4
    tables = chunk(b"PLTE", palette[:, :3].tobytes()) + chunk(b"tRNS", palette[:, 3].tobytes())
    keyed = np.dstack([indices, (indices != 2) * 255])
    for file, stored in [
        (save(rgba), rgba),
        (save(gray), gray),
        (png(9, 7, 8, 3, unfiltered(indices), tables), palette[indices]),
        (png(9, 7, 8, 0, unfiltered(indices), chunk(b"tRNS", b"\0\2")), keyed),
    ]:
        assert np.array_equal(sample(daemon, "same", file), over(stored, [255, 255, 255]))
        assert np.array_equal(
            sample(daemon, "same_bgr", file)[..., ::-1], over(stored, [30, 20, 10])
        )


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (2, 3), (6, 4)])
def test_sixteen_bits_are_scaled(daemon, color_type, channels):
    deep = np.random.default_rng(0).integers(0, 65536, (7, 9, channels)).astype(">u2")
    expected = np.round(deep / 257)
    expected = over(expected, 255) if channels == 4 else expected
    got = sample(daemon, "same", png(9, 7, 16, color_type, unfiltered(deep)))
    assert np.array_equal(got, np.broadcast_to(expected, got.shape))


def test_interlaced_png(daemon):
    array = noise(19, 13)
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2)]
    rows = b"".join(unfiltered(array[y::dy, x::dx]) for x, y, dx, dy in [*passes, (0, 1, 1, 2)])
    assert np.array_equal(sample(daemon, "same", png(19, 13, 8, 2, rows, interlace=1)), array)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("format", "order"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_exif_orientation_comes_before_regions(daemon, format, order, orientation):
    tiff = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x112, 3, 1, orientation, 0, 0)
    file = save(
        noise(150, 101), format, exif=b"Exif\0\0" + (b"II" if order == "<" else b"MM") + tiff
    )
    shown = as_pillow_shows(file)
    assert np.array_equal(sample(daemon, "same", file), shown)
    got = sample(daemon, "bicubic", {"image": file, "regions": [[3, 5, 97, 80]]})
    assert np.array_equal(got, resized(shown[5:85, 3:100], (45, 37), "bicubic"))


def tiff_with(tag, value, type=3, gap=0):
    """EXIF data with one entry, which lies `gap` bytes further on than it need."""
    start = b"II" + struct.pack("<HI", 42, 8 + gap) + bytes(gap)
    if type == 5:
        return start + struct.pack("<HHHIIIII", 1, tag, 5, 1, 26 + gap, 0, 2 * value, 2)
    return start + struct.pack("<HHHIII", 1, tag, type, 1, value, 0)


def some_exif(chance, gap=0):
    tag, type = chance.choice([0x112, 0x112, 0xEEEE]), chance.choice([3, 3, 4, 5, 8, 99])
    return tiff_with(tag, chance.randrange(10), type, gap)


def some_xmp(chance):
    forms = ['<a tiff:Orientation="%d"/>', "<tiff:Orientation>%d</", '<a exif:Orientation="%d"/>']
    return "".join(chance.choice(forms) % chance.randrange(10) for _ in range(2)).encode()


def text_chunk(chance, name, text):
    return chance.choice(
        [
            chunk(b"tEXt", name + b"\0" + text),
            chunk(b"zTXt", name + b"\0\0" + zlib.compress(text)),
            chunk(b"iTXt", name + b"\0\0\0en\0name\0" + text),
            chunk(b"iTXt", name + b"\0\1\0\0\0" + zlib.compress(text)),
        ]
    )


def some_chunks(chance):
    exif = b"Exif\0\0" * chance.randrange(2) + some_exif(chance)
    profile = f"\nexif\n{len(exif):8}\n{exif.hex(chr(10), 9)}\n".encode()
    chunks = [
        chunk(b"eXIf", exif),
        chunk(b"tEXt", b"exif\0" + some_exif(chance)),
        *(text_chunk(chance, b"Raw profile type exif", profile) for _ in range(2)),
        *(text_chunk(chance, b"XML:com.adobe.xmp", some_xmp(chance)) for _ in range(3)),
        text_chunk(chance, b"Comment", some_xmp(chance)),
    ]
    return b"".join(chance.sample(chunks, chance.randrange(3)))


def some_segments(chance):
    def app1(data):
        return b"\xff\xe1" + struct.pack(">H", len(data) + 2) + data

    exif = some_exif(chance, gap=40)
    segments = [
        app1(b"Exif\0\0" + some_exif(chance)),
        app1(b"Exif\0\0" + exif[:30]) + app1(b"Exif\0\0" + exif[30:]),
        *(app1(b"http://ns.adobe.com/xap/1.0/\0" + some_xmp(chance)) for _ in range(2)),
    ]
    return b"".join(chance.sample(segments, chance.randrange(1, 4)))


def test_orientation_is_found_wherever_pillow_finds_it(daemon):
    chance = seeded.Random(0)
    as_png, as_jpeg = save(noise(5, 3)), save(noise(5, 3), "JPEG")
    shown = set()
    for _ in range(300):
        before, after = some_chunks(chance), some_chunks(chance)
        for file in (
            as_png[:33] + before + as_png[33:-12] + after + as_png[-12:] + some_chunks(chance),
            as_jpeg[:2] + some_segments(chance) + as_jpeg[2:],
        ):
            expected = as_pillow_shows(file)
            assert np.array_equal(sample(daemon, "same", file), expected), file
            shown.add(expected.tobytes())
    assert len(shown) == 16


def test_compressed_metadata_is_bounded(daemon):
    text = chunk(b"zTXt", b"XML:com.adobe.xmp\0\0" + zlib.compress(bytes(20 << 20)))
    file = png(1, 1, 8, 0, b"\0\7", text)
    assert sample(daemon, "same_gray", file) == 7
    with pytest.raises(OpdError, match=r"too_large: .*compressed metadata"):
        sample(daemon, "same_gray", {"image": [file] * 17})


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 1, "subsampling": 0}]
)
def test_a_jpeg_needs_its_pixels_and_not_its_end(daemon, options):
    for seed in range(8):
        file = save(noise(24 + seed, 16), "JPEG", **options)
        for end in (b"", b"\xff", b"\0\0", b"\xff\xd8\xff\xe0 the next frame"):
            assert np.array_equal(sample(daemon, "same", file[:-2] + end), as_pillow_shows(file))
    markers = [i for i in range(2, len(file) - 2) if file[i] == 0xFF and file[i + 1]]
    for end in [*markers, *range(len(file) - 20, len(file) - 2)]:
        with pytest.raises(OpdError, match="cut off"):
            sample(daemon, "same", file[:end])


def test_a_png_needs_its_pixels_and_not_its_end(daemon):
    array = noise(90, 70, 4)
    file, expected = save(array), over(array, 255)

    def flipped(at):
        return file[:at] + bytes([file[at] ^ 1]) + file[at + 1 :]

    # The last 20 bytes are zlib's checksum, the chunk's checksum and IEND.
    whole = [file[:-n] for n in range(1, 20)] + [flipped(-n) for n in range(2, 17)]
    for odd in [*whole, file + b"trailer"]:
        assert np.array_equal(sample(daemon, "same", odd), expected)
    for damaged in (file[:-30], flipped(-18), flipped(-100), flipped(len(file) // 2)):
        with pytest.raises(OpdError, match=r"invalid_argument: .*PNG file"):
            sample(daemon, "same", damaged)
    padded = png(1, 1, 8, 0, b"\0\7" + noise(400, 400).tobytes())
    assert sample(daemon, "same_gray", padded) == 7


def test_the_largest_photographs_are_taken_while_memory_allows(serve):
    file = save(Image.new("L", (16384, 12288), 90), "JPEG")
    roomy = serve(files(["gray"]), ["--max-request-bytes", "256M"])
    assert (sample(roomy, "gray", file) == 90).all()
    frame = file.index(b"\xff\xc0")
    with pytest.raises(OpdError, match=r"too_large: .*takes 603979776 bytes"):
        sample(roomy, "gray", file[:frame] + b"\xff\xc2" + file[frame + 2 :])  # progressive


def test_what_viewers_forgive_is_read(daemon):
    file = save(noise(20, 10), "JPEG")
    tables = file.index(b"\xff\xdb")
    broken_exif = b"\xff\xe1\0\x10Exif\0\0II*\0\xff\xff\xff\x7f"
    for odd in [
        file + b"a motion photo's video",
        file[:tables] + b"\0\0stray\xff\xff" + file[tables:],
        file[:tables] + broken_exif + file[tables:],
    ]:
        assert np.array_equal(sample(daemon, "same", odd), as_pillow_shows(file))
    array = noise(9, 7)
    text = chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(20 << 20))) * 8
    assert np.array_equal(sample(daemon, "same", png(9, 7, 8, 2, unfiltered(array), text)), array)


@pytest.mark.parametrize(
    ("format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {})]
)
def test_a_file_that_is_cut_off_anywhere_is_refused(daemon, format, options):
    file = save(noise(24, 16), format, **options)
    ends = range(4, len(file) - 21, 7)
    requests = [encode("infer", model="gray", inputs={"x": {"image": file[:n]}}) for n in ends]
    for start in range(0, len(requests), 32):
        for reply in daemon.client.pipeline(requests[start : start + 32]):
            assert reply["error"]["code"] == "invalid_argument"
            assert f'input "x": the {format} file is cut off' in reply["error"]["message"]


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_files_never_cost_a_worker(daemon, format):
    exif = Image.Exif()
    exif[0x112] = 6
    file = np.frombuffer(save(noise(24, 16), format, exif=exif), np.uint8)
    generator = np.random.default_rng(0)
    for _ in range(300):
        damaged = file.copy()
        damaged[generator.integers(0, min(len(file), 700), 2)] = generator.integers(0, 256, 2)
        try:
            assert sample(daemon, "gray", damaged.tobytes()).shape == (37, 45, 1)
        except OpdError as error:
            assert error.code in ("invalid_argument", "too_large")
    assert daemon.client.call("stats")["workers"][0]["restarts"] == 0


def many_scans():
    """A progressive file's first scan may be repeated, since it sets the same coefficients."""
    file = save(noise(16, 16, 1), "JPEG", progressive=True)
    first = file.index(b"\xff\xda")
    scan = file[first : file.index(b"\xff\xc4", first)]
    return (
        file[:first]
        + scan[:9]
        + b"\0"
        + scan[10:]
        + (scan[:9] + b"\0" + scan[10:]) * 150
        + b"\xff\xd9"
    )


def lost_middle():
    file = save(noise(64, 64), "JPEG")
    return file[:1000] + file[-200:]


def empty_blocks():
    """A stream of pixels that goes on and on before it gives any."""
    return png(1, 1, 8, 0, b"")[:33] + chunk(b"IDAT", b"\x78\x01" + b"\0\0\0\xff\xff" * 60000)


SMALL = noise(8, 6)
REFUSALS = [
    ({"image": save(SMALL, "GIF")}, "invalid_argument: .*JPEG, PNG or WebP file, got a GIF"),
    ({"image": save(SMALL, "WEBP")[:-30]}, "the WebP file is cut off"),
    ({"image": save(np.zeros((1000, 1001), np.uint8), "WEBP")[:40]}, "too_large: .*1001x1000"),
    ({"image": save(SMALL, "TIFF")}, "got a TIFF file"),
    ({"image": b""}, "got an empty file"),
    ({"image": b"/9j/4AAQSkZJRg"}, "got base64 text"),
    ({"image": b"--boundary\r\n"}, "got a multipart form"),
    ({"image": "cat.jpg"}, "image: expected a bin"),
    ({"image": png(1001, 1000, 8, 0, b"")}, f"too_large: .*1001x1000 pixels; the limit is {LIMIT}"),
    ({"image": png(2**32 - 1, 2**32 - 1, 8, 0, b"")}, "too_large: .*--max-image-pixels"),
    ({"image": png(70000, 1, 8, 0, b"")}, "too_large: .*65535 a side"),
    ({"image": png(0, 1, 8, 0, b"")}, "gives no size"),
    ({"image": png(8, 6, 8, 2, bytes(30))}, "cannot decode the PNG file: Not enough image data"),
    ({"image": empty_blocks()}, "more data than pixels"),
    ({"image": [save(SMALL), b"GIF89a"]}, "file 1: expected a JPEG, PNG or WebP file"),
    ({"image": [save(SMALL), save(SMALL)[:-60]]}, "file 1: the PNG file is cut off"),
    ({"image": [save(SMALL), png(1001, 1000, 8, 0, b"")]}, "too_large: .*file 1: .*1001x1000"),
    ({"image": [png(1000, 1000, 8, 0, b"")] * 17}, "too_large: .*files have 17000000 pixels"),
    ({"image": [b""] * 1025}, "too_large: .*image has 1025 entries"),
    ({"image": [save(SMALL)] * 2, "regions": []}, "one picture, but the input holds 2"),
    ({"image": lost_middle()}, "cannot decode the JPEG file: Corrupt"),
    ({"image": many_scans()}, "too_large: .*limit of 100 scans"),
    ({"image": save(SMALL), "color": "rgb"}, '"color" does not go with "image"'),
    ({"image": save(SMALL), "dtype": "uint8"}, 'unknown key "dtype"'),
    (pixels(SMALL, None), 'color: expected "rgb" or "bgr" for 3 channels'),
    (pixels(SMALL[..., :1]), 'color: expected "gray" for 1 channel'),
    (pixels(SMALL.astype(np.float32)), "pixels: expected uint8, got float32"),
    (pixels(SMALL[:0]), "not empty"),
    ({"pixels": SMALL, "color": "rgb"}, r'send shape \[1,3,6,8\] with format "channels_last"'),
    (pixels(np.broadcast_to(SMALL[:1, :1], (1000, 1001, 3))), "too_large: .*1001x1000"),
    (pixels(SMALL, regions=[0, 0, 2, 2]), r"region 0: expected an array \[x,y,w,h\]"),
    (pixels(SMALL, regions=[[0, 0, 8, 6], [8, 0, 8, 6]]), "region 1: .*nothing of the 8x6 picture"),
    (pixels(SMALL, regions=[[-2, 0, 2, 2]]), r"\[-2,0,2,2\], which covers nothing"),
    (pixels(SMALL, regions=[[1, 1, 0, 2]]), r"\[1,1,0,2\], which covers nothing"),
    (pixels(SMALL, regions=[[4, 4, 2, -2]]), r"\[4,4,2,-2\], which covers nothing"),
    (pixels(SMALL, regions=[[0, 0, float("nan"), 2]]), "finite numbers of pixels"),
    (pixels(SMALL, regions=[[2**63 - 1] * 4]), "covers nothing"),
    (pixels(SMALL, regions=[[0, 0, 1, 1]] * 1025), "too_large: .*the limit is 1024"),
    (
        {"image": png(1000, 1000, 8, 0, b""), "regions": [[0, 0, 1000, 1000]] * 17},
        "too_large: .*17000000 pixels together; the limit is 16 times",
    ),
    (
        {"pixels": np.zeros((2, 1, 4, 4), np.uint8), "regions": [[0, 0, 1, 1]]},
        "regions needs one picture",
    ),
]


@pytest.mark.parametrize(("value", "message"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_bad_pictures_are_refused_with_the_cause(daemon, value, message):
    with pytest.raises(OpdError, match=message):
        sample(daemon, "bilinear", value)


def test_what_a_model_cannot_take_is_refused(daemon):
    two = [[0, 0, 4, 4], [0, 0, 8, 4]]
    with pytest.raises(OpdError, match=r"no preprocessing.*\[input\] section"):
        sample(daemon, "plain", save(SMALL))
    with pytest.raises(OpdError, match="regions 0 and 1 make samples of different sizes"):
        sample(daemon, "same", pixels(SMALL, regions=two))
    with pytest.raises(OpdError, match="no batch axis"):
        sample(daemon, "chw", pixels(SMALL, regions=two[:1] * 2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_level_is_normalised_in_the_models_dtype(daemon, dtype):
    levels = np.arange(256, dtype=np.uint8).reshape(8, 32, 1).repeat(3, 2)
    expected = ((levels * (1 / 255) - MEAN) / STD).astype(dtype).transpose(2, 0, 1)
    assert np.array_equal(sample(daemon, np.dtype(dtype).name, pixels(levels)), expected)


def test_layouts_follow_the_models_shape(daemon):
    array = noise(7, 5)
    planes = array.transpose(2, 0, 1)

    def infer(model):
        return daemon.client.infer(model, {"x": {"image": save(array)}}).output

    assert np.array_equal(infer("chw"), planes)
    assert np.array_equal(infer("hwc"), array)
    assert np.array_equal(infer("nhw")[0], np.asarray(Image.fromarray(array).convert("L")))
    assert np.array_equal(infer("int8")[0], planes.astype(int) - 128)


@pytest.mark.parametrize("size", [(100, 60), (60, 100), (107, 50), (105, 50), (20, 20), (9, 31)])
def test_crops_are_torchvisions_and_transformers(daemon, size):
    array = noise(*size)
    width, height = (side * 37 // min(size) for side in size)
    whole = resized(array, (width, height))
    for model, middle in [("crop", round), ("crop_floor", int)]:
        left, top = middle((width - 32) / 2), middle((height - 32) / 2)
        result = daemon.client.infer(model, {"x": pixels(array)})
        assert np.array_equal(result.output[0], whole[top : top + 32, left : left + 32])
        scale = [size[0] / width, size[1] / height]
        offset = [left * scale[0], top * scale[1]]
        assert result.info["transforms"] == [{"input": "x", "scale": scale, "offset": offset}]


@pytest.mark.parametrize("size", [(100, 60), (60, 100), (24, 20), (500, 1), (33, 77)])
@pytest.mark.parametrize("channels", [1, 3])
def test_letterboxes_keep_the_whole_picture(daemon, size, channels):
    array = noise(*size, channels)
    ratio = min(48 / size[0], 40 / size[1])
    width, height = (max(round(side * ratio), 1) for side in size)
    for model, pad, left, top in [
        ("letterbox", [114, 0, 255], (48 - width) // 2, (40 - height) // 2),
        ("corner", 114, 0, 0),
    ]:
        expected = np.full((40, 48, 3), pad)
        content = resized(array.repeat(3 // channels, 2), (width, height))
        expected[top : top + height, left : left + width] = content
        result = daemon.client.infer(model, {"x": {"image": save(array)}})
        assert np.array_equal(result.output[0], expected)
        (transform,) = result.info["transforms"]
        corners = np.array([[left, top], [left + width, top + height]])
        assert np.allclose(corners * transform["scale"] + transform["offset"], [[0, 0], size])


def test_free_sides_follow_the_picture(daemon):
    array = noise(100, 40)
    assert np.array_equal(sample(daemon, "shorter", pixels(array)), resized(array, (50, 20)))
    assert np.array_equal(sample(daemon, "line", pixels(array)), resized(array, (20, 8)))
    padded = np.pad(resized(array, (64, 26)), [(3, 3), (0, 0), (0, 0)])
    assert np.array_equal(sample(daemon, "multiple", pixels(array)), padded)


@pytest.mark.parametrize("model", ["single", "convolution"])
def test_each_region_is_a_sample(daemon, model):
    array = noise(90, 70)
    corners = np.random.default_rng(0).integers(0, 30, (40, 2))
    regions = [[x, y, 1 + y, 40.0 - x] for x, y in corners.tolist()]
    result = daemon.client.infer(model, {"x": {"image": save(array), "regions": regions}})
    assert len(result.output) == len(result.info["transforms"]) == 40
    for (x, y, w, h), got, back in zip(
        regions, result.output, result.info["transforms"], strict=True
    ):
        alone = sample(daemon, model, pixels(array[y : y + int(h), x : x + w]))
        assert_close(got, alone)
        assert back["offset"] == [x, y]
        assert np.allclose(np.multiply(back["scale"], got.shape[:0:-1]), [w, h])


def test_regions_are_clipped_and_rounded_as_pillow_crops(daemon):
    array = noise(20, 14)
    generator = np.random.default_rng(0)
    boxes = np.hstack([generator.integers(-16, 48, (200, 2)), generator.integers(22, 90, (200, 2))])
    for x, y, w, h in (boxes / 4).tolist():
        crop = Image.fromarray(array).crop((max(x, 0), max(y, 0), min(x + w, 20), min(y + h, 14)))
        assert np.array_equal(sample(daemon, "same", pixels(array, regions=[[x, y, w, h]])), crop)
    for box, (x, y) in [([3.6, 2.1, 0.2, 0.2], (3, 2)), ([19.9, -5, 9, 5.1], (19, 0))]:
        assert np.array_equal(sample(daemon, "same", pixels(array, regions=[box])), [[array[y, x]]])


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("convolution", (0, 8, 12, 16)),
        ("single", (0, 3, 6, 6)),
        ("flat", (0, 12)),
        ("lit", (0, 0)),
    ],
)
def test_no_regions_and_no_files_give_no_samples(daemon, model, shape):
    for value in ({"image": save(SMALL), "regions": []}, pixels(SMALL, regions=[]), {"image": []}):
        result = daemon.client.infer(model, {"x": value}, top_k={"y": 2}, profile=True)
        assert result.output.shape == shape
        assert (result.info["transforms"], result.info["batch"]) == ([], 0)
    reply = daemon.client.call("infer", model="flat", inputs={"x": value}, top_k=3)
    assert reply["classes"] == []


@pytest.mark.parametrize("model", ["single", "convolution"])
def test_each_file_is_a_sample(daemon, model):
    kinds = ["PNG", "JPEG"]
    photos = [save(noise(9 + i, 50 - i, 1 + i % 3 // 2 * 2), kinds[i % 2]) for i in range(40)]
    result = daemon.client.infer(model, {"x": {"image": photos}})
    for file, got, back in zip(photos, result.output, result.info["transforms"], strict=True):
        alone = daemon.client.infer(model, {"x": {"image": file}})
        assert_close(got, alone.output[0])
        assert [back] == alone.info["transforms"]
    with pytest.raises(OpdError, match="files 0 and 1 make samples of different sizes"):
        sample(daemon, "same", {"image": photos})


def prepared(array):
    return ((resized(array, (16, 12)) / 255 - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)


def test_pictures_and_tensors_share_batches_and_a_bad_file_fails_alone(daemon):
    arrays = [noise(20 + 9 * i, 90 - 5 * i) for i in range(12)]
    x = np.stack([prepared(array) for array in arrays])
    expected = run_onnxruntime(CONVOLUTION, {"x": x})["y"]
    kinds = [
        lambda i: {"image": save(arrays[i])},
        lambda i: pixels(arrays[i]),
        lambda i: x[i : i + 1],
    ]
    values = [kinds[i % 3](i) for i in range(12)]
    values[6] = {"image": values[6]["image"][:-100]}
    requests = [encode("infer", model="convolution", inputs={"x": value}) for value in values]
    busy = encode(
        "infer",
        model="large",
        inputs={"x": pixels(noise(500, 500), regions=[[0, 0, 500, 500]] * 8)},
    )
    for _ in range(50):
        replies = daemon.client.pipeline([busy, *requests])[1:]
        assert "cut off" in replies[6]["error"]["message"]
        for i in set(range(12)) - {6}:
            assert_close(Result(replies[i]).output[0], expected[i])
            assert ("transforms" in replies[i]["info"]) == (i % 3 != 2)
        if min(replies[i]["info"]["batch"] for i in (3, 4, 5, 7)) > 4:
            return
    pytest.fail("the requests never shared a batch")


def test_pictures_of_different_shapes_do_not_mix(daemon):
    arrays = [noise(4 + i % 2, 5, seed=i) for i in range(16)]
    requests = [encode("infer", model="same", inputs={"x": {"image": save(a)}}) for a in arrays]
    for array, reply in zip(arrays, daemon.client.pipeline(requests), strict=True):
        assert np.array_equal(Result(reply).output[0], array)


def test_pixels_may_hold_several_pictures(daemon):
    arrays = np.stack([noise(30, 20, seed=i) for i in range(3)])
    value = {"pixels": arrays.transpose(0, 3, 1, 2), "color": "rgb"}
    result = daemon.client.infer("convolution", {"x": value}, strict=True)
    x = np.stack([prepared(array) for array in arrays])
    assert_close(result.output, run_onnxruntime(CONVOLUTION, {"x": x})["y"])
    assert (result.format, result.info["conversions"]) == ("channels_last", 0)
    assert daemon.client.infer("convolution", {"x": {"image": save(SMALL)}}).format == "contiguous"
    plan = daemon.client.call("explain", model="convolution", inputs={"x": value})
    assert plan["conversions"] == 0


def test_several_inputs(daemon):
    a, b = noise(6, 6), noise(12, 6)
    inputs = {"b": pixels(b), "gain": np.full((1, 1, 1, 1), 2, np.float32), "a": {"image": save(a)}}
    result = daemon.client.infer("pair", inputs)
    expected = 2 * (a / 255 - resized(b, (6, 6)) / 510)
    assert_close(result.output[0], expected.transpose(2, 0, 1).astype(np.float32))
    assert [(t["input"], t["scale"]) for t in result.info["transforms"]] == [
        ("a", [1, 1]),
        ("b", [2, 1]),
    ]


def test_describe_tells_how_images_are_taken(daemon):
    assert daemon.client.call("describe", model="plain")["inputs"][0]["preprocess"] is None
    assert daemon.client.call("describe", model="crop")["inputs"][0]["preprocess"] == {
        "layout": "nhwc",
        "color": "rgb",
        "size": [32, 32],
        "resize": [37, 37],
        "max_side": None,
        "divisor": None,
        "fit": "crop",
        "align": "center",
        "multiple": 1,
        "interpolation": "bilinear",
        "antialias": True,
        "pad": [0, 0, 0],
        "background": [255, 255, 255],
        "scale": 1,
        "mean": [0, 0, 0],
        "std": [1, 1, 1],
        "max_pixels": LIMIT,
    }
    assert "takes images: crop to 37x37" in daemon.opctl("describe", "crop").stdout


def test_a_large_jpeg_is_the_same_from_two_threads(serve):
    daemon = serve({"m": mirror(["N", "H", "W", 3]), "m.ini": b"[input]"}, ["--threads", 2])

    def decoded(file):
        return daemon.client.infer("m", {"x": {"image": file}}).output[0]

    picture = Image.fromarray(noise(1001, 603))
    kinds = [("RGB", {"subsampling": sampling}) for sampling in range(3)]
    kinds += [("L", {}), ("CMYK", {}), ("RGB", {"restart_marker_blocks": 5, "quality": 10})]
    for mode, options in kinds:
        file = save(picture.convert(mode), "JPEG", **options)
        want = np.array(Image.open(io.BytesIO(file)).convert("RGB"))
        assert np.array_equal(decoded(file), want), (mode, options)
        for part in (0.3, 0.95):
            with pytest.raises(OpdError, match="cut off"):
                decoded(file[: int(len(file) * part)])


def test_a_jpeg_that_is_resized_as_it_is_decoded_gives_the_samples_of_its_pixels(daemon):
    models = [name for filter in FILTERS for name in (filter, f"{filter}_plain")]
    models += ["large", "third", "gray", "crop", "letterbox"]
    kinds = [("RGB", {}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {})]
    sizes = [(900, 603), (1001, 530), (150, 3600), (600, 901)]
    for size, (mode, options) in zip(sizes, kinds, strict=True):
        file = save(Image.fromarray(noise(*size)).convert(mode), "JPEG", quality=30, **options)
        shown = pixels(as_pillow_shows(file))
        for model in models:
            assert np.array_equal(sample(daemon, model, file), sample(daemon, model, shown)), model
        with pytest.raises(OpdError, match="cut off"):
            sample(daemon, "crop", file[: int(len(file) * 0.97)])  # in rows that it does not use


def test_a_whole_scale_takes_the_middle_pixels(daemon):
    array = noise(900, 603)
    assert np.array_equal(sample(daemon, "third", pixels(array)), array[1::3, 1::3])
