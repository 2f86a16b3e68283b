import pytest


@pytest.fixture(autouse=True)
def seeded():
    import torch  # not at the top: `colcon test` loads this file on a robot too

    torch.manual_seed(0)
