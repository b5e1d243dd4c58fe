"""Our AutoTokenizer: a Hugging Face folder as one `tokenizer.json`, with the ids of transformers 5."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm import hub
from llm.errors import UserError
from llm.tokenizer import classes
from llm.tokenizer.base import ROLES, Frame, named_frame, to_post_processor
from llm.tokenizer.classes import Settings, Spec, guess_class, has_vocabulary_files, read_vocabulary_files
from llm.tokenizer.huggingface import HuggingFace, named_tokens, read_source, token_text

log = logging.getLogger(__name__)


_ADDED_TOKENS_FILE = "added_tokens.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_ROLE_KEYS = [f"{role}_token" for role in ROLES]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SWITCHES = (
    "do_lower_case",
    "strip_accents",
    "keep_accents",
    "tokenize_chinese_chars",
    "add_prefix_space",
    "legacy",
    "add_bos_token",
    "add_eos_token",
    "split_special_tokens",
)
_UNSUPPORTED = (
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "init_inputs",
    "post_processor",
    "vocab",
    "merges",
)
_MAX_SENTINELS = 10_000
_AS_IT_IS = "To use a tokenizer.json as it is, give a copy of it under another name."


def load(folder: Path, config: Settings | None = None) -> HuggingFace | None:
    """None if there is no vocabulary, or only a SentencePiece model with nothing of Hugging Face's."""
    if config is None:
        config = _model_config(folder)
    try:
        return _load(folder, config)
    except UnicodeDecodeError as error:
        raise UserError(f"The vocabulary in {folder} is not in UTF-8: {error}") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"The tokenizer's files in {folder} are not as transformers writes them: {error!r}."
        ) from None


def _model_config(folder: Path) -> Settings:
    """Of a folder from `llm convert`, that of the imported model whose tokenizer files it holds."""
    config = hub.read_settings(folder / hub.CONFIG)
    if "model_type" in config or "format" not in config:
        return config
    return {} if config.get("tokenizer") else (config.get("origin") or {}).get("config", {})


def _load(folder: Path, config: Settings) -> HuggingFace | None:
    path = folder / HuggingFace.stored_name
    stored = _read_json(path) if path.is_file() else None
    settings = _settings(folder)
    name, key = classes.choose(settings, config, stored)
    if stored is None:
        if not has_vocabulary_files(folder):
            return None
        if not key:
            name = guess_class(folder) or name
            if name == classes.GENERIC and not settings:
                return None
    _check_supported(folder, settings, name, key)

    source = stored
    if source is None:
        source, settings = read_vocabulary_files(folder, name, settings)
    if kind := classes.CLASSES.get(name):
        settings = {**kind.tokens, **settings}
        spec = classes.rebuild(kind, source, settings, token_text(settings.get("unk_token")))
        if problem := classes.conflict(source, spec):
            raise UserError(
                f"{folder}: {key or 'its vocabulary'} asks for a tokenizer that {problem}. "
                f'Set "tokenizer_class" in {hub.TOKENIZER_CONFIG} to the right class, or to '
                f'"{classes.GENERIC}". {_AS_IT_IS}'
            )
        spec["added_tokens"] = []
    else:
        spec = dict(source)
    if padding := source.get("padding"):
        settings.setdefault("pad_token", padding["pad_token"])

    named = named_tokens(settings)
    declared = _declared_tokens(folder, settings, stored)
    if not (stored or kind) and classes.find_steps(spec["pre_tokenizer"], "Metaspace"):
        # The text after each added token gets its own dummy prefix.
        declared = [(i, entry | {"normalized": False}, where) for i, entry, where in declared]
    ids = _add_tokens(folder, spec, name, settings, declared)
    roles = {role: ids[text] for role, text in named.items()}
    if frame := _frame(folder, name, settings, roles, stored):
        pieces = {i: text for text, i in ids.items()}
        spec["post_processor"] = to_post_processor(frame, [pieces.get(i, "") for i in range(max(pieces) + 1)])
    elif name == "GPTNeoX":  # this class drops the file's
        spec["post_processor"] = None
    tokenizer = HuggingFace(
        json.dumps(spec, ensure_ascii=False),
        named.pop("eos", None),
        str(path) if stored else f"The vocabulary in {folder}",
        named,
        bool(settings.get("split_special_tokens")),
    )
    _warn_of_ignored_keys(folder, settings, tokenizer)
    return tokenizer


def _warn_of_ignored_keys(folder: Path, settings: Settings, tokenizer: HuggingFace) -> None:
    parts = [part for part, _ in tokenizer.frame.single] if tokenizer.frame else ["A"]
    for role, edge in (("bos", parts[0]), ("eos", parts[-1])):
        key = f"add_{role}_token"
        asked = settings.get(key)
        if asked is not None and role in tokenizer.roles and asked != (edge == tokenizer.roles[role]):
            _warn_once(
                f'{folder}: "{key}": {json.dumps(asked)} has no effect, here or in transformers 5. '
                "The post_processor in tokenizer.json, or the tokenizer's class, decides."
            )


