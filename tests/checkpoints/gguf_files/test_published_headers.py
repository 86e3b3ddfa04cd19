"""Each published file loads with its model's settings and its drafter, or is refused with its true cause."""

import tomllib
from pathlib import Path

import pytest
from support.engines import native_loader
from support.published_headers import pairs, write_header

from specrace import SpecraceError
from specrace.checkpoints.layout import Folder
from specrace.models.spec import AttentionSpec
from specrace.speculation.defaults import default_drafts

ROWS = tomllib.loads(Path(__file__).with_name("published_headers.toml").read_text())
USUAL = {"layers": "F", "window": None, "local_theta": None, "stretch": 1, "cap": 0, "experts": None}


def rope_base(attention):
    """No scaling changes the ratio of the two fastest frequencies."""
    frequencies = attention.rope.frequencies
    return (frequencies[0] / frequencies[1]) ** len(frequencies)


def settings_of(info):
    """Layers are full (F), sliding (S) or recurrent (R), and `stretch` is what the slowest frequency is divided by."""
    mixers, moe = [layer.mixer for layer in info.spec.layers], info.spec.layers[-1].moe
    kinds = "".join(
        "FS"[each.window < info.spec.max_positions] if isinstance(each, AttentionSpec) else "R" for each in mixers
    )
    full, sliding = mixers[kinds.index("F")], mixers[kinds.index("S")] if "S" in kinds else None
    frequencies = full.rope.frequencies
    return {
        "family": info.model_type,
        "layers": kinds,
        "window": sliding and sliding.window,
        "theta": rope_base(full),
        "local_theta": sliding and rope_base(sliding),
        "stretch": rope_base(full) ** (1 / len(frequencies) - 1) / frequencies[-1],
        "scalar": full.scale**-2,
        "cap": info.spec.logit_cap,
        "experts": moe and f"{moe[1]} of {moe[0]} x {moe[2]}",
    }


@pytest.mark.parametrize("name", ROWS)
def test_a_published_header(tmp_path, monkeypatch, name):
    monkeypatch.setattr(Folder, "size", lambda *_: 2**40)  # The file ends where its weights would start.
    row = ROWS[name]
    file = tmp_path / ("sha256-0123" if row["converter"] == "Ollama" else name.replace(":", "/"))
    file.parent.mkdir(parents=True, exist_ok=True)
    write_header(file, ROWS, row)
    if "refused" in row:
        with pytest.raises(SpecraceError, match=row["refused"]):
            native_loader(file)
        return
    info = native_loader(file).info
    expected, num_layers = USUAL | pairs(row["expected"]), len(info.spec.layers)
    expected["layers"] = (expected["layers"] * num_layers)[:num_layers]  # The table gives one period.
    assert settings_of(info) == pytest.approx(expected)
    assert info.tokenizer.has_chat_template == (pairs(row["tokenizer"])["template"] or row["converter"] == "Ollama")
    assert str([*default_drafts(info), "lookup"][0]) == row["drafter"]
