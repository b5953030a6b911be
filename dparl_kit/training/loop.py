"""The stage loop. Every method goes through it, and it names none of them."""

from collections.abc import Iterable, Sequence
from functools import cache, partial

from torch import Tensor

from dparl_kit import rng
from dparl_kit.data.augment import AUGMENTS
from dparl_kit.model.network import Network
from dparl_kit.training.gradients import Gradients
from dparl_kit.training.guards import keeping_state
from dparl_kit.training.optimiser import Optimiser
from dparl_kit.training.recorder import Recorder
from dparl_kit.training.retention import RETENTIONS, Blending, Finishing, Retention, contrasting
from dparl_kit.training.stage import Stage


def learn_stages(network: Network, stages: Iterable[Stage], state: dict[str, Tensor], recorder: Recorder) -> None:
    """Learn from each stage's images alone. `state` is what the retention has kept from earlier stages."""
    config = network.config
    for stage in stages:
        recorder.begin_stage(network, stage)
        retention = RETENTIONS[config.choices.retention](config)
        retention.state = state or retention.state
        hooks = [Blending(config), retention, Finishing(config)]

        with rng.seeded("before a stage", config.seed, stage.number, device=network.device):
            for hook in hooks:
                hook.before_stage(network, stage)
            network.start_stage(stage.classes)  # a new stage token, and a prototype for each new class
            network.loss.before_stage(stage.labels, stage.present, cache(partial(stage.features, network)))

        if network.learns:
            with contrasting(network) as contrast:  # last, so that it also pairs up what a retention adds to a batch
                train_stage(network, stage, [*hooks, *contrast], recorder)

        with rng.seeded("after a stage", config.seed, stage.number, device=network.device), keeping_state(retention):
            network.loss.after_stage()
            for hook in hooks:
                hook.after_stage(network, stage)

        state = retention.state
        recorder.end_stage(network, stage, state)  # check, save, and score on classes that were never seen


def train_stage(network: Network, stage: Stage, hooks: Sequence[Retention], recorder: Recorder) -> None:
    config = network.config
    augment = AUGMENTS[config.augment]

    def objective(pixels: Tensor, embeddings: Tensor, labels: Tensor) -> list[Tensor | float]:
        penalties = [hook.penalty(network, pixels, embeddings, labels) for hook in hooks]
        return [network.loss(embeddings, labels), *penalties]

    optimiser = Optimiser(network, stage.steps)
    gradients = Gradients(network, objective, optimiser.scaler, recorder.group, terms=[network.loss, *hooks])
    network.train()
    for step, batch in enumerate(stage.batches()):
        with rng.seeded("a step", config.seed, stage.number, step, network.device):
            for hook in hooks:
                batch = hook.on_batch(batch)
            loss = gradients.compute(batch, augment(batch))
            lr = optimiser.step(step)
        recorder.end_step(network, batch, loss, lr)
    network.eval().zero_grad()
