"""`llm generate`."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from llm import hosts
from llm.cli import console, options
from llm.errors import UserError
from llm.inference.sampling import Completion, Sampling
from llm.tokenizer.markers import MarkerCount

if TYPE_CHECKING:
    from llm.inference.engine import Engine


def generate(
    model: options.Model,
    prompt: Annotated[
        list[str] | None, Option(help="The text to continue, or with masks to fill. Repeat it for several.")
    ] = None,
    prompts: Annotated[str | None, Option(metavar="FILE", help="Read the prompts from a file.")] = None,
    split: Annotated[
        Literal["file", "paragraph", "line"], Option(help="What one prompt is in a text file.")
    ] = "line",
    text_field: options.TextField = None,
    encoding: options.Encoding = "utf-8",
    special_tokens: options.SpecialTokens = None,
    interactive: Annotated[
        bool, Option("--interactive", "-i", help="Ask for one prompt after another.")
    ] = False,
    max_tokens: Annotated[int | None, Option(help="Default: 64, or what the context has room for.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw from this many likeliest tokens.")] = None,
    top_p: Annotated[float, Option(help="Draw from the likeliest tokens that hold this mass.")] = 1.0,
    frequency_penalty: Annotated[float, Option(help="Off a logit for each time its token was drawn.")] = 0.0,
    presence_penalty: Annotated[float, Option(help="Off the logit of a token that was drawn.")] = 0.0,
    stop: Annotated[list[str] | None, Option(help="End before this string. Repeat it for several.")] = None,
    n: Annotated[int, Option("--n", "-n", help="Completions for each prompt.")] = 1,
    best_of: Annotated[int | None, Option(help="Draw this many, and keep the n likeliest per token.")] = None,
    beams: Annotated[int, Option(help="Search with this many beams, in place of drawing.")] = 1,
    length_penalty: Annotated[float, Option(help="Beams rank by log-probability / length^this.")] = 1.0,
    logprobs: Annotated[
        int | None, Option(metavar="K", help="Give each token's log-probability, and the K likeliest.")
    ] = None,
    seed: Annotated[int, Option(min=0, max=(1 << 32) - 1, help="Decides the sample.")] = 0,
    language: options.Language = None,
    target_language: options.TargetLanguage = None,
    step: options.Step = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Continue a prompt, answer it with an encoder-decoder, or fill its masks with an encoder."""
    sampling = Sampling(
        *(max_tokens, temperature, top_k, top_p, frequency_penalty, presence_penalty, stop or ()),
        *(n, best_of, logprobs, seed, beams, length_penalty),
    )
    if sum((bool(prompt), prompts is not None, interactive)) > 1:
        raise UserError("Give only one of --prompt, --prompts and --interactive.")
    if interactive and (as_json or hosts.count() > 1):
        raise UserError("--interactive is for one host, and without --json. Give the prompts in a file.")
    texts = prompt or [""] if prompts is None else _read(prompts, split, text_field, encoding)
    from llm.experiment.serving import load_engine

    engine = load_engine(model, step, options.mesh_config(mesh), (language, target_language))
    if prompts is not None:
        count = MarkerCount()
        for text in texts:
            count.add(engine.tokenizer, *engine.prompt_encoder.parts(text)[::2])
        count.check(prompts, special_tokens)
    # What the user types is meant as it is spelled. A file may hold anything.
    parse = (special_tokens or ("parse" if prompts is None else "text")) == "parse"
    if not interactive:
        _answer(engine, texts, sampling, parse, as_json)
        return
    for number, text in enumerate(_typed()):
        try:
            _answer(engine, [text], dataclasses.replace(sampling, seed=seed + number), parse, as_json=False)
        except UserError as error:
            console.say(f"Error: {error}")
        except KeyboardInterrupt:
            print()


def _read(name: str, split: Any, field: str | None, encoding: str) -> list[str]:
    from llm.readers import Options, open_inputs

    inputs = open_inputs([name], Options(field, None, split, encoding), training=False)
    documents = (record.load() for each in inputs for record in each.records())
    if not (texts := [document.text for document in documents if not document.empty]):
        raise UserError(f"{name} holds no prompt.")
    return texts


def _typed() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  gives `input` its editing keys and history
        console.say("Type a prompt. Ctrl-C stops a completion, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " * terminal).rstrip("\r")


def _write(text: str) -> None:
    if hosts.is_lead():
        print(console.printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _answer(engine: "Engine", texts: Sequence[str], sampling: Sampling, parse: bool, as_json: bool) -> None:
    from llm.inference.language_model import complete

    alone, echo = len(texts) == sampling.n == 1, not engine.config.encoder
    if alone and sampling.candidates == 1 and engine.config.decoder and not as_json:
        unsaid = [texts[0] * echo]  # said only once the prompt is known to fit
        (completion,) = complete(
            engine, texts, sampling, parse, lambda new: _write((unsaid or [""]).pop() + new)
        )
        _write("".join(unsaid) + "\n" + _table(completion))
        return
    with console.progress() as update:
        completions = complete(
            engine,
            texts,
            sampling,
            parse,
            progress=lambda done: update(done, f"{done} of {len(texts)} prompts"),
        )
    if as_json:
        if hosts.is_lead():
            listed = [dataclasses.asdict(completion).items() for completion in completions]
            console.print_json({"completions": [{k: v for k, v in each if v is not None} for each in listed]})
        return
    for number, completion in enumerate(completions):
        text = completion.filled or texts[number // sampling.n] * echo + completion.text
        _write("\n" * (number > 0) + text + "\n" + _table(completion))


def _table(completion: Completion) -> str:
    lines = []
    for token in completion.tokens or ():
        others = "  ".join(f"{other.text!r} {other.log_probability:.3f}" for other in token.alternatives)
        lines.append(f"  {token.text!r:<16}{token.log_probability:8.3f}    {others}".rstrip() + "\n")
    return "".join(lines)
