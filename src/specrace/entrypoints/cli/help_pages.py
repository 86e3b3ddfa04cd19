"""How `--help` lists a command's flags: the common ones first, and none that the command would refuse."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from specrace.sampling.params import conversational_sampling

# These come first, in this order, in every command that has them.
_COMMON = ("model", "draft", "host", "port", "api_key", "system", "temperature", "max_tokens", "seed", "weights")
_FOR_ONE_REPLY = ("logprobs", "prompt_logprobs", "trace", "prediction")
# These share a group with flags that the command needs. They are still parsed, so that the error can say why.
_REFUSED_BY: dict[str, tuple[str, ...]] = dict.fromkeys(["chat", "analyze", "audit"], _FOR_ONE_REPLY)
_REFUSED_BY["bench"] = (*_FOR_ONE_REPLY, "cache_dir", "cache_dir_gb")
# The commands that measure fill in these flags themselves.
_OWN_DEFAULTS = {name: {"max_tokens": "128", "seed": "0"} for name in ("analyze", "audit", "bench")}
_OWN_DEFAULTS["bench"]["temperature"] = "0"
_CONVERSATIONAL = {name: f"the model's; {value} if it sets none" for name, value in conversational_sampling({}).items()}
_OWN_DEFAULTS |= dict.fromkeys(["run", "chat"], _CONVERSATIONAL)


class Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        for flag in _flags_without_types(self, ctx):
            flag.hidden = flag.name in _REFUSED_BY.get(self.name or "", ())
            flag.show_default = _OWN_DEFAULTS.get(self.name or "", {}).get(flag.name or "", flag.show_default)
            if flag.name in _COMMON and not (flag.rich_help_panel or "").startswith("Methods"):
                flag.rich_help_panel = None
        arguments = [each for each in self.params if isinstance(each, TyperArgument)]
        for argument in arguments:  # typer has no setting that hides an argument's Python type, such as <str>.
            argument.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
        flags = [each for each in self.params if isinstance(each, TyperOption)]
        self.params = [*arguments, *sorted(flags, key=lambda flag: (*_COMMON, flag.name).index(flag.name))]
        super().format_help(ctx, formatter)


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _flags_without_types(self, ctx)
        super().format_help(ctx, formatter)


def _flags_without_types(command: TyperCommand | TyperGroup, context: Any) -> list[TyperOption]:
    """Return the command's flags. typer would show a switch as taking a <bool>, unless its metavar is blank."""
    flags = [each for each in command.get_params(context) if isinstance(each, TyperOption)]
    for flag in flags:
        if flag.is_flag:
            flag.metavar = " "
    return flags
