"""Drafting from the user's files, and saying where a copied span lies in them."""

import dataclasses
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.engines import visible
from support.serving import serving
from support.tiny import LETTERS

from specrace import Engine, SamplingParams, SpecraceError
from specrace.config import EngineConfig
from specrace.engine.api import engine_over
from specrace.engine.core import EngineCore
from specrace.speculation.drafters import corpus
from specrace.speculation.drafters.corpus import CorpusIndex, list_files
from specrace.speculation.speculative_config import LoadedModels
from specrace.tokenizer import Tokenizer

PROSE = (
    "Le café près de l'église était fermé, alors nous sommes allés à la bibliothèque.\n"
    "    Là, une vieille dame lisait des poèmes à des élèves très sages.\n"
    "\n"
    "    Après la fête, chacun est rentré à pied, malgré la fraîcheur de la soirée.\n"
)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def trained_tokenizer(kind):
    """Its tokens are pieces of words. With bytes, some are parts of characters."""
    backend, pieces = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    backend.pre_tokenizer = pieces.ByteLevel(add_prefix_space=False) if kind == "bytes" else pieces.Metaspace()
    backend.decoder = tokenizers.decoders.ByteLevel() if kind == "bytes" else tokenizers.decoders.Metaspace()
    backend.train_from_iterator([PROSE], tokenizers.trainers.BpeTrainer(vocab_size=80, show_progress=False))
    Path("tokenizer").mkdir()
    backend.save("tokenizer/tokenizer.json")
    return Tokenizer(Path("tokenizer"), kind)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_copied_passage_is_guessed_and_cited_by_file_and_line(table_model, kind):
    write({"notes/a.txt": "nothing\nto see\n", "notes/deep/b.txt": "Title\n\n" + PROSE})
    tokenizer = trained_tokenizer(kind)
    script = [*tokenizer.encode(PROSE), *[0] * 20]
    model = table_model(lambda text: 30.0 * (np.arange(80) == script[len(text)]))
    models = LoadedModels(dataclasses.replace(model, tokenizer=tokenizer), corpora=(CorpusIndex("notes"),))
    engine = engine_over(EngineCore(models, EngineConfig(tree="chain:9")))
    chunks = list(engine.stream(script[:6], SamplingParams(temperature=0, max_tokens=len(script) - 26)))
    assert chunks[-1].completion.stats.tokens_per_call > 9
    line, cited = 3, set()
    for chunk in chunks:
        assert chunk.source in (None, "corpus", f"notes/deep/b.txt:{line}")
        cited.add(chunk.source)
        line += tokenizer.token_text(chunk.token_id).count("\n")
    assert cited >= {f"notes/deep/b.txt:{line}" for line in (3, 4, 6)}


def test_the_commoner_continuation_comes_first_and_a_longer_match_beats_it(table_model):
    def first_guess(prompt):
        ids = [LETTERS.index(letter) + 1 for letter in prompt]
        target = table_model(lambda text: 30.0 * (np.arange(64) == LETTERS.index(" ") + 1))
        core = EngineCore(LoadedModels(target, corpora=(CorpusIndex("a.txt"),)), EngineConfig(tree="batch:2"))
        done = engine_over(core).generate(ids, SamplingParams(temperature=0, max_tokens=3, trace=True))
        return "".join(LETTERS[token - 1] for token in done.trace[0].tokens[1:])

    write({"a.txt": "1 the cat a\n2 the cat b\n3 the cat b\n4 the cat b\nonce upon a time there was 5 the cat c\n"})
    assert first_guess("X the cat")[0] == "b"
    assert first_guess("once upon a time there was 5 the cat") == "c"


@pytest.mark.parametrize(
    ("draft", "rule"),
    [("corpus:c++/a.txt", "race"), ("Corpus:c++", "block"), ("lookup+corpus:c+++corpus:b.txt+self", "race")],
)
def test_the_text_is_plain_decodings(folders, draft, rule):
    params = SamplingParams(temperature=0.8 * (rule == "race"), seed=1, max_tokens=80, logit_bias={0: -100})
    plain = Engine(folders["target"], "none", threads=1).generate("hello", params)
    write({"c++/a.txt": f"hello{plain.text[:40]}?{plain.text[41:]}", "b.txt": PROSE})
    done = Engine(folders["target"], draft, rule=rule, tree="chain:5", threads=1).generate("hello", params)
    assert visible(done) == visible(plain) and done.stats.tokens_per_call > 3


