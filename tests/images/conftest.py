import functools

import pytest

from tests.support import diffusion


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """Gives a family's folder, by its name."""
    return functools.cache(
        lambda name: diffusion.save(tmp_path_factory.mktemp(name), getattr(diffusion, name))
    )
