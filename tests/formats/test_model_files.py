"""An export carries the model's own files and lists them. Nothing else leaves, whatever links there are."""

import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from support import cli, crafted, stock_peft
from support.forked import forked
from support.weights import INDEX, edited

SECRET = b"hunter2"
CREDENTIALS = json.dumps(dict(type="service_account", version=1, private_key=SECRET.decode())).encode()
PRIVATE_KEY = b"-----BEGIN PRIVATE KEY-----\n" + SECRET + b"\n-----END PRIVATE KEY-----\n"
TEMPLATE = b"{% for message in messages %}{{ message.content }}{% endfor %}"
REAL_TOKENIZERS = Path(importlib.util.find_spec("maxtext").origin).parent / "assets/tokenizers"
PRIVATE = [
    "api_tokens.json",
    "classifier.model",
    "deepspeed_config.json",
    "license_key.txt",
    "modeling_unused.py",
    "secrets_config.json",
    "tokenizer.backup.json",
    "tokenizer_training_corpus.txt",
    "train.py",
    "vocabulary_notes.md",
    "additional_chat_templates/notes.txt",
]


@pytest.fixture
def model(tiny, tmp_path):
    return edited(tiny("qwen3"), tmp_path / "model")


def model_files(folder):
    names = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    return sorted(names - {"model.safetensors", "adapter_model.safetensors", "tensorferry.json"})


def export(source, *flags):
    """Converts to MaxText and back. Returns the first report, once both have proved true and discreet."""
    middle, back = source.parent / "maxtext", source.parent / "back"
    report = cli.convert(source, middle, *flags)
    assert report["files"] == model_files(middle / "0/items/huggingface")
    assert report["files"] == cli.convert(middle, back)["files"] == model_files(back)
    assert not [name for name in report["files"] if SECRET in (back / name).read_bytes()]
    assert SECRET.decode() not in json.dumps(report)
    return report


def link(path, target):
    path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def private_file(tmp_path, content):
    return crafted.write(tmp_path / "home", {"private": content}) / "private"


def save_tokenizer(folder, **options):
    letters = {letter: i for i, letter in enumerate(["<unk>", "a", "b", "ab"])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [("a", "b")]))
    core.model.save(str(folder))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", **options)
    tokenizer.chat_template = dict(default=TEMPLATE.decode(), tool_use="tools: " + TEMPLATE.decode())
    tokenizer.save_pretrained(folder)
    return tokenizer


@forked
def encode(folder, text):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder.parent / "modules")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True).encode(text)


def test_other_files_stay_behind_and_one_note_names_a_few(model):
    own = ["LICENSE-MODEL", "Notice", "USE_POLICY.md", "licence.txt", "tekken.json", "tokenizer.model.v3"]
    own += ["tiktoken.model", "video_preprocessor_config.json"]
    crafted.write(model, dict.fromkeys(PRIVATE, SECRET) | dict.fromkeys(own, b"public"))
    report = export(model)
    assert report["files"] == sorted([*own, "config.json"])
    (note,) = (note for note in report["notes"] if "not copied" in note)
    assert "api_tokens.json" in note
    assert note.endswith("and 5 more")
    assert report["warnings"] == []


@pytest.mark.parametrize("place", ["", "0", "0/items"])
def test_the_files_of_a_run_stay_behind(model, tmp_path, place):
    run = tmp_path / "run"
    cli.convert(model, run)
    shutil.rmtree(run / "0/items/huggingface")
    (run / "0/items/tensorferry.json").unlink()
    shutil.copy(model / "config.json", run / place)
    crafted.write(run / place, dict.fromkeys(PRIVATE[:3], SECRET))
    report = cli.convert(run, tmp_path / "back")
    assert report["files"] == model_files(tmp_path / "back") == ["config.json"]
    assert "not copied, since the model does not need them: " + ", ".join(PRIVATE[:3]) in report["notes"]


def test_the_report_lists_the_files_in_a_dry_run_and_in_text(model, tmp_path):
    (model / "LICENSE").write_text("public")
    assert cli.convert(model, tmp_path / "a", "--dry-run")["files"] == ["LICENSE", "config.json"]
    assert "model files: LICENSE, config.json\n" in cli.run("convert", model, tmp_path / "a").stdout
    assert cli.convert(model, tmp_path / "one.safetensors")["files"] == []


