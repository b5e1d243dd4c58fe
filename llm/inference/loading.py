"""From weights as they are stored or trained to an engine.

A stored model on the devices, ready to generate and to score.
"""

import logging
import os
from collections.abc import Mapping

import jax
import pydantic
from flax import traverse_util

from llm.config import schema
from llm.config.model import Execution, ModelConfig
from llm.config.training import MeshConfig
from llm.convert.opening import open_model
from llm.convert.stored import StoredModel, flat, nested
from llm.convert.tokenizers import Languages, template_in
from llm.distributed import runtime
from llm.distributed.mesh import make_mesh
from llm.errors import UserError
from llm.inference.engine import Engine
from llm.inference.language_model import LanguageModel
from llm.inference.steps import hidden_states
from llm.model import execution, transformer
from llm.model.kernels import check
from llm.model.stack import unstack_layers
from llm.model.transformer import Transformer, shapes
from llm.tokenizer import Tokenizer
from llm.tokenizer.template import TokenTemplate
from llm.types import Params, Tokens

log = logging.getLogger(__name__)


_CHECKED = 304  # tokens in the prompts of the start-up check: several tiles, and a part of one

_MESH = MeshConfig()


def inference_options(config: ModelConfig, wanted: Execution | None = None) -> Execution:
    """With the fused attention kernel that takes padded prompts of any length, checked on this device.

    It does the prefill, and scores. A decoding step has one query, and attends in plain JAX.
    """
    wanted, device = wanted or Execution(), jax.devices()[0]
    kernel = "auto" if wanted.attention.startswith("cudnn") else wanted.attention
    wanted = wanted.replace(attention=kernel, remat="none", fp8=False)
    needs = execution.Needs(lengths=(1,), segments=True)
    options = execution.resolve(wanted, config, needs, device)
    if not config.attends:
        return options
    kernels = execution.candidates(wanted, config, needs, device)
    return execution.checked(options, kernels, device, lambda: _cases(config), gradients=False)


def _cases(config: ModelConfig) -> list[check.Case]:
    """Of prompts with padding, and for a decoder, of those without it and of a prefix."""
    ids = jax.ShapeDtypeStruct((1, min(config.max_positions or _CHECKED, _CHECKED)), "int32")
    padded = Tokens(ids, ids, ids)
    prompts = [padded]
    if config.decoder:
        prompts.append(Tokens(ids, ids))
    if config.family == "decoder" or config.last.query_stream:
        prompts.append(padded._replace(ranks=ids))

    def read(params: Params, prompts: list[Tokens]) -> list[jax.Array]:
        source = prompts[0] if len(config.stacks) == 2 else None
        return [hidden_states(Transformer(config), params, prompt, source) for prompt in prompts]

    return check.cases_of(read, shapes(config), prompts)


def make_engine(
    model: Transformer,
    backbone: Params,
    tokenizer: Tokenizer,
    mesh: jax.sharding.Mesh,
    template: TokenTemplate,
) -> Engine:
    """Empties `backbone`, and goes a weight at a time, so that the model need never be held twice."""
    weights, options, placed = traverse_util.flatten_dict(backbone), model.execution, {}
    backbone.clear()
    split = jax.jit(unstack_layers, static_argnums=1)
    with jax.set_mesh(mesh):
        for path in list(weights):
            value, stack = weights.pop(path), model.config.stacks.get(path[0])
            value = value.astype(options.dtype) if path[-1] == "kernel" else value
            if stack and path[1] == "layers" and options.layers == "unroll" and not stack.shared_layers:
                for n, part in enumerate(jax.block_until_ready(split(value, stack.layers))):
                    placed[*path[:2], n, *path[2:]] = part
            else:
                placed[path] = value
    params = traverse_util.unflatten_dict(placed)
    for own in (params[name] for name in model.config.stacks if 0 in params[name]["layers"]):
        own["layers"] = tuple(own["layers"].values())
    return Engine(model, params, tokenizer, mesh, template)


def load_model(
    folder: str | os.PathLike[str],
    *,
    step: int | None = None,
    mesh: Mapping[str, int] | None = None,
    language: str | None = None,
    target_language: str | None = None,
) -> LanguageModel:
    """Opens a run's checkpoint, a converted or Hugging Face folder, or `hf:NAME`."""
    step = None if step is None else schema.parse_argument(int, "step", step)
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
    config, template, devices = stored.config, template_in(stored, languages), make_mesh(dict(mesh))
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
