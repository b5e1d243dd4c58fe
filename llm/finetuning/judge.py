"""Running a task's examples through a model on a mesh. Every host holds all of them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from llm import sharding
from llm.errors import UserError
from llm.finetuning.batches import buckets
from llm.finetuning.examples import Examples
from llm.finetuning.objective import FineTune
from llm.finetuning.tasks import Encoded, Task
from llm.finetuning.tasks.base import Prediction
from llm.inference.placing import make_engine
from llm.inference.sampling import Sampling
from llm.types import Batch, Params

Progress = Callable[[int, int], None]
_LENGTH_PENALTY = 0.6  # Vaswani et al. 2017, and T5 after them


@dataclasses.dataclass(frozen=True, eq=False)
class Judge:
    task: Task
    objective: FineTune
    mesh: Mesh
    progress: Progress = lambda done, total: None

    @functools.cached_property
    def _step(self) -> Callable[..., Any]:
        return jax.jit(self.objective.judge, out_shardings=NamedSharding(self.mesh, PartitionSpec()))

    def read(self, params: Params, batch: Batch) -> tuple[float, np.ndarray | None]:
        """The task's loss, and a head's logits for each row."""
        count, width = len(batch.targets), batch.tokens.ids.shape[-1]
        by_token = self.objective.head and not self.objective.head.place
        means, outputs, done = [], None, 0
        with jax.set_mesh(self.mesh):
            for rows, part in buckets(batch, sharding.ways("batch", self.mesh)):
                mean, logits = jax.device_get(self._step(params, part))
                means.append(mean)
                if logits is not None:
                    if by_token:
                        logits = np.pad(logits, ((0, 0), (0, width - logits.shape[1]), (0, 0)))
                    outputs = np.zeros((count, *logits.shape[1:]), np.float32) if outputs is None else outputs
                    outputs[rows] = logits[: len(rows)]
                self.progress(done := done + len(rows), count)
        total, weight = map(math.fsum, zip(*means, strict=True))
        return total / (weight or 1), outputs

    def write(self, params: Params, prompts: list[list[int]]) -> list[str]:
        """Empties `params`: pass a copy of a dict that is still needed."""
        template, lora, beams = self.task.template, self.objective.lora, self.task.config.beams
        with jax.set_mesh(self.mesh):
            backbone = lora.applied(params, merge=True) if lora else dict(params["backbone"])
        params.clear()
        engine = make_engine(self.objective.model, backbone, template.tokenizer, self.mesh, template.special)
        penalty = _LENGTH_PENALTY if beams > 1 else 1.0
        sampling = Sampling(self.task.max_tokens, temperature=0, beams=beams, length_penalty=penalty)
        completions = engine.generate(prompts, sampling, lambda done: self.progress(done, len(prompts)))
        return [completion.text for completion in completions]

    def predict(self, params: Params, examples: Examples) -> list[Prediction]:
        if self.task.generates:
            return self.task.predictions(examples, None, self.write(params, self.task.prompts(examples)))
        encoded = self.task.encode(examples)
        _, outputs = self.read(params, encoded.batch)
        assert outputs is not None
        if not np.isfinite(outputs).all():
            raise UserError("The model's outputs are not numbers. Has its run diverged? See --step.")
        return self.task.predictions(examples, encoded, outputs)

    def validation(self, examples: Examples, encoded: Encoded) -> Callable[[Params], dict[str, float]]:
        """Gives the loss and the metrics. Of a model that has diverged, the metrics are not numbers."""
        prompts = self.task.prompts(examples) if self.task.generates else None

        def validate(params: Params) -> dict[str, float]:
            loss, logits = self.read(params, encoded.batch)
            if not math.isfinite(loss):
                return {"loss": loss, self.task.main: math.nan}
            outputs = self.write(dict(params), prompts) if prompts else logits
            metrics = self.task.metrics(examples, self.task.predictions(examples, encoded, outputs))
            return {"loss": loss} | {name: each.value for name, each in metrics.items()}

        return validate
