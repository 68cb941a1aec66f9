"""A merge uses one step of the adapter's run, even if the run commits another meanwhile."""

from support import cli
from support.advancing_run import two_step_run
from support.conditions import assert_mentions
from support.preempted import stopped
from support.weights import assert_same_weights


def advancing_run(model, modules, hub, folder):
    """Returns a run of adapters, whose step 2 appears when `model` is first asked for on the Hub.

    A merge with `--config hub.URL` asks for it just after opening the adapter.
    """
    run, commit = two_step_run(model, modules, folder)

    def commit_and_answer(request, body):
        commit()
        return hub.answer(request, body)

    hub.revisions["main"], hub.api.answer = model, commit_and_answer
    return run


def test_the_text_model_and_the_tower_get_the_same_step(tiny, hub, tmp_path):
    model = tiny("qwen3.5")
    modules = ["model.language_model.layers.3.self_attn.o_proj", "model.visual.blocks.0.attn.qkv"]
    run = advancing_run(model, modules, hub, tmp_path)
    cli.convert(model, tmp_path / "wanted", "--to", "hf", "--adapter", run / "1")
    cli.convert(model, tmp_path / "text-model")
    cli.convert(tmp_path / "text-model", tmp_path / "merged", "--adapter", run, "--config", hub.URL)
    assert (run / "2").exists()
    assert_same_weights(tmp_path / "merged", tmp_path / "wanted")


def test_a_resume_does_not_go_on_with_the_newer_step(midsize, hub, tmp_path):
    run = advancing_run(midsize, ["model.layers.0.self_attn.o_proj"], hub, tmp_path)
    words = (midsize, tmp_path / "merged", "--to", "hf", "--adapter", run, "--config", hub.URL)
    stopped(*words)
    assert_mentions(cli.error("convert", *words, "--resume"), f"--adapter was {run / '1'}", str(run / "2"))
