import random
import re
import sys

import cv2
import numpy as np
import pytest
from support.messages import compressed, image

from praxis_ros.errors import PraxisError
from praxis_ros.inputs import Inputs, decode_image, images
from praxis_ros.settings import make_settings

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
ALPHA = np.full((6, 10, 1), 9, np.uint8)
LAYOUTS = {
    "rgb8": RGB,
    "bgr8": RGB[..., ::-1],
    "rgba8": np.concatenate([RGB, ALPHA], axis=2),
    "bgra8": np.concatenate([RGB[..., ::-1], ALPHA], axis=2),
}
RED = np.full((16, 16, 3), (200, 30, 60), np.uint8)


def encode(suffix, rgb):
    return cv2.imencode(suffix, rgb[..., ::-1] if rgb.ndim == 3 else rgb)[1].tobytes()


@pytest.mark.parametrize("padding", [0, 1, 8])
@pytest.mark.parametrize("encoding", LAYOUTS)
def test_colour_layouts_give_the_same_pixels(encoding, padding):
    assert np.array_equal(decode_image(image(0, LAYOUTS[encoding].copy(), encoding, padding)), RGB)


def test_mono_becomes_grey():
    grey = RGB[..., :1].copy()
    assert np.array_equal(decode_image(image(0, grey, "mono8", 3)), grey.repeat(3, axis=2))


@pytest.mark.parametrize("encoding", ["yuyv", "yuv422_yuy2", "uyvy", "yuv422"])
def test_yuv_red_is_red(encoding):
    y, u, v = 81, 90, 240  # BT.601's red
    pair = [[y, u], [y, v]] if "yuy" in encoding else [[u, y], [v, y]]
    pixels = decode_image(image(0, np.array([pair * 2] * 3, np.uint8), encoding, 4))
    assert pixels.shape == (3, 4, 3) and np.abs(pixels - np.array([255, 0, 0])).max() <= 1


@pytest.mark.parametrize("source", ["", "rgb8; {} compressed bgr8", "bgra8; {} compressed bgr8"])
@pytest.mark.parametrize(("name", "error"), [("jpeg", 3), ("png", 0)])
def test_the_format_string_never_swaps_channels(name, error, source):
    message = compressed(0, encode(f".{name}", RED) + bytes(5), source.format(name) or name)
    assert np.abs(decode_image(message).astype(int) - RED).max() <= error


@pytest.mark.parametrize("channels", [slice(None), 0], ids=["colour", "grey"])
def test_a_jpeg_has_the_same_bytes_with_an_older_opencv(monkeypatch, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)[..., channels]
    message = compressed(0, encode(".jpg", pixels), "jpeg")
    expected = decode_image(message)
    monkeypatch.setattr(images, "READ_AS_RGB", None)
    np.testing.assert_array_equal(decode_image(message, strict=False), expected, strict=True)


def changed(message, **fields):
    vars(message).update(fields)
    return message


HUGE = bytearray(encode(".png", RED))
HUGE[16:24] = (30000).to_bytes(4) * 2


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (image(0, np.zeros((4, 4), np.uint16), "16UC1"), "depth image"),
        (image(0, np.zeros((4, 4), np.float32), "32FC1"), "depth image"),
        (compressed(0, b"", "16UC1; compressedDepth png"), "depth image"),
        (compressed(0, encode(".png", np.zeros((4, 4), np.uint16)), "png"), "depth image"),
        (image(0, RGB, "bayer_rggb16"), "not supported"),
        (changed(image(0, RGB), data=bytes(30)), "30 bytes"),
        (changed(image(0, RGB), step=29), "step of 29"),
        (changed(image(0, RGB), width=0), "0x6"),
        (compressed(0, encode(".jpg", RED)[:-9], "jpeg"), "not a whole JPEG"),
        (compressed(0, encode(".png", RED)[:-20], "png"), "not a whole JPEG or PNG"),
        (compressed(0, b"\0\0\0\1", "h264"), "h264"),
        (compressed(0, HUGE, "png"), "30000x30000"),
    ],
)
def test_an_unusable_image_is_refused_with_its_cause(message, words):
    with pytest.raises(PraxisError, match=words):
        decode_image(message)


