"""transformers as the reference for converting and for generating. PyTorch is imported only on use."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from llm.convert import exporting, verify
from llm.convert.job import ConvertOptions, convert
from llm.convert.opening import open_model

_SENTENCES = (
    "The old harbour was quiet in the morning, and the fishermen had not yet come back from the sea.",
    "Nobody in the village could remember a winter as long as that one.",
    "She opened the letter twice before she understood what the bank wanted from her.",
    "A small brown dog waited at the station every evening.",
    "The council will vote on the new bridge next week, although the money has not been found.",
)


class RoundTrip(NamedTuple):
    class_name: str
    report: verify.VerifyReport
    same_tensors: bool


def round_trip(location: str, texts: Sequence[str], scratch: Path) -> RoundTrip:
    """Imports a model to `scratch/native`, compares its logits, and exports that to `scratch/hf`."""
    original = open_model(location)
    convert(original, scratch / "native", ConvertOptions("native"))
    ours = open_model(scratch / "native")
    convert(ours, scratch / "hf", ConvertOptions("hf"))
    class_name = exporting.plan_export(ours).class_name
    report = verify.compare(ours, original.folder, class_name, texts)
    return RoundTrip(class_name, report, tensor_digests(scratch / "hf") == tensor_digests(original.folder))


def tensor_digests(folder: Path) -> dict[str, tuple[object, ...]]:
    """Each tensor's type, shape and hash, as another reader than ours sees them."""
    import safetensors.torch
    import torch

    return {
        name: (x.dtype, x.shape, hash(x.reshape(-1).view(torch.uint8).numpy().tobytes()))
        for path in folder.glob("*.safetensors")
        for name, x in safetensors.torch.load_file(path).items()
    }


def prompts(count: int, name: str) -> list[str]:
    """Prompts of one to three sentences, for the model of that name."""
    task = "translate English to German: " if "t5" in name else ""
    return [task + " ".join((_SENTENCES * 2)[n % 5 :][: 3 - n % 3]) for n in range(count)]


class ReferenceGenerator:
    """transformers' `generate`, without what a model's authors suggest, such as bans on repeated n-grams."""

    def __init__(self, name: str) -> None:
        import torch
        import transformers

        self.seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if self.seq2seq else transformers.AutoModelForCausalLM
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if self.device == "cuda" else torch.float32
        self.model = auto.from_pretrained(name, dtype=dtype).to(self.device)
        side = "right" if self.seq2seq else "left"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.forced_bos = self.tokenizer.bos_token_id if self.seq2seq else None
        self.model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=self.model.generation_config.decoder_start_token_id,
            forced_bos_token_id=self.forced_bos,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )

    def generate(self, texts: Sequence[str], max_tokens: int, **options: float) -> list[list[int]]:
        """The new ids of each completion, up to its EOS."""
        inputs = self.tokenizer(list(texts), padding=True, return_tensors="pt").to(self.device)
        forced = 0 if self.forced_bos is None else 1
        outputs = self.model.generate(
            **inputs, max_new_tokens=max_tokens + forced, do_sample=False, **options
        )
        skipped = 1 + forced if self.seq2seq else inputs["input_ids"].shape[1]
        eos = self.tokenizer.eos_token_id
        return [ids[: ids.index(eos)] if eos in ids else ids for ids in outputs[:, skipped:].tolist()]
