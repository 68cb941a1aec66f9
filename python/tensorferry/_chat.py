"""Renders a model's chat template with Jinja, under the settings that transformers gives it."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from tensorferry._errors import Error


def _fields(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (TypeError, ValueError) as error:
        raise Error(f"cannot read {name}: {error}") from None


def _template(files: Mapping[str, bytes]) -> str:
    if "chat_template.jinja" in files:
        return files["chat_template.jinja"].decode()
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = _fields(files, name).get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}
        if isinstance(template, dict):
            template = template.get("default")
        if template:
            return str(template)
    raise Error(
        "the model has no chat template, which --chat needs",
        fix="name a folder that has one with --tokenizer, or leave out --chat",
    )


def _special_tokens(files: Mapping[str, bytes]) -> dict[str, str]:
    settings = _fields(files, "tokenizer_config.json")
    # As in transformers, the older file counts only beside a config that does not list its added tokens.
    if "added_tokens_decoder" not in settings:
        settings |= _fields(files, "special_tokens_map.json")
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        settings = extra | settings
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    texts = {
        name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _environment() -> Any:
    try:
        import jinja2.ext
        import jinja2.sandbox
    except ImportError:
        raise Error("--chat needs Jinja: pip install jinja2") from None

    class Generation(jinja2.ext.Extension):  # type: ignore[misc]
        """The tag `generation` marks an assistant's text for training, and adds nothing to it."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


def as_chat(files: Mapping[str, bytes], prompt: str) -> str:
    """Returns the text that the model answers, with `prompt` as the user's one message."""
    template, tokens, environment = _template(files), _special_tokens(files), _environment()
    turn = dict(messages=[dict(role="user", content=prompt)], tools=None, documents=None)
    try:
        return str(environment.from_string(template).render(tokens | turn, add_generation_prompt=True))
    except Exception as error:  # A template may raise anything.
        raise Error(f"cannot apply the model's chat template: {error}") from None
