"""What acts on the stage loop from outside: ways not to forget, `contrast`, and the steps that follow each stage."""

from dparl_kit.training.retention.blending import Blending
from dparl_kit.training.retention.contrast import contrasting
from dparl_kit.training.retention.distillation import Distillation
from dparl_kit.training.retention.finishing import Finishing
from dparl_kit.training.retention.hooks import RETENTIONS, Retention, register_retention
from dparl_kit.training.retention.replay import Replay

__all__ = [
    "RETENTIONS",
    "Blending",
    "Distillation",
    "Finishing",
    "Replay",
    "Retention",
    "contrasting",
    "register_retention",
]
