"""What is loaded is what the manifest names, whatever happens to the files."""

import numpy as np
import pytest
from support import manifests

from praxis_ros.bundle.reading import load_tensors, read_file, read_weights, stream_file
from praxis_ros.errors import PraxisError

WEIGHTS = "weights/all.safetensors"


@pytest.fixture
def bundle(tmp_path):
    return manifests.write_bundle(tmp_path / "bundle")


def overwrite(path, position, data):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(data)


def test_any_flipped_bit_is_refused_and_its_file_named(bundle):
    path, random = bundle.path / WEIGHTS, np.random.default_rng(0)
    good = path.read_bytes()
    for position in (0, len(good) - 1, *random.integers(len(good), size=20)):
        overwrite(path, position, bytes([good[position] ^ 1 << random.integers(8)]))
        with pytest.raises(PraxisError, match=f"{WEIGHTS} was edited or damaged"):
            read_weights(bundle, lambda name: load_tensors(bundle, name))
        overwrite(path, 0, good)
    assert read_file(bundle, WEIGHTS) == good


def test_loaded_weights_do_not_follow_their_file(bundle):
    weights = load_tensors(bundle, WEIGHTS)
    overwrite(bundle.path / WEIGHTS, 1000, bytes(1000))
    np.testing.assert_array_equal(weights["bias"], np.arange(1000))


def test_a_file_that_grew_is_not_read_past_its_size(bundle):
    size = bundle.manifest.files[WEIGHTS].size
    overwrite(bundle.path / WEIGHTS, size, bytes(500))
    pieces = list(stream_file(bundle, WEIGHTS, memoryview(bytearray(999))))
    assert sum(pieces[-1]) == size


def test_a_truncated_or_missing_file_is_refused(bundle):
    (bundle.path / WEIGHTS).write_bytes(b"")
    with pytest.raises(PraxisError, match="was edited or damaged"):
        load_tensors(bundle, WEIGHTS)
    (bundle.path / WEIGHTS).unlink()
    with pytest.raises(PraxisError, match=r"cannot read .* No such file"):
        load_tensors(bundle, WEIGHTS)
