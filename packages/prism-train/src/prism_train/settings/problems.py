"""Everything that is wrong with a recipe's settings, so that one launch shows it all."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from jsonargparse import get_loader
from pydantic import TypeAdapter, ValidationError

from prism_infer import PrismError
from prism_infer.internal import summary
from prism_train.settings.elsewhere import ADVICE

_VALUE_ADVICE = {
    "reward_weights": "give them by name, as {correct: 2, format: 1}",
    "loss_type": "bnpo is dapo here, since slices never change the gradient",
}


def unknown_names(given: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    for name in (name for name in map(str, given) if name not in known):
        near = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
        advice = ADVICE.get(name.lstrip("+")) or (f"did you mean {near[0]}?" if near else "see --help")
        yield f"{name} is no setting: {advice}"


def wrong_values(written: Mapping[str, Any], flagged: Mapping[str, str], kind: type) -> Iterator[str]:
    """Each value alone against its field in the dataclass `kind`, and then the sound ones together.

    Args:
        flagged: the text of each flag, which stands for itself if it can, and otherwise for what it is as YAML.
    """
    sound = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        readings = [written[name]] if written.get(name) is not None else []
        if name in flagged:
            readings = [flagged[name]]
            with suppress(Exception):
                readings.append(get_loader("yaml")(flagged[name]))
        problem = None
        for reading in readings:
            try:
                sound[name], problem = TypeAdapter(hint).validate_python(reading), None
                break
            except ValidationError as error:
                problem = f"{name}: {error.errors()[0]['msg']}, got {reading!r:.40}"
        if problem:
            yield problem + (f"; {_VALUE_ADVICE[name]}" if name in _VALUE_ADVICE else "")
    try:
        kind(**sound)
    except ValidationError as error:
        yield from (summary(error) for item in error.errors()[:1] if item["type"] != "missing")


def refuse(problems: Collection[str]) -> None:
    if len(problems) > 1:
        listed = "".join(f"\n- {problem}" for problem in problems)
        raise PrismError(
            f"the recipe has {len(problems)} problems; docs/porting.md maps TRL's and verl's settings.{listed}"
        )
    for problem in problems:
        raise PrismError(problem)
