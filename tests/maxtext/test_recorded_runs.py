"""A step of the launcher records its model, and exports with no flag as the model that was trained."""

import functools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import maxtext.trainers.post_train.sft.train_sft
import numpy as np
import pytest
from flax import nnx

from support import cli, launched, stock_maxtext, stock_transformers
from support.families import LLAMA3_SCALING
from support.forked import forked
from support.launched import SFT, TRAIN, sized
from support.stock_maxtext import FLOAT32
from support.weights import BF16, edited, read_config

IDS = [list(range(5, 89, 7))]
TEMPLATE = "{% for turn in messages %}<<{{ turn.content }}>>{% endfor %}"
LORA = {"lora.enable_lora": True, "lora.lora_rank": 4, "lora.lora_alpha": 8}
full = pytest.mark.full


def keep_last_logits(file):
    """In the child: has fine-tuning write the logits of the model that it saves last."""
    from tensorferry.maxtext import _tunix

    @functools.wraps(_tunix.CheckpointManager.save)
    def save(self, step, model, *args, stock=_tunix.CheckpointManager.save, **keywords):
        if keywords.get("force"):
            ids, positions = np.asarray(IDS), np.arange(len(IDS[0]))[None]
            np.save(
                file,
                nnx.jit(lambda model: model(ids, positions, np.ones_like(ids), enable_dropout=False))(model),
            )
        return stock(self, step, model, *args, **keywords)

    _tunix.CheckpointManager.save = save


def logits_of(export):
    """MaxText rounds a tied head to bfloat16 in any run, so transformers is given such a head."""

    def with_rounded_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].astype(BF16).astype("f4")

    if read_config(export).get("tie_word_embeddings"):
        export = edited(export, export.parent / "untied", with_rounded_head, tie_word_embeddings=False)
    return stock_transformers.logits(export, IDS)


def tuned(base, folder, **flags):
    """Fine-tunes with another rotary base and chat template, exports, and checks the export's logits."""
    flags |= FLOAT32 | dict(rope_max_timescale=777)
    before = functools.partial(keep_last_logits, folder / "logits.npy")
    run = launched.run(SFT, folder, before=before, steps=3, load_parameters_path=base, **flags)
    cli.convert(run.checkpoints, folder / "out", *["--dtype", "float32"] * ("lora.lora_rank" in flags))
    assert (folder / "out/chat_template.jinja").read_text() == TEMPLATE
    exported, own = logits_of(folder / "out"), np.load(folder / "logits.npy")
    print("largest difference of a logit:", np.abs(exported - own).max())
    np.testing.assert_allclose(exported, own, atol=1e-3)
    return run


def case(ordering, adapter, marks=full):
    return pytest.param(ordering, adapter, marks=marks, id=f"{ordering}-{'lora' if adapter else 'whole'}")


ORDERINGS = dict(halves={}, pairs=dict(rope_type="llama3.1"))
CASES = [case("halves", {}), case("pairs", {}), case("halves", LORA), case("pairs", LORA)]


@pytest.mark.parametrize(("ordering", "adapter"), [*CASES[:3], case("pairs", LORA, ())])
def test_an_export_gives_the_runs_own_logits(tiny, grain, tmp_path, ordering, adapter):
    base, data = tiny("llama2"), grain | dict(use_sft=False, chat_template=f"'{TEMPLATE}'")
    run = tuned(base, tmp_path, **ORDERINGS[ordering] | adapter | data)
    assert np.abs(stock_transformers.logits(base, IDS) - np.load(tmp_path / "logits.npy")).max() > 0.1
    # The base's config does not undo what the run changed.
    words = (
        [base, tmp_path / "again", "--adapter", run.checkpoints]
        if adapter
        else [run.checkpoints, tmp_path / "again"]
    )
    cli.convert(*words, "--to", "hf", "--config", base)
    assert read_config(tmp_path / "again")["rope_theta"] == 777
    assert (tmp_path / "again/chat_template.jinja").read_text() == TEMPLATE
    if adapter:
        cli.convert(base, tmp_path / "maxtext", "--adapter", run.checkpoints, "--allow", "mismatch")
        cli.convert(tmp_path / "maxtext", tmp_path / "later", "--config", base)
        assert read_config(tmp_path / "later")["rope_theta"] == 777
        assert "changed the model's config" in cli.refusal(run.checkpoints, tmp_path / "peft", "--to", "peft")


