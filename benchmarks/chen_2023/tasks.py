"""The two tasks of Chen et al. 2023: their data, prompts and sampling settings."""

import argparse
import gzip
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from specrace import SpecraceError
from specrace.entrypoints.input_files.prompt_files import PromptFile
from specrace.utils.user_files import decode_text

WHERE_TO_GET_DATA = """\
data:
  XSum       Save the test split of huggingface.co/datasets/EdinburghNLP/xsum as JSON Lines, with its fields
             "document" and "summary". Rows with a ready "prompt" and a "reference" work too.
  HumanEval  Download data/HumanEval.jsonl.gz from github.com/openai/human-eval.
"""


class Problem(NamedTuple):
    prompt: str | list[dict[str, str]]
    row: Mapping[str, str]
    where: str


@dataclass(frozen=True)
class Setting:
    name: str
    task: str
    sampling: Mapping[str, Any]


_SUMMARY = {"max_tokens": 128, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_CODE = _SUMMARY | {"max_tokens": 512, "stop": ["\nclass ", "\ndef ", "\n#", "\nif ", "\nprint", "\nassert ", "\n```"]}
SUMMARIES_NUCLEUS = Setting("summaries, nucleus 0.8", "summaries", _SUMMARY | {"temperature": 1, "top_p": 0.8})
SUMMARIES_GREEDY = Setting("summaries, greedy", "summaries", _SUMMARY | {"temperature": 0})
CODE = Setting("HumanEval, nucleus 0.95, T 0.8", "humaneval", _CODE | {"temperature": 0.8, "top_p": 0.95})


def parser_for(description: str | None, num_samples: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog=WHERE_TO_GET_DATA, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--summaries", type=Path, metavar="FILE", help="articles with reference summaries")
    parser.add_argument("--humaneval", type=Path, metavar="FILE")
    parser.add_argument("--results", type=Path, metavar="FILE", required=True, help="a later run resumes from it")
    parser.add_argument("--samples", type=int, default=num_samples, help="per setting; problems are taken in rotation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rule", default="rejection")
    return parser


def run_script(main: Callable[[], None]) -> None:
    try:
        main()
    except (SpecraceError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped; the same command resumes")


def read_problems(args: argparse.Namespace) -> dict[str, list[Problem]]:
    if args.samples < 2:
        raise SpecraceError(f"--samples is {args.samples}; it takes at least 2 to give error bars")
    if args.draft.strip().lower() in ("none", "auto"):
        raise SpecraceError(f"--draft is {args.draft}; name the draft model")
    problems = {}
    if args.summaries:
        problems["summaries"] = [_article(row, where) for where, row in _rows(args.summaries)]
    if args.humaneval:
        problems["humaneval"] = [_function(row, where) for where, row in _rows(args.humaneval)]
    if not problems:
        raise SpecraceError("there is no data; give --summaries, --humaneval or both (--help says where to get them)")
    return problems


def _article(row: Any, where: str) -> Problem:
    if isinstance(row, dict) and "document" in row:
        row = _checked(row, where, "document", "summary")
        row = {"prompt": f"Summarize this article in one sentence.\n\n{row['document']}", "reference": row["summary"]}
    row = _checked(row, where, "prompt", "reference")
    return Problem([{"role": "user", "content": row["prompt"]}], row, where)


def _function(row: Any, where: str) -> Problem:
    row = _checked(row, where, "prompt", "test", "entry_point")
    # Tokenizers join a newline to the indentation after it, so a bare newline says that the function has ended.
    row["prompt"] = row["prompt"].rstrip()
    return Problem(row["prompt"], row, where)


def _checked(row: Any, where: str, *names: str) -> dict[str, str]:
    for name in names:
        if not isinstance(row, dict) or not isinstance(row.get(name), str):
            raise SpecraceError(f'{where} has no text in "{name}"; --help says what the file should hold')
    return {name: row[name] for name in names}


def _rows(path: Path) -> list[tuple[str, Any]]:
    try:
        data = path.read_bytes()
        text = decode_text(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data, str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise SpecraceError(f"cannot read {path} ({error}); --help says where to get the data") from None
    rows = [(f"{place} of {path}", row) for place, row in PromptFile(path, text).entries()]
    if not rows:
        raise SpecraceError(f"{path} is empty; --help says where to get the data")
    return rows
