import itertools

import pytest
from support.replay import ChecksumPolicy, praxis, small_bundle

import praxis_ros


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    """A bundle that `ChecksumPolicy` plays."""
    monkeypatch.setattr(praxis_ros, "Policy", ChecksumPolicy)
    return small_bundle(tmp_path / "bundle")


@pytest.fixture
def replay(tmp_path, bundle):
    """Runs `praxis replay` with that bundle, and returns the output folder."""
    numbers = itertools.count()

    def run(bag, *options, status=0):
        output = tmp_path / f"output-{next(numbers)}"
        assert (
            praxis("replay", bag, "--bundle", bundle.path, "--output", output, *options) == status
        )
        assert output.exists() == (status != 2)
        return output

    return run
