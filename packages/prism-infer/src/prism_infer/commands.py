"""The parser of all three commands. It imports no torch, so that help and mistakes are answered at once."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser

from prism_infer.errors import PrismError

Command = Callable[[Sequence[str]], None]  # takes its arguments; its docstring's first line is its help


class Parser(ArgumentParser):
    """Flags are declared as `--max_steps`, and `--max-steps` is the same flag.

    A flag declared without a type is text, and stays as typed even if it reads as YAML.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(exit_on_error=False, **options)

    def read(self, arguments: Sequence[str], *, defaults: bool = True) -> dict[str, Any]:
        """The values by name. Without `defaults`, only those that were given."""
        end = arguments.index("--") if "--" in arguments else len(arguments)
        try:
            parsed = self.parse_args([*map(underscored, arguments[:end]), *arguments[end:]], defaults=defaults)
        except ArgumentError as error:
            raise PrismError(" ".join(str(error).split())[:400]) from None
        return dict(parsed.as_dict())


def underscored(word: str) -> str:
    """`--max-steps=a-b` as `--max_steps=a-b`. What follows a dot is the user's own key, and is left alone too."""
    name = word.partition("=")[0].partition(".")[0]
    if not name.startswith("--") or " " in name:  # argparse takes a word with a space for a value
        return word
    return "--" + name[2:].replace("-", "_") + word[len(name) :]


def dispatch(prog: str, about: str, commands: Mapping[str, Command], arguments: Sequence[str] | None) -> None:
    """Run the command that the first argument names. Without `arguments`, those of the process are read."""
    words = sys.argv[1:] if arguments is None else arguments
    parser = Parser(prog=prog, description=about)
    choices = parser.add_subcommands(dest="command")
    for name, command in commands.items():
        choices.add_subcommand(name, Parser(), help=(inspect.getdoc(command) or "").partition("\n")[0])
    commands[parser.read(words[:1] or ["--help"])["command"]](words[1:])


def take(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `values` that are fields of the dataclass `kind`."""
    return {item.name: values[item.name] for item in dataclasses.fields(kind) if item.name in values}


def given(values: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of `names` that were set, so that each default is written once, where it is used."""
    return {name: values[name] for name in names if values.get(name) is not None}
