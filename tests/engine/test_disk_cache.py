"""The prefix cache on disk saves work after a restart, and no file in it can change a text."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import threading

import pytest
from support.adapters import write_adapter
from support.engines import engine_of, load, visible
from support.family_models import write_family
from support.gguf_models import write_gguf
from support.native import assert_same_bits, score, score_text, some_tokens
from support.tiny import write_model

from specrace import Engine, SamplingParams, SpecraceError
from specrace.backends.native import disk_cache
from specrace.backends.native.disk_cache import wait_for_writes
from specrace.backends.native.native_backend import NativeBackend
from specrace.engine.api import core_of

PARAMS = SamplingParams(seed=3, temperature=0.7, max_tokens=12, ignore_eos=True, logprobs=5)
LONG = {"max_position_embeddings": 4096}
PROMPT = some_tokens(300)
STORED = 288  # These are the whole pages of the prompt.


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return load(write_model(tmp_path_factory.mktemp("llama"), **LONG))


@pytest.fixture(scope="module", params=["granite", "qwen3_5", "lfm2", "gemma3", "gemma4_e", "gpt_oss"])
def model(request, tmp_path_factory):
    return load(write_family(tmp_path_factory.mktemp("model"), request.param, "BF16", **LONG))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "cache"


def num_reused(model, folder, prompt=PROMPT, **options):
    """Answer with a new engine, and check the text and its log-probabilities against those of a cold run."""
    done = engine_of(model, cache_dir=folder, **options).generate(prompt, PARAMS)
    wait_for_writes()
    assert visible(done) == visible(engine_of(model, reuse=False).generate(prompt, PARAMS))
    return done.stats.cached_tokens


def files_in(folder):
    return sorted(folder.glob("*.kv"))


def bytes_in(folder):
    return sum(file.stat().st_size for file in files_in(folder))


def test_a_prompt_is_computed_once(model, folder, caplog):
    assert num_reused(model, folder) == 0
    # A recurrent state is stored at the last page's end that lies 16 tokens or more before the prompt's end.
    expected = 256 if model.backend.cache_size.fixed else STORED
    assert num_reused(model, folder, lookup=True, tree="fanout:2x2") == expected
    assert not caplog.messages
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_restored_cache_gives_the_same_logits(model, folder):
    num_reused(model, folder)
    text = [*PROMPT, *some_tokens(40, seed=1)]
    restored, _ = core_of(engine_of(model, cache_dir=folder)).scheduler.prefix_cache.fork_for(text)
    length = len(restored.computed)
    assert length == (256 if model.backend.cache_size.fixed else STORED)
    assert_same_bits(score(model.backend, restored.cache, text[length:]), score_text(model.backend, text)[length:])


def test_another_question_reuses_the_system_prompt(model, folder):
    system = some_tokens(1000)
    num_reused(model, folder, [*system, *[70] * 60])
    assert 928 <= num_reused(model, folder, [*system, *[71] * 60]) <= 1000
    assert num_reused(model, folder, [72, *system]) == 0


def test_each_scope_has_files_of_its_own(model, folder):
    def num_cached(scope):
        core = core_of(engine_of(model, cache_dir=folder))
        request = core.make_request(PROMPT, PARAMS)
        request.scope = scope
        list(core.stream([request]))
        wait_for_writes()
        return request.stats.cached_tokens

    assert [num_cached(scope) > 0 for scope in ("one", "", "two\ud800", "one", "two\ud800")] == [0, 0, 0, 1, 1]


def test_a_chat_writes_only_what_is_new(model, folder, monkeypatch):
    engine, text = engine_of(model, cache_dir=folder), some_tokens(1500)
    text += engine.generate(text, PARAMS).token_ids
    wait_for_writes()
    written, write = [], disk_cache.CacheFolder.write
    monkeypatch.setattr(disk_cache.CacheFolder, "write", lambda *args: (written.append(args[1]), write(*args)))
    monkeypatch.setattr(disk_cache.CacheFolder, "read", None)  # The earlier turns are in memory.
    for turn in range(8):
        text += some_tokens(20, seed=turn)
        text += engine.generate(text, PARAMS).token_ids
    wait_for_writes()
    monkeypatch.undo()
    assert len(set(written)) == len(written) and min(map(disk_cache.end_of, written)) > 1450
    assert len(written) <= (20 if model.backend.cache_size.fixed else 50)
    assert num_reused(model, folder, text) > 1650


def overwrite(file, offset, data):
    content = bytearray(file.read_bytes())
    content[offset : offset + len(data)] = data
    file.write_bytes(content)


def replace_with(make):
    return lambda file, other: (file.unlink(), make(file, other))


FAULTS = {
    "empty": (lambda file, _: file.write_bytes(b""), "is not a cache file"),
    "text": (lambda file, _: file.write_text("Dear diary, " * 9), "is not a cache file"),
    "newer": (lambda file, _: overwrite(file, 8, b"\2"), "has version 2 of the format, not 1"),
    "truncated": (lambda file, _: os.truncate(file, file.stat().st_size - 1), "has the wrong size"),
    "huge": (lambda file, _: os.truncate(file, 2**33), "has the wrong size"),
    "one bit": (lambda file, _: overwrite(file, 99, bytes([file.read_bytes()[99] ^ 1])), "is damaged"),
    "another page": (lambda file, other: shutil.copy(other, file), "belongs to another model or text"),
    "open to all": (lambda file, _: file.chmod(0o666), "is not a private file"),
    "pipe": (replace_with(lambda file, _: os.mkfifo(file)), "is not a private file"),
    "link": (replace_with(lambda file, other: file.symlink_to(other)), "cannot be read"),
    "folder": (replace_with(lambda file, _: file.mkdir()), "cannot be read"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_is_skipped_with_one_notice(llama, folder, caplog, fault):
    num_reused(llama, folder)
    files, (spoil, notice) = files_in(folder), FAULTS[fault]
    for file in files[4:6]:
        spoil(file, files[0])
    assert num_reused(llama, folder) == 128
    assert [notice in message for message in caplog.messages] == [True]
    is_ours = fault not in ("pipe", "link", "folder")
    assert num_reused(llama, folder) == (STORED if is_ours else 128)


def test_the_loss_of_any_file_changes_no_text(model, folder):
    num_reused(model, folder, prompt := some_tokens(250))
    for file in files_in(folder)[-6:]:
        if file.exists():
            overwrite(file, 40, b"damage")
        num_reused(model, folder, prompt)


def test_another_users_files_are_neither_read_nor_removed(llama, folder, caplog, monkeypatch):
    num_reused(llama, folder)
    files, user = files_in(folder), os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)
    assert num_reused(llama, folder, cache_dir_gb=1e-9) == 0
    assert "is not a private file" in caplog.text and files_in(folder) == files


def test_weights_that_were_replaced_get_no_files_of_the_old_ones(tmp_path, folder, caplog):
    weights = write_model(tmp_path / "model", **LONG) / "model.safetensors"
    assert [num_reused(load(weights.parent), folder) for _ in range(2)] == [0, STORED]
    before = weights.stat()
    overwrite(weights, before.st_size // 2, bytes(64))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # Its size, inode and date are now as they were.
    assert num_reused(load(weights.parent), folder) == 0
    assert "are for other weights" in caplog.text


def test_weights_that_change_during_loading_are_not_cached(tmp_path, folder, caplog):
    weights = write_model(tmp_path / "model", **LONG) / "model.safetensors"
    engine = Engine(weights.parent, "none", threads=1, cache_dir=folder, progress=lambda *_: os.utime(weights, (1, 1)))
    engine.generate(PROMPT, PARAMS)
    wait_for_writes()
    assert "changed while it was loading" in caplog.text and not folder.exists()


def test_whatever_changes_the_bits_has_files_of_its_own(tmp_path, folder):
    base = write_model(tmp_path / "base", **LONG)
    phi = write_family(tmp_path / "phi", "phi3_longrope", original_max_position_embeddings=48)
    write_gguf(gguf := tmp_path / "model.gguf")
    choices = [
        {"model": base},
        {"model": base, "weights": "q8"},
        {"model": write_adapter(tmp_path / "adapter", base)},
        {"model": write_adapter(tmp_path / "stronger", base, lora_alpha=8)},
        {"model": gguf},
        {"model": phi},
        {"model": phi, "max_model_len": 48},  # This takes LongRoPE's short table.
    ]
    for expected in 0, 32:
        for choice in choices:
            engine = Engine(draft="none", threads=1, cache_dir=folder, **choice)
            assert engine.generate(PROMPT[:34], PARAMS).stats.cached_tokens == expected, choice


def test_other_arithmetic_has_files_of_its_own(tmp_path, folder, monkeypatch):
    model = write_model(tmp_path / "model", **LONG)
    for version, expected in (2, 0), (3, 0), (2, STORED):
        monkeypatch.setattr(NativeBackend, "arithmetic_version", version)
        assert num_reused(load(model), folder) == expected


def test_the_least_recently_used_text_goes_first_and_from_its_end(llama, folder):
    first, second, third = (some_tokens(300, seed=seed) for seed in range(3))
    num_reused(llama, folder, first)
    limit = {"cache_dir_gb": 2.5 * bytes_in(folder) / 1e9}
    others = [folder / "notes.kv.txt", folder / "specrace-notes", folder / "model.safetensors"]
    for file in others:
        file.write_bytes(bytes(10**6))
        os.utime(file, (1, 1))
    assert [num_reused(llama, folder, each, **limit) for each in (second, first, third)] == [0, STORED, 0]
    assert bytes_in(folder) <= limit["cache_dir_gb"] * 1e9 and all(file.exists() for file in others)
    assert [num_reused(llama, folder, each) for each in (first, third, second)] == [STORED, STORED, 128]


def test_the_start_of_a_text_that_is_too_long_is_stored(llama, folder, caplog):
    limit = 3.5 * 32 * llama.backend.cache_size.per_token / 1e9
    assert [num_reused(llama, folder, cache_dir_gb=limit) for _ in range(2)] == [0, 96]
    assert "raise --cache-dir-gb" in caplog.text and len(files_in(folder)) == 3


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_gives_one_notice_and_is_still_read(llama, folder, caplog, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    num_reused(llama, folder)
    files = set(folder.iterdir())
    monkeypatch.setattr(disk_cache.Path, "replace", refuse)
    assert num_reused(llama, folder, PROMPT * 2) == STORED
    assert [os.strerror(code) in message for message in caplog.messages] == [True]
    assert set(folder.iterdir()) == files


def test_a_slow_disk_delays_no_reply(llama, folder, monkeypatch):
    may_write, write = threading.Event(), disk_cache.CacheFolder.write
    monkeypatch.setattr(disk_cache.CacheFolder, "write", lambda *args: may_write.wait(60) and write(*args))
    engine = engine_of(llama, cache_dir=folder)
    for prompt in PROMPT, [*PROMPT[:100], *[7] * 99]:  # The second writes into a page that waits to be stored.
        engine.generate(prompt, PARAMS)
    assert not folder.exists()
    may_write.set()
    assert num_reused(llama, folder) == STORED


def test_processes_share_a_folder_and_finish_writing_before_they_exit(tmp_path, folder):
    model, text = write_family(tmp_path / "model", "qwen3_5", **LONG), "the same long text " * 40
    command = [sys.executable, "-m", "specrace", "generate", text, "--raw", "--model", model, "--draft", "none"]
    command += ["--threads", "1", "--max-tokens", "2", "--cache-dir", folder]
    processes = [subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) for _ in range(3)]
    assert [process.wait(60) for process in processes] == [0, 0, 0]
    assert num_reused(load(model), folder, text) == 736
    assert set(folder.iterdir()) == set(files_in(folder))


def test_what_a_killed_process_left_is_removed(llama, folder):
    folder.mkdir(parents=True)
    (folder / f".specrace-{'0' * 16}.tmp").write_bytes(b"half a page")
    num_reused(llama, folder)
    assert set(folder.iterdir()) == set(files_in(folder))


def test_a_prompt_that_was_dropped_halfway_is_stored_that_far(model, folder):
    core, prompt = core_of(engine_of(model, cache_dir=folder)), some_tokens(1000)
    core.add(group := [core.make_request(prompt, PARAMS)])
    for _ in range(2):
        core.advance(group)
    core.abort(group)
    assert num_reused(model, folder, prompt) == 480


def test_prompt_logprobs_are_never_read_from_the_disk(llama, folder):
    num_reused(llama, folder)
    done = engine_of(llama, cache_dir=folder).generate(PROMPT, SamplingParams(max_tokens=1, prompt_logprobs=True))
    assert (done.stats.cached_tokens, len(done.prompt_logprobs)) == (0, len(PROMPT) - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reuse": False}, "cache_dir .* left out when reuse is off"),
        ({"cache_dir_gb": 0}, "cache_dir_gb is 0"),
        ({"cache_dir": None, "cache_dir_gb": 1}, "left out when there is no cache folder"),
        *(({"cache_dir": each}, "the path of a folder") for each in ("", 5, "a\0b", __file__, f"{__file__}/cache")),
        ({"backend": "transformers"}, "cache_dir needs the native or the gpu back end"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, folder, options, message):
    if "backend" in options:
        pytest.importorskip("transformers")
    with pytest.raises(SpecraceError, match=message):
        Engine(write_model(tmp_path / "model"), "none", **{"cache_dir": folder} | options)
