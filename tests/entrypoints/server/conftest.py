import pytest
from support.serving import serving
from support.tiny import SMOL_135M, write_model

from specrace import Engine


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """A target and its draft. The context is so long that a reply which ignores EOS all but never ends."""
    root = tmp_path_factory.mktemp("served")
    return [write_model(root / str(blur), blur=blur, max_position_embeddings=500_000) for blur in (0, 0.1)]


@pytest.fixture(scope="package")
def flags(folders):
    return ["--model", folders[0], "--draft", folders[1], "--threads=1", "--device=cpu"]


@pytest.fixture(scope="package")
def server(flags):
    with serving(*flags, "--tree=dynamic:6") as server:
        yield server
        assert "Traceback" not in server.log and "failed" not in server.log


@pytest.fixture(scope="package")
def plain(folders):
    return Engine(folders[0], "none", threads=1, device="cpu")


@pytest.fixture(scope="package")
def smol():
    with serving("--model", SMOL_135M, "--weights=q8", "--device=cpu") as server:
        yield server