@pytest.mark.parametrize("encoding", LAYOUTS)
def test_cv_bridge_gives_the_same_pixels(encoding):
    if (bridge := images.load_bridge()) is None:
        pytest.skip("cv_bridge is not installed, or was built for another NumPy")
    message = image(0, LAYOUTS[encoding].copy(), encoding)
    assert np.array_equal(images.decode_raw(message, bridge), images.decode_raw(message))


def test_a_cv_bridge_built_for_another_numpy_is_ignored(tmp_path, monkeypatch, capsys):
    (tmp_path / "cv_bridge.py").write_text(
        "import sys\nprint('compiled using NumPy 1.x', file=sys.stderr)\n"
        "raise AttributeError('_ARRAY_API not found')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cv_bridge", raising=False)
    assert images.load_bridge.__wrapped__() is None and not capsys.readouterr().err


@pytest.mark.parametrize("step", ["width", "padded", "both planes"])
@pytest.mark.parametrize(("encoding", "colour"), [("nv12", [90, 240]), ("nv21", [240, 90])])
def test_planar_red_is_red(encoding, colour, step):
    planes = np.array([[81] * 4] * 4 + [colour * 2] * 2, np.uint8)
    message = changed(image(0, planes, encoding, 4 * (step == "padded")), height=4)
    pixels = decode_image(changed(message, step=6) if step == "both planes" else message)
    assert pixels.shape == (4, 4, 3) and np.abs(pixels - np.array([255, 0, 0])).max() <= 1


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_a_bayer_mosaic_keeps_its_colour(pattern):
    cell = np.array([RED[0, 0, "rgb".index(colour)] for colour in pattern]).reshape(2, 2)
    assert np.array_equal(
        decode_image(image(0, np.tile(cell, (8, 8)), f"bayer_{pattern}8", 2)), RED
    )


@pytest.mark.parametrize("spare", [1, 30, 540])
def test_too_many_bytes_are_damage(spare):
    message = changed(image(0, RGB), data=RGB.tobytes() + bytes(spare))
    with pytest.raises(PraxisError, match=f"{180 + spare} bytes"):
        decode_image(message)
    assert np.array_equal(decode_image(message, strict=False), RGB)


@pytest.mark.parametrize("encoding", ["yuv422", "yuyv", "rgb8", "mono8", "nv12"])
@pytest.mark.parametrize("size", [None, 64 * 64 * 2])
def test_a_jpeg_labelled_as_raw_is_named(encoding, size):
    data = encode(".jpg", RED).ljust(size or 0, b"\0")
    with pytest.raises(PraxisError, match="holds a JPEG"):
        decode_image(changed(image(0, np.zeros((64, 64, 2), np.uint8), encoding), data=data))


JPEG_OPTIONS = {
    "baseline": [],
    "restarts": [cv2.IMWRITE_JPEG_RST_INTERVAL, 5],
    "progressive": [cv2.IMWRITE_JPEG_PROGRESSIVE, 1],
}


@pytest.fixture(params=JPEG_OPTIONS)
def real_jpeg(request, data_dir):
    frame = cv2.VideoCapture(str(data_dir / "droid/dreamzero/wrist_image_left.mp4")).read()[1]
    return cv2.imencode(".jpg", frame, JPEG_OPTIONS[request.param])[1].tobytes()


