"""Which files a name stands for. The hub's side of this is in checkpoints/test_hub.py."""

import pytest
from support.gguf_models import write_gguf
from support.native import assert_same_bits, load, score_text

from specrace import SpecraceError
from specrace.checkpoints import Checkpoint, is_gguf, model_files
from specrace.checkpoints.resolve import gguf_files

PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
FILES = ["m-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf", "m.q4_k.gguf", "m-bf16.gguf", "m-f16.gguf", "mmproj-f16.gguf", *PARTS]
FILES += ["a-Q2_K.gguf", "b-Q2_K.gguf", "m-Q6_K-v2.gguf", "m-Q5_0-00002-of-00002.gguf"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "models" / "Q8_0").mkdir(parents=True)
    for file in FILES:
        (tmp_path / "models" / file).touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path / "models"


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("models:q4_k_m", ["m-Q4_K_M.gguf"]),
        ("models:Q4_K", ["m.q4_k.gguf"]),
        ("models:F16", ["m-f16.gguf"]),
        ("models:Q6_K", ["m-Q6_K-v2.gguf"]),
        ("models:b-Q2_K.gguf", ["b-Q2_K.gguf"]),
        ("models:Q8_0", PARTS),
        ("models:m-Q8_0-00002-of-00002.gguf", PARTS),
        (f"models/{PARTS[1]}", PARTS),
    ],
)
def test_a_name_picks_its_files(folder, name, files):
    assert is_gguf(name)
    assert gguf_files(name).paths == [folder / file for file in files]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("models", "only GGUF weights; name one of .*Q6_K, BF16, F16, .* as in models:Q4_K_M"),
        ("models:Q3_K_S", "no GGUF file for Q3_K_S; name one of Q8_0, .*Q4_K_M"),
        ("models:Q2_K", "several GGUF files for Q2_K; name one of a-Q2_K.gguf, b-Q2_K.gguf"),
        ("models:Q5_0", "lacks m-Q5_0-00001-of-00002.gguf"),
        ("models/m-Q5_0-00002-of-00002.gguf", "cannot read .*m-Q5_0-00001-of-00002.gguf"),
        ("models/gone.gguf", "there is no file models/gone.gguf; .* owner/model:Q4_K_M"),
        ("./gone:Q4_K_M", r"there is no folder \./gone"),
    ],
)
def test_a_name_that_picks_none_says_what_there_is(name, cause):
    with pytest.raises(SpecraceError, match=cause):
        (Checkpoint.open if name == "models" else load)(name)  # A model would get its folder's default file.


@pytest.mark.parametrize(
    ("files", "default"),
    [
        (["m-Q8_0.gguf", "m-Q4_K_S.gguf", "m-q4_k_m.gguf", "m-UD-Q4_K_XL.gguf"], "m-q4_k_m.gguf"),
        (["m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m-Q4_K_M-imat.gguf", "mtp-m-Q4_K_M.gguf"], "m-Q4_K_M.gguf"),
        (["m-UD-IQ2_XXS.gguf", "m-UD-Q4_K_XL.gguf", "m-Q4_0.gguf", "m-BF16.gguf"], "m-UD-Q4_K_XL.gguf"),
        (["gpt-oss-20b-mxfp4.gguf", "gpt-oss-20b-F16.gguf", "eagle3-gpt-oss-Q4_K_M.gguf"], "gpt-oss-20b-mxfp4.gguf"),
        (["m-Q4_0_4_4.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf", "m-f16.gguf"], "m-Q8_0.gguf"),
        (["model.gguf", "mmproj-Q8_0.gguf", "config.json", "pytorch_model.bin"], "model.gguf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_with_only_gguf_files_means_the_one_nearest_to_q4_k_m(tmp_path, files, default):
    (place := tmp_path / "place").mkdir()
    for file in files:
        (place / file).touch()
    assert model_files(place) == model_files("place") == [place / default]


@pytest.mark.parametrize("files", [["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "a-Q8_0.gguf"], ["a.gguf", "b.gguf"]], ids=str)
def test_a_folder_with_two_models_has_no_default(tmp_path, files):
    (place := tmp_path / "place").mkdir()
    for file in files:
        (place / file).touch()
    with pytest.raises(SpecraceError, match=f"several GGUF models.* name one of {files[0]}, .*{files[1]}"):
        model_files(place)


def test_what_is_on_disk_outweighs_the_form_of_a_name(folder):
    (folder / "run:1").mkdir()
    (folder / "notes.txt").write_text("notes")
    write_gguf(folder / "sha256-0a1b")
    assert is_gguf(folder / "sha256-0a1b")
    assert not any(map(is_gguf, ["models/run:1", "models/notes.txt", "models", "owner/model-GGUF", "", "a\0b"]))


def test_a_split_model_equals_the_whole(tmp_path):
    write_gguf(tmp_path / "whole.gguf")
    write_gguf(tmp_path / "split-F32.gguf", writer={"split_max_tensors": 8})
    found = score_text(load(tmp_path / "split-F32-00001-of-00003.gguf"), [1, 2, 3])
    assert_same_bits(found, score_text(load(tmp_path / "whole.gguf"), [1, 2, 3]))
