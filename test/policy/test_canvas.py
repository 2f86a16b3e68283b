import platform
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from lerobot.policies.praxis.processor_praxis import PraxisTileViewsProcessorStep
from support.manifests import TILES, policy_settings

from praxis_ros.errors import PraxisError
from praxis_ros.policy.canvas import Canvas
from praxis_ros.policy.resize import Resizer, TilePlan, plan_axis
from praxis_ros.rigs import RIGS

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="PyTorch rounds ties differently on other processors"
)
PLAIN = {"antialias": False, "tile_height": 256}


@pytest.fixture(autouse=True)
def several_torch_threads():
    """Held to one thread, PyTorch resizes without antialiasing in another order."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def random_frames(size, count=2, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, *size, 3), dtype=np.uint8))


def lerobot_canvas(settings, frames):
    step = PraxisTileViewsProcessorStep(
        camera_keys=list(settings.views),
        tile_height=settings.tile_height,
        tile_width=settings.tile_width,
        antialias=settings.antialias,
        fit_rule=RIGS[settings.rig].embodiment,
    )
    views = [torch.from_numpy(frame).permute(2, 0, 1)[None] for frame in frames]
    tiles = step.observation(dict(zip(settings.views, views, strict=True)))
    canvas = torch.cat([tiles[view][0] for view in settings.views], dim=-1)
    return (canvas * 255).round().byte().permute(1, 2, 0).numpy()


def assert_same_as_lerobot(settings, frames):
    np.testing.assert_array_equal(
        Canvas(settings).compose(frames), lerobot_canvas(settings, frames), strict=True
    )


@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["antialiased", "plain"])
@pytest.mark.parametrize(
    "size",
    [(720, 1280), (1080, 1920), (480, 640), (192, 320), (180, 320), (234, 416), (468, 832)],
    ids=str,
)
def test_droid_canvas_has_lerobots_bytes(size, changes):
    assert_same_as_lerobot(policy_settings(**changes), random_frames(size))


@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["antialiased", "plain"])
def test_droid_canvas_has_lerobots_bytes_at_random_sizes(changes):
    sizes = np.random.default_rng(1).integers(8, 1100, (12, 2, 2))
    for seed, pair in enumerate(sizes):
        frames = [random_frames(size, 1, seed)[0] for size in pair]
        assert_same_as_lerobot(policy_settings(**changes), frames)


@pytest.mark.parametrize(
    ("rig", "size"),
    [
        ("yam", (1200, 1920)),
        ("yam", (600, 960)),
        ("yam", (260, 416)),
        ("yam", (480, 720)),
        ("so101", (480, 640)),
        ("so101", (768, 1024)),
        ("so101", (500, 700)),
    ],
)
def test_fitted_canvas_has_lerobots_bytes(rig, size):
    assert_same_as_lerobot(policy_settings(rig), random_frames(size, len(RIGS[rig].views)))


@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["antialiased", "plain"])
def test_real_frames_have_lerobots_bytes(data_dir, changes):
    videos = sorted((data_dir / "droid").rglob("*.mp4"))
    assert len(videos) == 5
    for video in videos:
        capture = cv2.VideoCapture(str(video))
        frames = [cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB) for _ in range(12)]
        assert_same_as_lerobot(policy_settings(**changes), frames[::11])


def test_an_image_that_is_all_ties_has_lerobots_bytes():
    stripes = np.zeros((468, 832, 3), np.uint8)
    stripes[:, ::2] = 255  # halving it gives 127.5 everywhere
    assert_same_as_lerobot(policy_settings(), [stripes, stripes // 3])


@pytest.mark.parametrize("rig", ["yam", "so101"])
def test_a_frame_that_lerobot_cannot_fit_is_cropped_to_the_native_aspect(rig):
    settings = policy_settings(rig)
    frames = random_frames((720, 1280), len(settings.views))
    margin = {"yam": 64, "so101": 160}[rig]
    cropped = [frame[:, margin:-margin] for frame in frames]
    np.testing.assert_array_equal(
        Canvas(settings).compose(frames), lerobot_canvas(settings, cropped)
    )


@pytest.mark.parametrize("rig", RIGS)
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1), (31, 17), (2160, 3840)], ids=str)
def test_any_frame_of_one_colour_gives_a_canvas_of_that_colour(rig, size):
    settings = policy_settings(rig)
    frame = np.empty((*size, 3), np.uint8)
    frame[:] = 255, 0, 77
    canvas = Canvas(settings).compose([frame] * len(settings.views))
    assert canvas.shape == (TILES[rig][0], 416 * len(settings.views), 3)
    assert (canvas == (255, 0, 77)).all()


@pytest.mark.parametrize("rig", RIGS)
def test_tiles_pass_through(rig):
    frames = random_frames(TILES[rig], len(RIGS[rig].views))
    np.testing.assert_array_equal(Canvas(policy_settings(rig)).compose(frames), np.hstack(frames))


def test_memory_layout_does_not_matter():
    bgra = np.random.default_rng(0).integers(0, 256, (360, 650, 4), dtype=np.uint8)
    view = bgra[:, :640, 2::-1]
    canvas = Canvas(policy_settings())
    strided, packed = canvas.tiles([view, view.copy()])
    np.testing.assert_array_equal(strided, packed)


def in_the_documented_order(frame, plan):
    def one_pass(image, plan):
        values, weights = image[plan.indices], plan.weights[..., None, None]
        total = values[:, 0] * weights[:, 0]
        for tap in range(1, weights.shape[1]):
            fused = (values[:, tap].astype(float) * weights[:, tap] + total).astype(np.float32)
            plain = total + values[:, tap] * weights[:, tap]
            total = np.where(plan.fused[:, tap, None, None], fused, plain)
        return total.swapaxes(0, 1)

    narrow = one_pass(frame.swapaxes(0, 1).astype(np.float32), plan.columns)
    return np.rint(one_pass(narrow, plan.rows)).swapaxes(0, 1)


@pytest.mark.parametrize("changes", [{}, PLAIN], ids=["antialiased", "plain"])
def test_the_plans_and_the_documented_order_give_the_canvas(changes):
    settings = policy_settings(**changes)
    canvas = Canvas(settings)
    for sizes in [(720, 1280), (192, 320)], [(settings.tile_height, 416), (480, 640)]:
        frames = [random_frames(size, 1)[0] for size in sizes]
        plans = canvas.tile_plans([frame.shape for frame in frames])
        for frame, plan, tile in zip(frames, plans, canvas.tiles(frames), strict=True):
            np.testing.assert_array_equal(in_the_documented_order(frame, plan), tile)


def test_any_plan_gives_the_bytes_of_the_documented_order():
    random = np.random.default_rng(2)

    def axis(antialias):
        source, target = (int(np.exp(random.uniform(0, top))) for top in (6.5, 5))
        margin, first = random.integers(0, 9), random.integers(0, target // 4 + 1)
        plan = plan_axis(source, target, antialias).window(margin, first, target - 2 * first)
        return source + 2 * margin, plan

    for number in range(150):
        (height, rows), (width, columns) = axis(number % 3 > 0), axis(number % 3 > 0)
        resizer = Resizer(TilePlan(rows, columns), ThreadPoolExecutor(3) if number % 2 else None)
        noise = random.integers(0, 256, (height, width, 3), np.uint8)
        for frame in (noise, noise | 254):  # the second is full of ties, where errors are largest
            tile = resizer(frame)
            np.testing.assert_array_equal(tile, in_the_documented_order(frame, resizer.plan))
            assert tile.flags.c_contiguous


@pytest.mark.parametrize(
    ("wrist", "message"),
    [
        ([], "one frame for each of exterior, wrist, but got 1"),
        ([None], "wrist frame is a NoneType"),
        ([np.zeros((8, 8, 3), np.float32)], "wrist frame is float32"),
        ([np.zeros((3, 8, 8), np.uint8)], r"shape \(3, 8, 8\)"),
        ([np.zeros((8, 8), np.uint8)], r"shape \(8, 8\)"),
        ([np.zeros((0, 8, 3), np.uint8)], r"shape \(0, 8, 3\)"),
        ([np.zeros((8, 9000, 3), np.uint8)], "9000x8 pixels, and the limit is 8192"),
    ],
)
def test_bad_frames_are_named(wrist, message):
    with pytest.raises(PraxisError, match=message):
        Canvas(policy_settings()).compose([np.zeros((8, 8, 3), np.uint8), *wrist])
