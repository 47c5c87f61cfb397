"""Builds a model's tokenizer from its folder, and turns a conversation into a prompt, as transformers does."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from model_folder import BOOKKEEPING, Fields, Settings, any_value, settings

CLASSES = ("PreTrainedTokenizer", "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer", "WhisperTokenizer")
#: The fields of tokenizer_config.json. Only tokenizer.json's post-processor adds the marks at the start and the end.
TOKENIZER: Fields = {
    **BOOKKEEPING,
    **any_value("""
        *_token *_special_tokens added_tokens_decoder chat_template legacy add_prefix_space
        backend is_local local_files_only name_or_path from_slow use_fast trust_remote_code *_file sp_model_kwargs
        vocab_size model_max_length max_length stride truncation* padding* pad_to_multiple_of pad_token_type_id
        model_input_names return_attention_mask errors use_default_system_prompt spaces_between_special_tokens
        clean_up_tokenization_spaces
    """),
    "tokenizer_class": (*CLASSES, *(f"{name}Fast" for name in CLASSES), "TokenizersBackend"),
    "split_special_tokens": (False,),
}


def tokenizer_from(definition: dict[str, Any]) -> Any:
    """From the content of a tokenizer.json."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str(json.dumps(definition))
        # Version 1 of the library has this further step. Beside transformers, pip installs version 0.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(f"tokenizer.json can't be read: {error}") from None


def options_in(folder: Path) -> Settings:
    """tokenizer_config.json. Until that listed the added tokens, the special ones had a file of their own."""
    options = settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in options:
        options.update(settings(folder / "special_tokens_map.json"))
    return options


def text_of(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def named_tokens(options: Settings) -> dict[str, str]:
    """Such as bos_token, but not the switch add_bos_token."""
    named = {name: token for name, token in options.items() if name.endswith("_token")}
    if isinstance(extra := options.get("extra_special_tokens"), dict):
        named |= extra
    return {name: text_of(token) for name, token in named.items() if isinstance(token, str | dict)}


def added_tokens(definition: Settings, options: Settings, folder: Path) -> list[dict[str, Any]]:
    """The tokens that are never split. Any of four files may name one."""
    added = {token["id"]: token for token in definition.get("added_tokens", [])}
    for number, token in options.get("added_tokens_decoder", {}).items():
        defaults = dict.fromkeys(("single_word", "lstrip", "rstrip", "special"), False)
        added[int(number)] = {**defaults, "normalized": not token.get("special"), **token, "id": int(number)}
    wanted = [*named_tokens(options).values()]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(options.get(name), list):
            wanted += map(text_of, options[name])
    if "added_tokens_decoder" not in options:
        wanted += settings(folder / "added_tokens.json")
    if missing := set(wanted) - {"", *map(text_of, added.values())}:
        raise ValueError(f"The tokenizer's settings name the token {min(missing)!r}, which tokenizer.json doesn't add")
    return [added[number] for number in sorted(added)]


def sentencepiece_steps(options: Settings) -> dict[str, Any]:
    """For Llama 2's kind, the settings overrule tokenizer.json on which pieces of a text get a space in front."""
    is_spaced = options.get("add_prefix_space") is not False
    scheme = "always" if options.get("legacy") else "first"
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme if is_spaced else "never"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(is_spaced), "stop": 0},
    ]
    decoder = {"type": "Sequence", "decoders": decoders}
    return {"normalizer": None, "pre_tokenizer": spaces | {"split": False}, "decoder": decoder}


def tokenizer_in(folder: Path, known: Fields = TOKENIZER) -> Any:
    definition, options = settings(folder / "tokenizer.json", required=True), options_in(folder).check(known)
    definition.update(truncation=None, padding=None)  # Left over from training, they would cut or pad a prompt.
    definition.update(added_tokens=added_tokens(definition, options, folder))
    if definition["model"].get("type", "BPE") != "BPE":  # transformers cleans up only after other kinds.
        options.check(known | {"clean_up_tokenization_spaces": (False,)})
    is_byte_level = "ByteLevel" in json.dumps(definition.get("pre_tokenizer"))
    if str(name := options.get("tokenizer_class")).startswith(("GPT2", "Qwen2")) and not is_byte_level:
        raise ValueError(f"tokenizer_config.json names {name}, but tokenizer.json isn't of that byte-level kind")
    if not definition["model"].get("byte_fallback"):
        options.check(known | {"add_prefix_space": (False,)})
    elif "Llama" in str(options.get("tokenizer_class")) and settings(folder / "config.json")["model_type"] == "llama":
        definition.update(sentencepiece_steps(options))
    return tokenizer_from(definition)


def template_in(folder: Path) -> str | None:
    """The chat template called "default". Templates in files overrule those in tokenizer_config.json."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    templates = {name: path.read_text("utf-8") for name, path in files.items() if path.exists()}
    templates = templates or options_in(folder).get("chat_template")
    if isinstance(templates, list):
        templates = {each["name"]: each["template"] for each in templates}
    if not isinstance(templates, dict):
        return templates
    if "default" not in templates:
        raise ValueError(f"The model has the chat templates {', '.join(templates)}, and none called default")
    return templates["default"]


def render(template: str, **variables: Any) -> str:
    """Offers a template the tags, filters and functions that transformers does."""
    import jinja2.ext
    import jinja2.sandbox

    class Generation(jinja2.ext.Extension):
        """{% generation %} marks the assistant's words for training, and leaves them as they are."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts the keys."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    try:
        return environment.from_string(template).render(variables)
    except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
        raise ValueError(f"The model's chat template fails: {' '.join(str(error).split())}") from None


class Chat:
    def __init__(self, folder: Path) -> None:
        self.tokenizer, self.template = tokenizer_in(folder), template_in(folder)
        self.marks = named_tokens(options_in(folder))

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        """A model with no template for chats goes on from the plain text."""
        if self.template is None:
            return self.tokenizer.encode("".join(message["content"] for message in messages)).ids
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return self.tokenizer.encode(render(self.template, **variables, **self.marks), add_special_tokens=False).ids
