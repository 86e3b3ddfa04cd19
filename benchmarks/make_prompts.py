"""Builds the prompts of docs/performance.md from Spec-Bench's and HumanEval's public files.

    python benchmarks/make_prompts.py question.jsonl HumanEval.jsonl.gz FOLDER

The first is data/spec_bench/question.jsonl of github.com/hemingkx/Spec-Bench, and the second is in data/ of
github.com/openai/human-eval. FOLDER gets two files:

  prompts.jsonl  280 prompts that take seven categories in rotation, so that any first 7n are balanced
  long.jsonl     one prompt of about 7,700 tokens, made of news articles
"""

import argparse
import gzip
import json
import sys
import zlib
from pathlib import Path

from specrace import SpecraceError
from specrace.entrypoints.input_files.prompt_files import PromptFile, read_prompts
from specrace.utils.user_files import decode_text

PER_CATEGORY = 40
# Spec-Bench numbers each of its six categories from one of these ids, and has 80 questions in each.
FIRST_IDS = {"chat": 81, "translation": 161, "summarization": 241, "qa": 321, "math_reasoning": 401, "rag": 481}
LONG_CHARACTERS = 34_400

Prompt = dict[str, int | str]


def read_questions(path: Path) -> dict[str, str]:
    return {str(each.id): each.text for each in read_prompts(path)}


def read_functions(path: Path) -> list[str]:
    data = path.read_bytes()
    text = decode_text(gzip.decompress(data) if path.suffix == ".gz" else data, str(path))
    rows = [row for _, row in PromptFile(path, text).entries()]
    if len(rows) < 2 * PER_CATEGORY or not all(isinstance(row, dict) and "prompt" in row for row in rows):
        raise SpecraceError(f"{path} is not HumanEval, which has 164 problems with a prompt each")
    return [str(row["prompt"]).lstrip("\n") for row in rows if isinstance(row, dict)]


def balanced(questions: dict[str, str], functions: list[str]) -> list[Prompt]:
    """Take every second question and problem."""
    prompts: list[Prompt] = []
    for index in range(PER_CATEGORY):
        for category, first_id in FIRST_IDS.items():
            # The chat questions come in runs of ten on one topic, so a longer stride mixes the topics.
            number = first_id + (14 if category == "chat" else 2) * index % 80
            if str(number) not in questions:
                raise SpecraceError(f"there is no question {number}; give Spec-Bench's whole question.jsonl first")
            prompts.append({"id": number, "category": category, "prompt": questions[str(number)]})
        request = f"Complete this Python function.\n\n```python\n{functions[2 * index + 1]}```"
        prompts.append({"id": 1001 + 2 * index, "category": "code", "prompt": request})
    return prompts


def long_prompt(prompts: list[Prompt]) -> Prompt:
    articles = (
        str(each["prompt"]).removeprefix("Summarize: ") for each in prompts if each["category"] == "summarization"
    )
    text = "\n\n".join(articles)[:LONG_CHARACTERS]
    return {"id": 1, "category": "long", "prompt": f"{text}\n\nDescribe each of these stories in detail."}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "spec_bench", "humaneval", "folder":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    try:
        prompts = balanced(read_questions(args.spec_bench), read_functions(args.humaneval))
        args.folder.mkdir(parents=True, exist_ok=True)
        for name, rows in ("prompts.jsonl", prompts), ("long.jsonl", [long_prompt(prompts)]):
            (args.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    except (SpecraceError, OSError, EOFError, zlib.error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
