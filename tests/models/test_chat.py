"""generate --chat against transformers' apply_chat_template."""

import json
import shutil
import string

import pytest
import tokenizers
import transformers

import tensorferry
from support import cli, stock_transformers
from support.forked import forked
from support.weights import read_weights, write_weights
from tensorferry._chat import as_chat

TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}
    {% if tools is not none %}tools{% endif %}{{ strftime_now('%Y') | length }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}A:{% endif %}"""
QUESTION = "Is 1 < 2?"


@forked
def prompt_of(folder, question, tokenize):
    turns = [dict(role="user", content=question)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, tokenize=tokenize, return_dict=False
    )


def chat_model(tiny, folder, **settings):
    """Its tokenizer puts a BOS token before any text, and so does its template."""
    shutil.copytree(tiny("llama2"), folder)
    letters = {letter: number for number, letter in enumerate(["<pad>", "<s>", "</s>", *string.printable])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="</s>")
    settings |= dict(bos_token={"__type": "AddedToken", "content": "<s>"})
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("form", ["file", "text", "list"])
def test_the_template_is_applied_as_transformers_applies_it(tiny, tmp_path, form):
    listed = [dict(name="tool_use", template="other"), dict(name="default", template=TEMPLATE)]
    model = chat_model(
        tiny, tmp_path / "hf", chat_template=dict(file="older", text=TEMPLATE, list=listed)[form]
    )
    if form == "file":
        (model / "chat_template.jinja").write_text(TEMPLATE)
    files = {file.name: file.read_bytes() for file in model.iterdir()}
    assert as_chat(files, QUESTION) == prompt_of(model, QUESTION, False)
    cli.convert(model, tmp_path / "maxtext")
    expected = tensorferry.generate(model, ids=prompt_of(model, QUESTION, True), max_tokens=16)["ids"]
    assert (
        tensorferry.generate(tmp_path / "maxtext", prompt=QUESTION, chat=True, max_tokens=16)["ids"]
        == expected
    )


def test_the_tokenizer_and_the_weights_come_from_one_commit(tiny, hub, tmp_path):
    old = chat_model(tiny, tmp_path / "old", chat_template=TEMPLATE)
    new = chat_model(tiny, tmp_path / "new", chat_template="{{ bos_token }}Q")
    weights = read_weights(new)
    write_weights(new / "model.safetensors", weights | {"lm_head.weight": -weights["lm_head.weight"]})
    hub.push_once_opened(old, new)
    from_hub, wanted = (
        tensorferry.generate(model, prompt=QUESTION, chat=True, max_tokens=8) for model in (hub.URL, old)
    )
    assert (from_hub["ids"], from_hub["text"]) == (wanted["ids"], wanted["text"])


def test_smollm2_answers(smollm2):
    question = "What is the capital of France?"
    report = tensorferry.generate(smollm2, prompt=question, chat=True, max_tokens=12)
    assert report["ids"] == stock_transformers.greedy(smollm2, prompt_of(smollm2, question, True), 12)
    assert "Paris" in report["text"]


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('a system message comes first') }}", "a system message comes first"),
        ("{% if %}", "cannot apply"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_be_applied(tiny, tmp_path, template, problem):
    with pytest.raises(tensorferry.Error, match=problem):
        tensorferry.generate(
            chat_model(tiny, tmp_path / "hf", chat_template=template), prompt="Hi", chat=True
        )


def test_chat_needs_a_prompt(tiny):
    assert "--prompt" in cli.error("generate", tiny("llama2"), "--ids", "5", "--chat")