@functools.cache
def _warn_once(message: str) -> None:
    """Starting a run opens its model's tokenizer several times."""
    log.warning(message)


def _read_json(path: Path) -> Spec:
    try:
        spec = json.loads(read_source(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error}") from None
    if not (isinstance(spec, dict) and isinstance(spec.get("model"), dict)):
        raise UserError(f'{path} is not a Hugging Face tokenizer.json: it has no "model".')
    return spec


def _settings(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`. Without an `added_tokens_decoder`, `special_tokens_map.json` overrules it."""
    settings = hub.read_settings(folder / hub.TOKENIZER_CONFIG)
    if "additional_special_tokens" in settings and not settings.get("extra_special_tokens"):
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= {f"{k}_token": v for k, v in settings.pop("extra_special_tokens").items()}
    if "added_tokens_decoder" in settings:
        return settings
    for key, value in hub.read_settings(folder / _SPECIAL_TOKENS_MAP).items():
        if key == "extra_special_tokens" and isinstance(value, dict):
            settings |= {f"{k}_token": v for k, v in value.items()}
        elif key == "extra_special_tokens":
            settings[key] = [*(settings.get(key) or ()), *map(_as_special, value)]
        elif key in _ROLE_KEYS or not isinstance(settings.get(key), str):
            settings[key] = _as_special(value)
    return settings


def _as_special(token: Any) -> Any:
    return token | {"special": True} if isinstance(token, dict) else token


def _check_supported(folder: Path, settings: Settings, name: str, key: str) -> None:
    where = folder / hub.TOKENIZER_CONFIG
    remote = settings.get("auto_map")
    if isinstance(remote, dict):
        remote = remote.get("AutoTokenizer")
    if remote:
        raise UserError(
            f'{where}: "auto_map" asks for a tokenizer in the folder\'s own Python code, which we never run. '
            f"{_AS_IT_IS}"
        )
    if name != classes.GENERIC and name not in classes.CLASSES:
        raise UserError(
            f"{folder}: {key} asks for a tokenizer class that we do not have, and a class may change the "
            f"ids. {_AS_IT_IS}"
        )
    unsupported = [each for each in _UNSUPPORTED if settings.get(each)]
    if (name, settings.get("add_prefix_space")) in classes.UNSUPPORTED_PREFIX_SPACE:
        unsupported.append("add_prefix_space")
    if unsupported:
        raise UserError(
            f'{where}: "{unsupported[0]}" changes the ids in a way that we do not follow. {_AS_IT_IS}'
        )
    if not isinstance(settings.get("added_tokens_decoder", {}), dict):
        raise UserError(f'{where}: "added_tokens_decoder" must be an object, from ids to tokens.')
    if settings.get("extra_ids", 0) not in range(_MAX_SENTINELS + 1):
        raise UserError(f'{where}: "extra_ids" must be a whole number from 0 to {_MAX_SENTINELS:,}.')
    for each in _SWITCHES:
        if not isinstance(settings.get(each), bool | None):
            raise UserError(f'{where}: "{each}" must be true or false, not {json.dumps(settings[each])}.')


def _added_token(token: Any) -> Spec:
    """An added token with all its flags. One that is given as text is special."""
    given = token if isinstance(token, dict) else {"special": True}
    defaults = {"normalized": not given.get("special")}
    flags = {flag: bool(given.get(flag, defaults.get(flag))) for flag in _FLAGS}
    return {"content": token_text(token)} | flags


def _declared_tokens(folder: Path, settings: Settings, stored: Spec | None) -> list[tuple[int, Spec, str]]:
    """The added tokens that the folder gives ids, in their order, each with where it does so."""
    if "added_tokens_decoder" in settings:
        where = f'"added_tokens_decoder" in {hub.TOKENIZER_CONFIG}'
        found = {
            int(i): (_added_token(token), where) for i, token in settings["added_tokens_decoder"].items()
        }
    else:
        special = [*map(settings.get, _ROLE_KEYS), *(settings.get("extra_special_tokens") or ())]
        # transformers overlooks those that tokenizer_config.json gives as objects.
        names = {token_text(each) for each in special if not (isinstance(each, dict) and "__type" in each)}
        found = {
            int(i): (_added_token({"content": text, "special": text in names}), _ADDED_TOKENS_FILE)
            for text, i in hub.read_settings(folder / _ADDED_TOKENS_FILE).items()
        }
        found |= {token["id"]: (_added_token(token), "") for token in (stored or {}).get("added_tokens", ())}
    return [(i, *found[i]) for i in sorted(found)]


def _undeclared_tokens(name: str, settings: Settings) -> list[Spec]:
    """The special tokens that the settings name, in the order in which new ones get their ids."""
    extra = settings.get("additional_special_tokens")
    if name == "T5" and not any("<extra_id_" in token_text(token) for token in extra or ()):
        extra = [*(extra or ()), *(f"<extra_id_{n}>" for n in range(settings.get("extra_ids", 100)))]
    if name == "XLNet" and extra is None:
        extra = ["<eop>", "<eod>"]
    if name == "XLNet" and isinstance(mask := settings["mask_token"], str):
        settings = {**settings, "mask_token": {"content": mask, "lstrip": True, "normalized": True}}
    others = [key for key in settings if key.endswith("_token") and key not in _ROLE_KEYS]
    named = [settings[key] for key in (*_ROLE_KEYS, *others) if isinstance(settings.get(key), str | dict)]
    tokens = [*named, *(settings.get("extra_special_tokens", extra) or ())]
    # A token that is given twice in the same way counts once. Else the later flags win.
    tokens = list({json.dumps(token, sort_keys=True): token for token in tokens}.values())
    return [_added_token(_as_special(token) if token in named else token) for token in tokens]


def _add_tokens(
    folder: Path, spec: Spec, name: str, settings: Settings, declared: list[tuple[int, Spec, str]]
) -> dict[str, int]:
    """Sets the added tokens of `spec`, and returns the ids of all pieces."""
    vocab = spec["model"]["vocab"]
    ids = dict(vocab) if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    size = len(vocab)
    added: dict[str, Spec] = {}

    def add(entry: Spec) -> None:
        nonlocal size
        if entry["content"] not in ids:
            ids[entry["content"]] = size
            size += 1
        added[entry["content"]] = {"id": ids[entry["content"]]} | entry

    for token in spec.get("added_tokens", ()):
        add(_added_token(token))
    undeclared = [entry for entry in _undeclared_tokens(name, settings) if entry["content"]]
    special = {token_text(value) for key, value in settings.items() if key.endswith("_token")}
    splits = settings.get("split_special_tokens")
    if not splits:
        special |= {entry["content"] for entry in undeclared if entry["special"]}
    for i, entry, where in declared:
        # The file's own entries stay unless the flag changes ids, so a stored copy keeps its fingerprint.
        if splits or added.get(entry["content"]) != {"id": i} | entry:
            add(entry | {"special": True} if entry["content"] in special else entry)
        found = ids[entry["content"]]
        if where and found != i:
            raise UserError(
                f"{folder}: {where} gives {entry['content']!r} the id {i}, but it would get {found}. "
                "These files are of different tokenizers; copy all of them from one."
            )
    eos = token_text(settings.get("eos_token"))
    if eos and eos not in ids:
        raise UserError(
            f'{folder}: the "eos_token" is {eos!r}, which is not in the vocabulary. Set it in '
            f"{hub.TOKENIZER_CONFIG}, and in {_SPECIAL_TOKENS_MAP} if there is one. "
            f"Added tokens: {list(added)[:10]}."
        )
    known = set(added)
    for entry in undeclared:
        if entry["content"] not in known:
            add(entry)
    if name == "Qwen2":  # this class resets their flags
        for entry in undeclared:
            add(_added_token(entry["content"]))
    spec["added_tokens"] = sorted(added.values(), key=lambda entry: entry["id"])
    return ids


def _frame(
    folder: Path, name: str, settings: Settings, roles: Mapping[str, int], stored: Spec | None
) -> Frame | None:
    """The special tokens that the class or the settings put around a text. None: as the file has them."""
    # With a tokenizer.json, these two keys are ignored.
    keys = {} if stored else {"bos": "add_bos_token", "eos": "add_eos_token"}
    asked = {role: settings[key] for role, key in keys.items() if key in settings}
    own = classes.CLASSES[name].frame if name in classes.CLASSES else None
    if name == "Albert" and (asked or (stored or {}).get("post_processor")):
        own = None
    if own:
        layout, parts = own
        for role in parts.values():
            if role not in roles:
                raise UserError(f'{folder}: the "{role}_token" is null, and its tokenizer class needs one.')
        return named_frame(layout, {part: roles[role] for part, role in parts.items()})
    bos, eos = ([roles[r]] if asked.get(r) and r in roles else [] for r in ("bos", "eos"))
    if not (bos or eos):
        return None
    first: list[int | str] = [*bos, "A", *eos]
    second: list[int | str] = [*bos, "B", *eos]
    single = tuple((part, 0) for part in first)
    return Frame(single, single + tuple((part, 1) for part in second))
