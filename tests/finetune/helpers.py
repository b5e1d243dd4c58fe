import json
import random

from llm.config.finetune import TaskConfig
from llm.config.model import ModelConfig
from llm.finetune.examples import read_examples
from llm.finetune.heads import infer_labels
from llm.finetune.tasks import make_task
from llm.finetune.template import TaskTemplate
from llm.tokenizer import load_tokenizer
from llm.tokenizer.template import decoder_frame
from tests.helpers import GPT, template_for

BYTES = load_tokenizer("bytes")
CLS, SEP, START, EOS = (BYTES.special_tokens[name] for name in ("<cls>", "<sep>", "<s>", "</s>"))
NOUNS = {"alive": ["cat", "teacher", "sailor"], "thing": ["river", "engine", "window"]}


def jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path, task="classify", labelled=True, **settings):
    return read_examples([str(path)], TaskConfig(task=task, **settings), labelled)


def prepared(path, task, family="encoder", seq_len=None, tokenizer=BYTES, opening=(), **settings):
    """The task for a model of that family, and the file's examples."""
    stacks = {name: GPT | {"token_types": 2 * (family == "encoder")} for name in family.split("-")}
    model = ModelConfig(vocab_size=tokenizer.vocab_size, width=32, max_positions=128, **stacks)
    special = template_for(model, tokenizer).replace(start=0 if len(stacks) == 2 else None)
    if opening:
        special = special.replace(frame=decoder_frame(opening))
    config, examples = TaskConfig(task=task, **settings), read(path, task, **settings)
    template = TaskTemplate.of(tokenizer, model, special, config)
    return make_task(infer_labels(config, examples), template, seq_len), examples


def rows(tokens):
    """Without padding."""
    ids, real = (x.reshape(-1, x.shape[-1]) for x in (tokens.ids, tokens.segments))
    return [row[kept > 0].tolist() for row, kept in zip(ids, real, strict=True)]


def records(task, count, seed=0):
    """Each task is to find the subject of a sentence, or to tell whether it is alive."""
    generator, found = random.Random(seed), []
    for _ in range(count):
        kind = generator.choice(list(NOUNS))
        noun, verb = generator.choice(NOUNS[kind]), generator.choice(["sees", "follows", "paints"])
        text, other = f"The {noun} {verb} the {generator.choice(['garden', 'mountain'])}.", "The garden"
        place = generator.randrange(2)
        found.append(
            {
                "classify": {"sentence": text, "label": kind},
                "regress": {"sentence1": text, "sentence2": other, "score": 4.5 if kind == "alive" else 1},
                "choice": {"premise": text, "choices": ["garden", noun][:: 2 * place - 1], "label": place},
                "tag": {"tokens": text.split(), "tags": ["O", f"B-{kind}", "O", "O", "O"]},
                "span": {"question": "The what", "context": text, "answers": {"text": [noun]}},
                "seq2seq": {"source": text, "target": f"The {noun}"},
                "complete": {"prompt": text, "completion": f" The {noun}"},
            }[task]
        )
    return found