def test_a_processor_with_several_chat_templates_loads(model, tmp_path):
    marks = dict(boi_token="<boi>", eoi_token="<eoi>", image_token="<image>")
    tokenizer = save_tokenizer(model, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size=dict(height=28, width=28))
    transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template).save_pretrained(model)
    assert export(model)["files"] == model_files(model)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "back")
    assert processor.chat_template == tokenizer.chat_template
    assert processor.image_processor.size["height"] == 28
    assert processor.tokenizer.encode("ab") == [3]


CUSTOM_TOKENIZER = b"""
from transformers import PreTrainedTokenizer

from .letters import split


class Letters(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "letters.tiktoken"}

    def __init__(self, vocab_file, **options):
        self.letters = open(vocab_file).read()
        super().__init__(**options)

    vocab_size = property(lambda self: len(self.letters))

    def get_vocab(self):
        return {letter: i for i, letter in enumerate(self.letters)}

    def _tokenize(self, text):
        return split(text)

    def _convert_token_to_id(self, token):
        return self.letters.index(token)
"""


def test_code_goes_along_as_far_as_the_configs_and_its_imports_name_it(tiny, tmp_path):
    model = edited(
        tiny("qwen3"),
        tmp_path / "model",
        auto_map=dict(AutoModel="modeling_own.Own", AutoModelForCausalLM="other/repository--train.Own"),
        custom_pipelines=dict(pairs=dict(impl="pairs.Pairs", pt=["AutoModel"])),
    )
    own = {
        "tokenizer_config.json": dict(auto_map=dict(AutoTokenizer=["tokenization_own.Letters", None])),
        "tokenization_own.py": CUSTOM_TOKENIZER,
        "letters.py": b"from .deeper import split\n",
        "deeper.py": b"split = list\n",
        "letters.tiktoken": b"xyz",
        "modeling_own.py": b"import train\nif True:\n    from .pairs import Pairs\n",
        "pairs.py": b"from .modeling_own import Own\n# from .train import key\n",
    }
    crafted.write(model, own | dict.fromkeys(PRIVATE, SECRET))
    assert export(model)["files"] == sorted([*own, "config.json"])
    assert encode(tmp_path / "back", "zyx") == [2, 1, 0]


@pytest.mark.parametrize("content", [CREDENTIALS, PRIVATE_KEY], ids=["json", "key"])
def test_links_to_a_private_file_are_left_and_named(model, tmp_path, content):
    names = [
        "LICENSE",
        "added_tokens.json",
        "additional_chat_templates/tools.jinja",
        "chat_template.jinja",
        "generation_config.json",
        "merges.txt",
        "special_tokens_map.json",
        "tekken.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "vocab.txt",
    ]
    for name in names:
        link(model / name, private_file(tmp_path, content))
    report = export(model)
    assert report["files"] == ["config.json"]
    assert [warning.split()[0] for warning in report["warnings"]] == [str(model / name) for name in names]
    assert all("replace the link with a copy" in warning for warning in report["warnings"])


def test_a_link_inside_the_folder_must_end_at_a_model_file(model):
    crafted.write(model, {".env": SECRET, "LICENSE.md": b"public"})
    link(model / "LICENSE", model / ".env")
    link(model / "NOTICE", model / "LICENSE.md")
    report = export(model)
    assert report["files"] == ["LICENSE.md", "NOTICE", "config.json"]
    assert len(report["warnings"]) == 1


def test_linked_folders_are_no_way_around(model, tmp_path):
    home = crafted.write(tmp_path / "home", {"LICENSE": SECRET, "deploy.jinja": b"{{ host }} " + SECRET})
    link(model / "additional_chat_templates", home)
    assert "deploy.jinja" in export(model)["warnings"][0]
    carried = tmp_path / "maxtext/0/items/huggingface"
    shutil.move(carried / "config.json", home)
    shutil.rmtree(carried)
    link(carried, home)
    (carried.parent / "tensorferry.json").unlink()
    report = cli.convert(tmp_path / "maxtext", tmp_path / "again")
    assert report["files"] == model_files(tmp_path / "again") == ["config.json"]
    assert "LICENSE" in report["warnings"][0]


def test_links_to_real_configs_and_tokenizers_are_followed(tiny, model, tmp_path):
    real = shutil.copytree(tiny("qwen3"), tmp_path / "real")
    save_tokenizer(real)
    transformers.GenerationConfig(eos_token_id=2).save_pretrained(real)
    for name, asset in {
        "tokenizer.json": "qwen3-tokenizer/tokenizer.json",
        "tokenizer.model": "tokenizer.gemma3",
        "tokenizer.model.v3": "tokenizer.mistral-v3",
        "tiktoken.model": "tokenizer_llama3.tiktoken",
    }.items():
        link(real / name, REAL_TOKENIZERS / asset)
    names = [name for name in model_files(real) if not name.endswith((".safetensors", INDEX))]
    for name in names:
        link(model / name, real / name)
    report = cli.convert(model, tmp_path / "maxtext", "--vocab-size", 151_669)  # That of Qwen3's tokenizer.
    assert (report["files"], report["warnings"]) == (names, [])