@pytest.mark.parametrize("seed", range(5))
def test_matches_and_lines_agree_with_a_search(seed, monkeypatch):
    monkeypatch.setattr(corpus, "_BLOCK_BYTES", 64)
    rng = random.Random(seed)
    texts = {f"d/{name}": "".join(rng.choices("ab\n", k=rng.randrange(1, 400))) for name in "xyz"}
    write(texts)
    index, context = CorpusIndex("d"), "".join(rng.choices("ab\n", k=12))
    expected, position = {}, 0
    for name, text in texts.items():
        for end in range(len(text) + 1):
            length = max(size for size in range(13) if text[:end].endswith(context[12 - size :]))
            expected[position + end] = length, f"{name}:{1 + text[:end].count(chr(10))}", text[end : end + 5].encode()
        position += len(text) + 1
    found = index.occurrences(context.encode(), 8)
    assert [each.length for each in found] == sorted((each[0] for each in expected.values()), reverse=True)[:8]
    for length, position in found:
        assert (length, index.place(position), index.continuation(position, 5)) == expected[position]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_is_read_as_people_save_it(encoding, line_end):
    write({"a.txt": PROSE.replace("\n", line_end).encode(encoding)})
    assert CorpusIndex("a.txt").continuation(0, 999).decode() == PROSE


def test_a_repository_is_read_as_git_lists_it():
    ignores = {".gitignore": "*.log\r\n/top.txt\r\nbuild/\r\n[z-a]\r\n", "src/.gitignore": "!keep.log\nlocal*\n"}
    names = "top.txt a.log a.py local.py build/a.py src/top.txt src/keep.log src/b.log src/local.py src/build/a mine"
    subprocess.run(["git", "init", "-q"], check=True)
    write(ignores | {".git/info/exclude": "mine\n"} | dict.fromkeys(names.split(), "text"))
    by_git = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True).split()
    write({".env": "secret"})
    Path("link").symlink_to("a.py")
    os.mkfifo("pipe")
    expected = ["a.py", "local.py", "src/keep.log", "src/top.txt"]
    assert list(map(str, list_files("."))) == [name for name in by_git if ".gitignore" not in name] == expected
    assert list(map(str, list_files("src"))) == expected[2:]
    assert list_files("build") == [Path("build/a.py")]  # It was asked for by name.


def test_binary_files_are_skipped_and_do_not_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(corpus, "MAX_BYTES", 1000)
    write({"d/a.bin": random.Random(0).randbytes(5000), "d/b.txt": PROSE, "d/empty": ""})
    assert len(CorpusIndex("d")) == len(PROSE.encode()) + 1
    write({"d/c.txt": (PROSE * 4).encode("utf-16")})
    with pytest.raises(SpecraceError, match=r"more than 0\.001 MB of text"):
        CorpusIndex("d")


def test_too_large_a_corpus_is_refused_without_reading_it(monkeypatch):
    write({"big.txt": PROSE * 100})
    os.truncate("big.txt", corpus.MAX_BYTES + 1)
    monkeypatch.setattr(corpus, "read_blocks", pytest.fail)
    with pytest.raises(SpecraceError, match="more than 500 MB of text"):
        CorpusIndex("big.txt")


@pytest.mark.parametrize(
    ("path", "cause"), [("", "neither a file nor"), ("missing", "neither a file nor"), ("a.bin", "has no text")]
)
def test_a_bad_corpus_is_refused_before_the_target_loads(folders, path, cause):
    write({"a.bin": bytes(100)})
    with pytest.raises(SpecraceError, match=cause):
        Engine(folders["target"], f"corpus:{path}", progress=pytest.fail)


def test_a_server_keeps_the_paths_to_itself(folders):
    plain = Engine(folders["target"], "none", threads=1)
    text = plain.generate("hello", SamplingParams(temperature=0, max_tokens=60, logit_bias={0: -100})).text
    write({"private/secret.txt": "hello" + text})
    body = {"prompt": "hello", "temperature": 0, "max_tokens": 60, "logit_bias": {"0": -100}, "logprobs": 1}
    flags = "--draft", f"corpus:{Path.cwd()}/private", "--tree=chain:4", "--threads=1"
    with serving("--model", folders["target"], *flags) as server:
        bodies = [
            body | more
            for more in ({"trace": True}, {"stream": True}, {"prediction": {"type": "content", "content": "a"}})
        ]
        replies = [server.call("/v1/completions", each)[1] for each in bodies]
        replies += [server.call(path)[1] for path in ("/v1/models", "/metrics", "/health", "/openapi.json")]
        assert server.metric("rounds_accepted_total") > 80
    assert '"source":"corpus"' in replies[0] and '"drafter":"a corpus"' in replies[3]
    assert not any("private" in reply or "secret.txt" in reply for reply in replies)
