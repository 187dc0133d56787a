import pytest

pytest_plugins = ["output_fixtures", "run_fixtures"]


@pytest.fixture(scope="session", autouse=True)
def row_cache(tmp_path_factory):
    """Keeps decoded images and features out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NUCFL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    from tiny_backbones import timm_resnet

    return timm_resnet(tmp_path_factory.mktemp("backbones") / "resnet")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    from tiny_backbones import bert

    return bert(tmp_path_factory.mktemp("backbones") / "bert")
