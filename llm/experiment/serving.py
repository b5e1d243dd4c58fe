"""A stored model on the devices, ready to generate and to score."""

import logging
import os
from collections.abc import Mapping

import pydantic

from llm import sharding, values
from llm.convert.stored import StoredModel, flat, nested
from llm.convert.templates import Languages, template_in
from llm.errors import UserError
from llm.experiment import runtime
from llm.experiment.models import open_model
from llm.inference.engine import Engine
from llm.inference.language_model import LanguageModel
from llm.inference.placing import inference_options, make_engine
from llm.model import transformer
from llm.training.config import MeshConfig
from llm.types import Params

log = logging.getLogger(__name__)

_MESH = MeshConfig()


def load_model(
    folder: str | os.PathLike[str],
    *,
    step: int | None = None,
    mesh: Mapping[str, int] | None = None,
    language: str | None = None,
    target_language: str | None = None,
) -> LanguageModel:
    """Opens a run's checkpoint, a converted or Hugging Face folder, or `hf:NAME`."""
    step = None if step is None else values.argument(int, "step", step)
    return LanguageModel(load_engine(folder, step, mesh_config(mesh or {}), (language, target_language)))


def mesh_config(sizes: Mapping[str, int]) -> MeshConfig:
    try:
        return MeshConfig.model_validate(sizes)
    except pydantic.ValidationError as error:
        raise UserError(
            f"The mesh {dict(sizes)} cannot be used: {error.errors()[0]['msg']}. "
            f"Its axes are {', '.join(MeshConfig.model_fields)}."
        ) from None


def load_engine(
    location: str | os.PathLike[str],
    step: int | None = None,
    mesh: MeshConfig = _MESH,
    languages: Languages = (None, None),
) -> Engine:
    runtime.configure()
    stored = open_model(location, () if step is None else (step,))
    stored.check_has_a_stack()
    if not stored.has_output_layer:
        advice = " `llm predict` runs its head." * bool(stored.description.head)
        raise UserError(
            f"{stored.name} was saved without its output layer, so it cannot predict tokens.{advice}"
        )
    config, template, devices = stored.config, template_in(stored, languages), sharding.make_mesh(dict(mesh))
    model = transformer.Transformer(config, inference_options(config))
    params = load_for_inference(stored, model, {"backbone": transformer.shapes(config, devices)})
    assert stored.tokenizer
    return make_engine(model, params["backbone"], stored.tokenizer, devices, template)


def load_for_inference(stored: StoredModel, model: transformer.Transformer, shapes: Params) -> Params:
    """With the backbone's matrices in the type that the model computes in."""
    like = flat(shapes)
    narrow = [name for name in like if name.startswith("backbone/") and name.endswith("/kernel")]
    return stored.load(
        nested(like | {name: like[name].update(dtype=model.execution.dtype) for name in narrow})
    )
