"""A notebook's parameters, as papermill hands them over: unchecked, and often as text."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from dparl_kit.config import Config, require_one_of
from dparl_kit.errors import UserError

INJECTED = "# Parameters\n"  # how papermill begins the cell that it adds after the one tagged `parameters`
PATHS = ("data", "out", "weights", "export")


def check_parameters(cells: Sequence[str] | None = None) -> None:
    """Fail on a parameter that the notebook lacks, where papermill only warns. `cells` are those run so far."""
    if cells is None:
        from IPython import get_ipython

        shell = get_ipython()
        cells = shell.history_manager.input_hist_parsed if shell else []
    # The last cell is the one that calls this. Before it come the notebook's own values, and then papermill's.
    if len(cells) < 3 or not cells[-2].startswith(INJECTED):
        return
    defaults = _assignments(cells[-3])
    for name, value in _assignments(cells[-2]).items() if defaults else ():
        require_one_of("parameter", name, defaults)
        is_text = name in PATHS or isinstance(getattr(defaults[name], "value", None), str)
        if is_text and isinstance(value, ast.Constant) and type(value.value) in (int, float):
            raise UserError(
                f"{name} is text, but papermill read it as the number {value.value!r}. Pass it with -r, not -p."
            )


def configure(preset: str, settings: Mapping[str, Any] | str | None = None, **named: Any) -> Config:
    """The `Config` of a parameter cell: a preset, the parameters that are not `None`, and `settings` over both."""
    return Config.from_preset(preset, **named | as_dict(settings))


def as_list(value: Any) -> list[Any]:
    """A list from a list, one value, or text such as `[4, 8]` or `dparl,coda`. `None` gives an empty one."""
    if isinstance(value, str):
        return _parse(value if value.lstrip().startswith("[") else f"[{value}]", list, "[4, 8]")
    return [] if value is None else list(value) if isinstance(value, Iterable) else [value]


def as_dict(value: Any) -> dict[str, Any]:
    """A dict from a dict, or from text such as `{lr: 1e-3, shots: 4}`. `None` gives an empty one."""
    if value is None or isinstance(value, Mapping):
        return dict(value or {})
    text = str(value)
    parsed = _parse(text if text.lstrip().startswith("{") else f"{{{text}}}", dict, "{lr: 1e-3, shots: 4}")
    return {str(name): item for name, item in parsed.items()}


def as_bool(value: Any) -> bool:
    """`-p full false` arrives as the text "false", which Python counts as true."""
    text = str(value).lower()
    if text not in ("true", "yes", "1", "false", "no", "0"):
        raise UserError(f"Expected true or false, not {value!r}.")
    return text in ("true", "yes", "1")


def _parse(text: str, kind: type, example: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = None
    if not isinstance(value, kind):
        raise UserError(f"Cannot read {text!r} as a {kind.__name__}. Write it like {example}.")
    return value


def _assignments(cell: str) -> dict[str, ast.expr]:
    assignments = [statement for statement in ast.parse(cell).body if isinstance(statement, ast.Assign)]
    return {ast.unparse(assignment.targets[0]): assignment.value for assignment in assignments}