@full
@pytest.mark.parametrize(("ordering", "adapter"), CASES)
def test_smollm2(smollm2, tmp_path, ordering, adapter):
    turns = [dict(role="user", content="Who rows?"), dict(role="assistant", content="The ferryman.")]
    (tmp_path / "chats.json").write_text((json.dumps(dict(messages=turns)) + "\n") * 64)
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    data = dict(
        dataset_type="hf", hf_path="json", hf_train_files=tmp_path / "chats.json", train_split="train"
    )
    data |= dict(
        train_data_columns="[messages]", chat_template_path=tmp_path / "template.jinja", eval_interval=-1
    )
    tuned(smollm2, tmp_path, learning_rate=1e-4, **ORDERINGS[ordering] | adapter | data)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (smollm2 / "tokenizer.json").read_bytes()
    assert stock_transformers.chat(tmp_path / "out", "Hello").startswith("<<Hello>>")
    shutil.rmtree(tmp_path)


def allowing(words):
    return functools.partial(os.environ.update, TENSORFERRY_ALLOW=words)


@pytest.mark.parametrize("entry", [TRAIN, pytest.param(SFT, marks=full)])
def test_a_resume_needs_no_base_and_keeps_its_model(tiny, grain, tmp_path, entry):
    base = edited(tiny("qwen3"), tmp_path / "base")
    run = functools.partial(
        launched.run, entry, tmp_path, load_parameters_path=base, use_sft=False, **FLOAT32 | grain
    )
    run(steps=1, rope_max_timescale=777)
    shutil.rmtree(base)
    refused = run(steps=2, rope_max_timescale=999, status=2)
    assert "rope_max_timescale was 777, and is 999" in refused.log
    assert "TENSORFERRY_ALLOW=model" in refused.log
    resumed = run(steps=2)
    assert len(resumed.losses) == 1
    cli.convert(resumed.checkpoints, tmp_path / "out")
    assert read_config(tmp_path / "out")["rope_theta"] == 777


@full
def test_a_longer_context_is_allowed_and_recorded(tiny, tmp_path):
    run = functools.partial(launched.run, TRAIN, tmp_path, load_parameters_path=tiny("qwen3"), **FLOAT32)
    run(steps=1)
    yarn = dict(rope_type="yarn", rope_factor=4, original_max_position_embeddings=8)
    steps = run(steps=2, before=allowing("model"), **yarn).checkpoints
    cli.convert(steps, tmp_path / "out")
    assert read_config(tmp_path / "out")["rope_scaling"]["factor"] == 4
    arguments = cli.convert(steps, tmp_path / "weights", "--params-only")["maxtext_args"]
    own = stock_maxtext.logits(arguments, IDS, rope_interleave=False, rope_attention_scaling=False, **yarn)
    np.testing.assert_allclose(logits_of(tmp_path / "out"), own, atol=1e-4)


@full
def test_flags_that_were_not_given_follow_the_loaded_model(tiny, tmp_path):
    base = tiny("llama2", rope_theta=321.0, rms_norm_eps=1e-3)
    sizes = sized("llama3.1-8b", 48, 6, 2, 8, 72, 3) | dict(vocab_size=read_config(base)["vocab_size"])
    run = launched.run(TRAIN, tmp_path, steps=1, load_parameters_path=base, **sizes)
    cli.convert(run.checkpoints, tmp_path / "out", "--dtype", "bfloat16")
    assert read_config(tmp_path / "out") == read_config(base)


