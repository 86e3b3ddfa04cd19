"""The options of the commands that run a set of prompts."""

from dataclasses import dataclass
from typing import Annotated

import typer

from specrace import analysis
from specrace.analysis import NamedPrompt
from specrace.entrypoints.cli.option_groups import switch
from specrace.entrypoints.cli.template_options import Message, TemplateOptions
from specrace.entrypoints.input_files.prompt_files import read_prompts
from specrace.utils.checks import check_int

_PROMPTS_HELP = "JSON Lines, JSON, CSV, TSV, or a prompt a line. Unset, 14 built in."


@dataclass(frozen=True, kw_only=True)
class PromptSet:
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help=_PROMPTS_HELP)] = None
    limit: Annotated[int | None, typer.Option(metavar="N", help="Take only the first N prompts.")] = None
    raw: Annotated[bool, switch("--raw", "Continue each prompt as it is, with no chat template.")] = False

    def read(self, template: TemplateOptions) -> list[NamedPrompt]:
        if self.raw:
            template.check_unused()
        if self.limit is not None:
            check_int("--limit", self.limit, 1)
        return read_prompts(analysis.BUILT_IN_PROMPTS if self.prompts is None else self.prompts)[: self.limit]

    def as_prompt(self, opening: list[Message], text: str) -> str | list[Message]:
        return text if self.raw else [*opening, {"role": "user", "content": text}]
