import pytest

from tests.promises.releases import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of each recorded release in turn."""
    return request.param
