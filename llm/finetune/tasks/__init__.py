"""The host's half of each task: examples to a batch, outputs to predictions, and those to metrics."""

from collections.abc import Callable

from llm.config.finetune import FinetuneConfig
from llm.finetune.tasks.base import Task
from llm.finetune.tasks.heads import Choice, Classify, Regress, Span, Tag
from llm.finetune.tasks.text_to_text import (
    TextToText,
    TextToTextChoice,
    TextToTextClassify,
    TextToTextRegress,
    TextToTextSpan,
)
from llm.finetune.template import Template


def _either(with_head: type[Task], as_text: type[Task]) -> Callable[..., Task]:
    def make(
        config: FinetuneConfig, template: Template, seq_len: int | None = None, target_len: int | None = None
    ) -> Task:
        return (as_text if template.layout == "text" else with_head)(config, template, seq_len, target_len)

    return make


TASKS: dict[str, Callable[..., Task]] = {
    "classify": _either(Classify, TextToTextClassify),
    "regress": _either(Regress, TextToTextRegress),
    "choice": _either(Choice, TextToTextChoice),
    "tag": Tag,
    "span": _either(Span, TextToTextSpan),
    "seq2seq": TextToText,
    "complete": TextToText,
}