def test_a_jpeg_that_lost_a_usb_packet_or_more_is_refused(real_jpeg):
    dice = random.Random(0)
    for _ in range(200):
        length = dice.randrange(1024, len(real_jpeg) // 2)
        start = dice.randrange(700, len(real_jpeg) - length - 2)
        with pytest.raises(PraxisError):
            decode_image(compressed(0, real_jpeg[:start] + real_jpeg[start + length :], "jpeg"))


def test_a_whole_jpeg_with_stray_bytes_has_opencvs_pixels(real_jpeg):
    expected = cv2.imdecode(np.frombuffer(real_jpeg, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
    body, end = real_jpeg[:-2], real_jpeg[-2:]
    padded_intervals = re.sub(rb"(\xff[\xd0-\xd7])", b"\x55" * 9 + rb"\1", real_jpeg)
    for data in (
        *(real_jpeg + stray for stray in (b"", bytes(5000), b"\x12\xff\x34" * 99)),
        *(real_jpeg + stray for stray in (b"\xff\xda\0", real_jpeg[:3000], real_jpeg[3000:])),
        *(body + stray + end for stray in (b"\x55" * 20, bytes(3000))),
        padded_intervals,
    ):
        assert np.array_equal(decode_image(compressed(0, data, "jpeg")), expected)
    half = len(real_jpeg) // 2
    for data in (
        padded_intervals[:half] + padded_intervals[-half // 2 :],
        body[:half] + body[700:] + end,
    ):
        with pytest.raises(PraxisError):
            decode_image(compressed(0, data, "jpeg"))


def test_a_jpeg_with_zeros_for_a_lost_packet_is_refused(data_dir):
    frame = cv2.VideoCapture(str(data_dir / "droid/dreamzero/wrist_image_left.mp4")).read()[1]
    whole = encode(".jpg", frame)
    for start in range(700, len(whole) - 2000, 300):
        if whole[start + 512] != 0xFF:
            with pytest.raises(PraxisError, match="damaged"):
                data = whole[:start] + bytes(512) + whole[start + 512 :]
                decode_image(compressed(0, data, "jpeg"))


@pytest.mark.parametrize("optimise", [0, 1])
def test_a_flat_picture_is_not_taken_for_a_lost_packet(optimise):
    pixels = np.full((480, 640, 3), 128, np.uint8)
    pixels[-8:] = 255
    data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_OPTIMIZE, optimise])[1].tobytes()
    assert (bytes(64) in data) == optimise
    assert np.array_equal(decode_image(compressed(0, data, "jpeg")), pixels)


def test_a_png_may_have_any_bytes_after_its_end():
    assert np.array_equal(decode_image(compressed(0, encode(".png", RGB) + bytes(999), "")), RGB)


def test_no_damage_raises_anything_but_our_error():
    dice, outcomes = random.Random(0), set()
    files = [encode(suffix, np.tile(RGB, (4, 4, 1))) for suffix in (".jpg", ".png")]
    for _ in range(2000):
        data = bytearray(dice.choice(files))
        data[dice.randrange(len(data))] = dice.choice([0, 255, dice.randrange(256)])
        height, width, step = dice.randrange(5), dice.randrange(5), dice.randrange(13)
        size = dice.choice([height * step, height * step * 3 // 2, dice.randrange(30)])
        raw = image(0, RGB, dice.choice(list(images.ENCODINGS)))
        changed(raw, height=height, width=width, step=step, data=dice.randbytes(size))
        for message in (raw, compressed(0, data, "")):
            try:
                outcomes.add(decode_image(message).shape[2:])
            except PraxisError:
                outcomes.add(None)
    assert outcomes == {(3,), None}


def frames_with(values):
    topics = {f"cameras.{view}.topic": "stereo" for view in ("exterior", "wrist")}
    inputs = Inputs(make_settings(topics | {f"cameras.{k}": v for k, v in values.items()}))
    inputs.receive("/stereo", image(0, RGB), 0)
    return inputs.read(0)


@pytest.mark.parametrize("turns", range(4))
def test_two_views_crop_one_stereo_image_and_then_turn_it_clockwise(turns):
    values = {"exterior.crop": [0, 0, 5, 6], "wrist.crop": [5, 1, 5, 4], "wrist.rotate": 90 * turns}
    frames = frames_with(values).frames
    assert np.array_equal(frames["exterior"], RGB[:, :5])
    assert np.array_equal(frames["wrist"], np.rot90(RGB[1:5, 5:], -turns))


def test_a_wrong_crop_or_rotation_names_its_setting():
    fault = frames_with({"wrist.crop": [6, 0, 5, 6]}).problem
    assert "10x6, and the crop reaches to 11x6" in fault.message
    assert (fault.sources, fault.setting) == (("/stereo",), "cameras.wrist.crop")
    for crop in ([0, 0, 5], [-1, 0, 5, 5], [0, 0, 0, 5], [0, 0, 0.5, 1]):
        with pytest.raises(PraxisError, match=r"cameras\.wrist\.crop must be"):
            frames_with({"wrist.crop": crop})
    with pytest.raises(PraxisError, match=r"cameras\.wrist\.rotate must be 0, 90"):
        frames_with({"wrist.rotate": 45})
