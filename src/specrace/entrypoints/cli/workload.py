"""What `bench`, `analyze` and `audit` have in common: a set of prompts, its settings, and where the result goes."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Any

from specrace.analysis import BUILT_IN_PROMPTS, NamedPrompt
from specrace.entrypoints.cli import console, result_files
from specrace.entrypoints.cli.flags import Flag, Flags, last_file
from specrace.entrypoints.cli.request_options import PROMPT_FLAGS, PromptFormat, sampling_flags, sampling_params
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.utils.checks import Whole
from specrace.utils.user_files import to_strict_json

if TYPE_CHECKING:
    from specrace.tokenizer import Tokenizer

WORKLOAD_DEFAULTS = {"max_tokens": 128, "seed": 0}
WORKLOAD_FLAGS = [
    Flag("--prompts", "FILE", "JSON Lines, JSON, CSV, TSV, or a prompt a line.", unset="14 built in", pick=last_file),
    Flag("--limit", Whole(1), "Take only the first N prompts."),
    Flag("--per-category", Whole(1), "Take only the first N of a category."),
    *sampling_flags(),
    *PROMPT_FLAGS,
    Flag("--json as_json", None, "Print one JSON object instead of the summary."),
]
OUTPUT_FLAG = Flag("--output", "FILE", "Save that JSON object.")


class Workload:
    def __init__(self, flags: Flags) -> None:
        self._as_json, self._output = flags["as_json"], flags.get("output")
        in_use = {"--prompts": flags["prompts"], "--acceptance": flags.get("acceptance")}
        result_files.check("--output", self._output, result_files.JSON, result_files.JSON_LINES, in_use=in_use)
        self.format, self.params = PromptFormat(flags), sampling_params(flags)
        chosen = {name: flags[name] for name in ("prompts", "limit", "per_category")}
        self.prompts = _chosen_prompts(**chosen)
        template = {"messages": self.format.opening, "variables": self.format.variables}
        self.settings: dict[str, Any] = chosen | {"raw": self.format.raw, "template": template}  # A result has these.

    def prepare(self, tokenizer: "Tokenizer") -> None:
        """Check the template, and stop its clock, so that a prompt is the same each time that it is rendered."""
        self.format.check_against(tokenizer)
        started = datetime.now()
        tokenizer.use_clock(lambda: started)

    def publish(self, document: object, summary: str) -> None:
        """Save the result if there is an --output, and print it even if that fails."""
        text = to_strict_json(document) + "\n"
        try:
            if self._output is not None:
                result_files.save(self._output, text)
        finally:
            console.write(text if self._as_json else summary)


def _chosen_prompts(prompts: str | None, limit: int | None, per_category: int | None) -> list[NamedPrompt]:
    if prompts is None and console.input_is_waiting():
        console.say(f"The text on {console.STDIN} is not read; if it holds the prompts, add --prompts /dev/stdin")
    chosen, counts = [], Counter[str]()
    for prompt in read_prompts(BUILT_IN_PROMPTS if prompts is None else prompts):
        counts[prompt.category] += 1
        if per_category is None or counts[prompt.category] <= per_category:
            chosen.append(prompt)
    return chosen[:limit]
