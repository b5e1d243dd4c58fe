"""From weights as they are stored or trained to an engine."""

import jax
from flax import traverse_util

from llm.inference.engine import Engine
from llm.inference.programs import hidden_states
from llm.model import execution
from llm.model.config import Execution, ModelConfig
from llm.model.kernels import check
from llm.model.stack import apart
from llm.model.transformer import Transformer, shapes
from llm.tokenizer import Tokenizer
from llm.tokenizer.template import TokenTemplate
from llm.types import Params, Tokens

_CHECKED = 304  # tokens in the prompts of the start-up check: several tiles, and a part of one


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
    split = jax.jit(apart, static_argnums=1)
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
