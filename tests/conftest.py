import dataclasses
import signal

import pytest
from support.engines import load
from support.tables import TableBackend
from support.tiny import write_model


@pytest.fixture(scope="session", autouse=True)
def own_assets(tmp_path_factory):
    """Converted pickles stay out of the user's cache, and the user's settings out of our servers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_other_apps():
    """The models that the developer has in Ollama and LM Studio stay out of every listing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("OLLAMA_MODELS", raising=False)
        for name, nowhere in {"_OLLAMA_FOLDERS": (), "_LM_STUDIO_HOMES": (), "_LM_STUDIO_POINTER": ""}.items():
            patch.setattr(f"specrace.checkpoints.other_apps.{name}", nowhere)
        yield


@pytest.fixture(autouse=True)
def _heeding_ctrl_c():
    """A shell starts background jobs with Ctrl-C ignored, and our processes would inherit that."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {
        "target": write_model(root / "target"),
        "good": write_model(root / "good", blur=0.08),
        "bad": write_model(root / "bad", seed=9, hidden_size=32, num_hidden_layers=1),
    }


@pytest.fixture(scope="session")
def target(folders):
    return load(folders["target"])


@pytest.fixture(scope="session")
def good(folders):
    return load(folders["good"], "q8")


@pytest.fixture(scope="session")
def table_model(target):
    """Makes a model from a function that gives logits. It has the tiny tokenizer and no EOS."""

    def make(logits_after, **options):
        return dataclasses.replace(target, backend=TableBackend(logits_after, **options), eos_token_ids=frozenset())

    return make
