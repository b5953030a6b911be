"""Open-world continual image retrieval: DPaRL and the systems it is compared with."""

from importlib import import_module
from typing import Any

from dparl_kit.config import METHODS, PRESETS, Config
from dparl_kit.errors import UserError

__version__ = "0.2.0"

# Imported on first use, so that `import dparl_kit` loads neither torch nor anything that a cluster may lack.
_HOMES = {
    "load_split": "data.split",
    "check_data": "data.check",
    "clear_cache": "data.cache",
    "PromptSource": "model.prompts",
    "register_prompts": "model.registry",
    "parameter_count": "model.size",
    "retrieval_metrics": "metrics.retrieval",
    "train": "loop.training",
    "learn": "loop.training",
    "find_run": "loop.training",
    "Run": "loop.run",
    "runs": "loop.run",
    "load": "loop.embedder",
    "sweep": "loop.sweep",
    "Gallery": "loop.gallery",
    "compatibility": "loop.compatibility",
    "reembedding_advice": "loop.compatibility",
    "finder": "views.finder",
    "example_shop": "views.finder_example",
    "plot_matches": "views.finder_plots",
    "plot_compatibility": "views.finder_plots",
    "export": "loop.export",
    "distance_histograms": "loop.separation",
    "show": "views.static",
    "save_figure": "views.static",
    "check_parameters": "views.parameters",
    "configure": "views.parameters",
    "as_list": "views.parameters",
    "as_dict": "views.parameters",
    "as_bool": "views.parameters",
    "plot_split": "views.plots",
    "plot_queue": "views.plots",
    "panel": "views.panel",
    "explore": "views.explorer",
    "plot_scores": "views.plots",
    "plot_histograms": "views.plots",
    "plot_samples": "views.pictures",
    "plot_neighbours": "views.pictures",
    "plot_method": "views.diagram",
    "train_live": "views.live",
    "describe_split": "views.findings",
    "describe_run": "views.findings",
    "describe_distances": "views.findings",
    "compare": "views.comparison",
    "tuning_table": "views.comparison",
    "cost_table": "views.comparison",
    "before_and_after": "views.comparison",
    "side_by_side": "views.comparison",
    "ablate": "views.ablations",
    "plot_study": "views.study_plots",
    "plot_stages": "views.study_plots",
    "save_table": "views.tables",
    "save_all": "views.files",
    "bench": "loop.bench",
    "speed_table": "views.speed",
    "describe_speed": "views.speed",
    "plot_speed": "views.speed_plot",
}
__all__ = ["METHODS", "PRESETS", "Config", "UserError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