@pytest.mark.parametrize("shared", [False, True], ids=["own-blobs", "shared-blobs"])
def test_the_hub_s_cache_and_links_into_it_are_followed(model, tmp_path, shared):
    (model / "LICENSE").write_text("public")
    repository = tmp_path / "hub/models--a--b"
    snapshot = repository / "snapshots/0123"
    store = tmp_path / "hub/blobs/00" if shared else repository / "blobs"
    crafted.write(tmp_path / "hub", {"blobs/.huggingface-shared-blobs": b"1"})
    for number, file in enumerate(sorted(model.iterdir())):
        blob = f"{number:064x}"
        crafted.write(store, {blob: file.read_bytes()})
        if shared:
            link(repository / "blobs" / blob, store / blob)
        link(snapshot / file.name, repository / "blobs" / blob)
        link(file, snapshot / file.name)
    link(repository / "blobs/planted", private_file(tmp_path, PRIVATE_KEY))
    link(snapshot / "NOTICE", repository / "blobs/planted")
    assert export(snapshot)["files"] == export(model)["files"] == ["LICENSE", "config.json"]


def test_dangling_links_pipes_and_devices_are_named(model):
    link(model / "tokenizer.json", model / "absent")
    link(model / "LICENSE", "/dev/null")
    os.mkfifo(model / "merges.txt")
    report = export(model)
    assert report["files"] == ["config.json"]
    named = {Path(warning.split()[0]).name for warning in report["warnings"]}
    assert named == {"LICENSE", "merges.txt", "tokenizer.json"}
    assert len(cli.report("check", model, status=1)["damaged"]) == 2


def test_the_folder_of_config_follows_the_same_rules(model, tmp_path):
    named = crafted.write(tmp_path / "named", {"train.py": SECRET, "NOTICE": b"public"})
    shutil.copy(model / "config.json", named)
    link(named / "tokenizer_config.json", private_file(tmp_path, CREDENTIALS))
    report = export(model, "--config", named)
    assert report["files"] == ["NOTICE", "config.json"]
    assert "tokenizer_config.json" in report["warnings"][0]
    link(named / "config.json", tmp_path / "home/private")
    message = cli.refusal(model, tmp_path / "output", "--config", named, "--model", "qwen3-0.6b")
    assert "config.json is left behind" in message


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", INDEX])
def test_an_error_does_not_quote_what_a_link_leads_to(model, tmp_path, name):
    if name == INDEX:
        (model / "model.safetensors").unlink()
    for content in (CREDENTIALS, b'"' + SECRET * 9 + b"\n"):
        link(model / name, private_file(tmp_path, content))
        message = cli.refusal(model, tmp_path / "output")
        assert name in message
        assert SECRET.decode() not in message
        assert str(int.from_bytes(content[:8], "little")) not in message


def test_adapters_and_merges_follow_the_same_rules(model, tmp_path):
    adapter = tmp_path / "adapter"
    stock_peft.make_adapter(model, adapter, [[1, 2]], tokens=320)
    crafted.write(adapter, {"train.py": SECRET, "chat_template.jinja": TEMPLATE})
    link(adapter / "tokenizer_config.json", private_file(tmp_path, CREDENTIALS))
    merge = (model, tmp_path / "merged", "--adapter", adapter, "--to", "hf")
    assert "tokenizer_config.json is left behind" in cli.refusal(*merge)
    copied = cli.convert(adapter, tmp_path / "copy", "--to", "safetensors")
    assert copied["files"] == model_files(tmp_path / "copy") == ["adapter_config.json", "chat_template.jinja"]
    assert any("tokenizer_config.json is left behind" in warning for warning in copied["warnings"])
    (adapter / "tokenizer_config.json").unlink()
    merged = cli.convert(*merge)
    assert merged["files"] == model_files(tmp_path / "merged") == ["chat_template.jinja", "config.json"]
    link(adapter / "adapter_config.json", tmp_path / "home/private")
    assert "is left behind" in cli.refusal(adapter, tmp_path / "output", "--to", "safetensors")
