"""Continued pretraining: the train spec of a run that starts from `init_from`."""

import functools
from pathlib import Path

from jax.sharding import Mesh

from llm.config.recipe import Recipe
from llm.convert import files
from llm.convert.opening import exact_name, open_on_all_hosts
from llm.convert.stored import StoredModel
from llm.data.schedule import DataState
from llm.objectives.base import Objective
from llm.pretrained.template import open_run_inputs
from llm.pretrained.weights import PretrainedWeights, check_vocabulary
from llm.training.run_dir import ORIGIN
from llm.training.spec import Pretraining
from llm.training.step import TrainState
from llm.training.trainer import Trainer


class ContinuedPretraining(Pretraining):
    """The first launch of a run that pretrains from `init_from`. Later ones are plain `Pretraining`."""

    def __init__(self, recipe: Recipe, custom: type[Objective] | None) -> None:
        super().__init__(open_run_inputs(recipe), DataState(), custom)

    @functools.cached_property
    def _model(self) -> StoredModel:
        assert self.inputs.recipe.init_from
        return open_on_all_hosts(self.inputs.recipe.init_from)

    def build_trainer(self, recipe: Recipe, mesh: Mesh) -> Trainer:
        model = self._model  # a model that cannot be opened fails before the step is compiled
        if not recipe.init_partial:
            check_vocabulary(model, self.inputs.tokenizer)
        return super().build_trainer(recipe, mesh)

    def init_state(self, trainer: Trainer) -> TrainState:
        model, tokenizer = self._model, self.inputs.tokenizer
        keeps_all_rows = self.inputs.inherited and tokenizer.vocab_size <= model.need_tokenizer().vocab_size
        rows = model.config.vocab_size if keeps_all_rows else None
        weights = PretrainedWeights(model, self.inputs.recipe, trainer.abstract_state.params, tokenizer, rows)
        state = trainer.init_state()
        return state._replace(params=weights.load_into(state.params))

    def pretrained_name(self) -> str:
        return exact_name(self._model)

    def write_files(self, folder: Path) -> None:
        if self.inputs.inherited and self.inputs.inherited.tokenizer_files:
            (folder / ORIGIN).mkdir()
            files.copy_companions(self._model.folder, folder / ORIGIN)
