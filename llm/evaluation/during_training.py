"""The tasks of a recipe's `eval.tasks`, which run at each evaluation."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from llm.config.recipe import Recipe, model_config
from llm.convert.opening import weightless
from llm.convert.tokenizers import template_in
from llm.distributed.watchdog import heartbeat
from llm.errors import UserError
from llm.evaluation.examples import Example, check_special_tokens, read_examples
from llm.evaluation.scoring import Fitter, check_window, check_writes, evaluate, longest_output
from llm.evaluation.task import Task, load_task
from llm.inference.engine import Engine
from llm.inference.loading import inference_options, make_engine
from llm.model.transformer import Transformer
from llm.tokenizer import Tokenizer
from llm.training.run_dir import Run
from llm.training.trainer import Evaluator, Trainer
from llm.types import Params

log = logging.getLogger(__name__)


_FIRST_EXAMPLES = 2
_CHARS_PER_POSITION = 16  # enough of a document for several windows


def open_tasks(
    recipe: Recipe, tokenizer: Tokenizer | None = None
) -> Callable[[Run, Trainer, Params | None], Evaluator]:
    """Reads and checks them all at once. The evaluation gives what to log, as `eval/NAME/METRIC`.

    Given the parameters that training starts from, the returned function first tries each task on a few
    examples, so that a task that cannot run fails before any step is spent. A new run gives its
    `tokenizer`, for a check of the special tokens in the data.
    """
    opened, warned = {}, set()
    for name in recipe.eval.tasks:
        with _naming(name):
            opened[name] = _open(recipe, name)
            if tokenizer:
                check_special_tokens(*opened[name], tokenizer)

    def evaluation(run: Run, trainer: Trainer, first_params: Params | None = None) -> Evaluator:
        stored = weightless(run)
        model = Transformer(stored.config, inference_options(stored.config, recipe.execution))
        template = template_in(stored)

        def engine_with(params: Params) -> Engine:
            assert stored.tokenizer
            return make_engine(model, dict(params["backbone"]), stored.tokenizer, trainer.mesh, template)

        def score(params: Params) -> dict[str, float]:
            engine = engine_with(params)
            found: dict[str, float] = {}
            for name, (task, examples) in opened.items():
                fitter = _fitter(engine, f"evaluating the task '{name}'")
                metrics = evaluate(fitter, task, examples).metrics
                if name not in warned and (warnings := fitter.warnings()):
                    warned.add(name)
                    log.warning("eval.tasks.%s: %s", name, " ".join(warnings))
                found |= {f"eval/{name}/{key}": each.value for key, each in metrics.items()}
            return found

        if first_params is not None:
            engine = engine_with(first_params)
            for name, (task, examples) in opened.items():
                fitter = _fitter(engine, f"trying the task '{name}'")
                with _naming(name):
                    evaluate(fitter, task, _trial_examples(task, examples, engine.context))
        return score

    return evaluation


@contextlib.contextmanager
def _naming(task: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = str(error).replace("--special-tokens ", f"eval.tasks.{task}.special_tokens=")
        raise UserError(f"eval.tasks.{task}: {message}") from None


def _fitter(engine: Engine, activity: str) -> Fitter:
    heartbeat(activity)
    return Fitter(engine, lambda done, total: heartbeat(activity))


def _trial_examples(task: Task, examples: Sequence[Example], context: int) -> list[Example]:
    """The first few, the longest, and the one with the shortest answer, which may have no token."""

    def length(n: int) -> int:
        example = examples[n]
        return sum(map(len, (example.prompt, *example.demos, *example.answers, *example.choices)))

    def shortest_answer(n: int) -> int:
        return min((len(text.strip()) for text in (*examples[n].answers, *examples[n].choices)), default=0)

    numbers = range(len(examples))
    chosen = {*numbers[:_FIRST_EXAMPLES], max(numbers, key=length), min(numbers, key=shortest_answer)}
    trial = [examples[n] for n in sorted(chosen)]
    if task.documents:  # one may be a whole book
        return [each._replace(answers=[each.answers[0][: _CHARS_PER_POSITION * context]]) for each in trial]
    return trial


def _open(recipe: Recipe, name: str) -> tuple[Task, list[Example]]:
    if name in recipe.data.corpora or "/" in name:
        raise UserError(
            "a task is logged under its name, which cannot be a corpus's or hold a slash. Rename it."
        )
    if not recipe.eval.every:
        raise UserError(f"eval.every is 0, so it would never run. Set that, or eval.tasks.{name}=null.")
    config, given = model_config(recipe), dict(recipe.eval.tasks[name])
    check_writes(config)
    task = load_task(given.pop("task") or name, **given)
    assert config.max_positions
    longest_output(config.max_positions, bool(config.encoder), task.max_tokens)
    check_window(config.max_positions, task.window, task.stride)
    return task, read_examples(task)