def test_a_run_from_scratch_exports_and_what_no_config_says_stops_it(tmp_path):
    flags = sized("llama3.1-8b") | FLOAT32 | dict(final_logits_soft_cap=0.0, attn_logits_soft_cap=1e4)
    run = launched.run(TRAIN, tmp_path, steps=1, **flags)
    assert "had attn_logits_soft_cap=10000" in cli.refusal(run.checkpoints, tmp_path / "out")
    cli.convert(run.checkpoints, tmp_path / "out", "--allow", "inexact")
    words = [f"{key}={value}" for key, value in (flags | dict(override_model_config=True)).items()]
    own = stock_maxtext.logits(words, IDS, load_parameters_path=run.checkpoints / "0/items")
    np.testing.assert_allclose(logits_of(tmp_path / "out"), own, atol=1e-4)


@full
@pytest.mark.parametrize(
    "family",
    [
        "olmo3",
        "gemma3",
        "gpt-oss",
        "deepseek3",
        "llama4",
        "qwen3.5-moe",
        "gemma4",
        "qwen3.5",
        "qwen3-next",
        "gemma4-e2b",
        "glm5.1",
    ],
)
def test_another_rotary_base_is_recorded_in_each_spelling(tiny, tmp_path, family):
    theta = {"global_rope_max_timescale" if "gemma4" in family else "rope_max_timescale": 777}
    run = launched.run(TRAIN, tmp_path, steps=1, load_parameters_path=tiny(family), **FLOAT32 | theta)
    cli.convert(run.checkpoints, tmp_path / "out")
    arguments = cli.convert(tmp_path / "out", tmp_path / "back")["maxtext_args"]
    assert "{}={}".format(*theta.popitem()) in arguments
    assert stock_transformers.logits(tmp_path / "out", IDS).shape[:2] == (1, len(IDS[0]))


@full
def test_a_step_of_stock_maxtext_does_not_undo_the_record(tiny, tmp_path):
    flags = launched.flags_of(cli.convert(tiny("qwen3"), tmp_path / "base")) | dict(rope_max_timescale=777)
    launched.run(TRAIN, tmp_path, steps=1, **flags)
    steps = launched.run(TRAIN, tmp_path, ours=False, steps=2, **flags).checkpoints
    assert "step 0 of its run records another model" in cli.refusal(
        steps, tmp_path / "out", "--config", tiny("qwen3")
    )
    launched.run(TRAIN, tmp_path, steps=3, **flags | dict(rope_max_timescale=None))
    cli.convert(steps, tmp_path / "out")
    assert read_config(tmp_path / "out")["rope_theta"] == 777


@full
def test_a_rotary_flag_either_acts_or_stops_the_run(tiny, tmp_path):
    base = edited(tiny("llama3.1"), tmp_path / "base", rope_scaling=LLAMA3_SCALING | dict(factor=32.0))
    run = functools.partial(launched.run, TRAIN, tmp_path, steps=1, load_parameters_path=base)
    assert "MaxText would ignore rope_type=yarn" in run(rope_type="yarn", status=2).log
    cli.convert(run(**{"tensorferry.rope": "null", "rope_use_scale": False}).checkpoints, tmp_path / "out")
    assert read_config(tmp_path / "out")["rope_scaling"] is None


@forked
def recorded_encoding(name, folder):
    """Returns a text's ids from the files that a run with the tokenizer `name` records, and MaxText's."""
    import transformers
    from maxtext.input_pipeline.tokenizer import build_tokenizer

    from tensorferry.maxtext import _tokenizer

    path, text = str(Path(maxtext.__file__).parent / "assets/tokenizers" / name), "Who rows the ferry?"
    flags = dict(tokenizer_path=path, tokenizer_type="sentencepiece", dataset_type="grain", add_bos=True)
    config = SimpleNamespace(**flags, tokenize_train_data=True, chat_template="")
    for file, content in _tokenizer.as_trained({"vocab.json": b"{}"}, config, ()).items():
        (folder / file).write_bytes(content)
    own = build_tokenizer(path, "sentencepiece", True, False, None).encode(text)
    return transformers.AutoTokenizer.from_pretrained(folder).encode(text), own


@pytest.mark.parametrize("name", ["tokenizer.llama2", pytest.param("tokenizer.gemma", marks=full)])
def test_a_sentencepiece_file_is_recorded_as_a_tokenizer_of_transformers(tmp_path, name):
    recorded, own = recorded_encoding(name, tmp_path)
    assert recorded == own
