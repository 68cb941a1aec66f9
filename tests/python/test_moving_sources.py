"""The processes of a job read one version of a source, even if they would each find another."""

import os
import shutil
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import qwix
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import tensorferry
from support import cli, processes
from support.conditions import assert_mentions
from support.forked import forked
from support.weights import adapter_of, edited, flatten, nest, read_weights, write_weights
from tensorferry._lora_restore import LoraRestore


def sharded(*shape):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    return jax.make_array_from_callback(shape, sharding, lambda box: np.zeros(shape, np.float32)[box])


def own_values(array):
    return np.unique(array.addressable_shards[0].data).tolist()


def adapted(array=sharded):
    layer = dict(kernel=array(4, 4), kernel_lora_a=array(4, 2), kernel_lora_b=array(2, 4))
    return dict(params=dict(layer=layer))


def base(value):
    return dict(params=dict(layer=dict(kernel=np.full((4, 4), value, np.float32))))


def filled(folder, value):
    folder.mkdir(parents=True)
    write_weights(folder / "model.safetensors", dict(w=np.full((4, 4), value, np.float32)))
    return folder


def restore_from_hub(index, url, cache=None):
    os.environ.pop("HF_HUB_OFFLINE", None)
    if cache and index == 1:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(cache))
    try:
        return own_values(tensorferry.restore(url, dict(w=sharded(4, 4)))["w"])
    except tensorferry.Error as error:
        return str(error)


def test_a_push_to_the_hub_while_the_processes_open_it(hub, tmp_path):
    hub.push_once_opened(filled(tmp_path / "old", 1), filled(tmp_path / "new", 2))
    assert processes.run(2, restore_from_hub, hub.URL) == [[1], [1]]


def embedding_by_config(_, call, model, url, shape):
    os.environ.pop("HF_HUB_OFFLINE", None)
    target = dict(params=dict(params=dict(token_embedder=dict(embedding=sharded(*shape)))))
    if call == "load_state with factors":
        target["params"]["params"]["decoder"] = adapted()["params"]
    if call == "restore":
        state = tensorferry.restore(model, target, config=url, partial=True)
    else:
        state = tensorferry.load_state(target, hf_path=model, config=url, partial=True).state
    return np.asarray(state["params"]["params"]["token_embedder"]["embedding"].addressable_shards[0].data)


@pytest.mark.parametrize("call", ["restore", "load_state", "load_state with factors"])
def test_a_push_to_the_repository_of_the_config(call, hub, tiny, tmp_path):
    model = tiny("llama2")
    embedding = read_weights(model)["model.embed_tokens.weight"].astype(np.float32)
    hub.push_once_opened(model, edited(model, tmp_path / "new", num_hidden_layers=9))
    shards = processes.run(2, embedding_by_config, call, model, hub.URL, embedding.shape)
    np.testing.assert_array_equal(np.concatenate(shards), embedding)


def resume_by_config(_, run, target, url):
    os.environ.pop("HF_HUB_OFFLINE", None)
    with tensorferry.CheckpointManager(run) as manager:
        return tensorferry.load_state(target, manager=manager, config=url).state


def test_a_push_to_the_repository_of_the_config_while_a_run_resumes(hub, tiny, tmp_path):
    model, weights = tiny("llama2"), {}
    for layout in ("scanned", "unscanned"):
        cli.convert(model, tmp_path / layout, "--layout", layout)
        weights[layout] = tensorferry.restore(tmp_path / layout)["params"]
    with tensorferry.CheckpointManager(tmp_path / "run") as manager:
        manager.save(1, weights["scanned"])
    hub.push_once_opened(model, edited(model, tmp_path / "new", model_type="unknown"))
    target = jax.tree.map(np.zeros_like, weights["unscanned"])
    for state in processes.run(2, resume_by_config, tmp_path / "run", target, hub.URL):
        jax.tree.map(np.testing.assert_array_equal, state, weights["unscanned"])


def restore_without_the_hub(_, path, url):
    os.environ.pop("HF_HUB_OFFLINE", None)
    restored = tensorferry.restore(path, adapted(), config=url)
    loaded = tensorferry.load_state(adapted(), adapter_path=path, hf_path=url).state
    return [own_values(state["params"]["layer"]["kernel"]) for state in (restored, loaded)]


def test_a_repository_that_is_not_needed_may_be_gone(hub, tmp_path):
    tensorferry.save(tmp_path / "whole", adapted(lambda *shape: np.full(shape, 3, np.float32)))
    assert processes.run(2, restore_without_the_hub, tmp_path / "whole", hub.URL) == [[[3], [3]]] * 2


def error_of_restore(*arguments):
    with pytest.raises(tensorferry.Error) as raised:
        embedding_by_config(*arguments)
    return str(raised.value)


def test_a_config_that_could_not_be_pinned_is_not_read_from_its_branch(hub, tiny):
    model = tiny("llama2")
    hub.revisions["main"], failures = model, [401]
    hub.api.answer = lambda request, body: failures.pop() if failures else hub.answer(request, body)
    shape = read_weights(model)["model.embed_tokens.weight"].shape
    for message in processes.run(2, error_of_restore, "restore", model, hub.URL, shape):
        assert_mentions(message, hub.URL, "401")
        assert "@0000" not in message


@forked
def error_of_base(url, adapter):
    os.environ.pop("HF_HUB_OFFLINE", None)
    with pytest.raises(tensorferry.Error) as raised:
        tensorferry.load_state(adapted(), hf_path=url, adapter_path=adapter)
    return str(raised.value)


def test_a_mistyped_branch_of_an_adapters_base_is_named(hub, tiny, tmp_path):
    hub.revisions["main"] = model = tiny("llama2")
    adapter = adapter_of(model, tmp_path / "adapter", ["model.layers.0.self_attn.o_proj"])
    assert_mentions(error_of_base(f"{hub.URL}@mian", adapter), f"{hub.URL}@mian", "404")


def test_a_host_whose_cache_has_an_older_commit_stops_the_restore(hub, tmp_path):
    hub.revisions["main"] = filled(tmp_path / "new", 2)
    cached = tmp_path / "cache/models--org--model"
    filled(cached / "snapshots" / ("a" * 40), 1)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    for message in processes.run(2, restore_from_hub, hub.URL, tmp_path / "cache"):
        assert_mentions(message, f"{hub.URL}@{hub.commit('main')} is not in")


def load_base_while_its_run_commits(index, run, unfinished):
    take_base = LoraRestore.take_base

    def take_base_late(*arguments):
        time.sleep(1)
        unfinished.rename(run / "2")
        return take_base(*arguments)

    with pytest.MonkeyPatch.context() as patches:
        if index == 1:
            patches.setattr(LoraRestore, "take_base", take_base_late)
        loaded = tensorferry.load_state(adapted(), weights_path=run)
    return own_values(loaded.state["params"]["layer"]["kernel"])


def test_an_adapters_base_is_one_step_of_its_run(tmp_path):
    run = tmp_path / "run"
    with tensorferry.CheckpointManager(run) as manager:
        for step in (1, 2):
            manager.save(step, base(step))
    unfinished = (run / "2").rename(tmp_path / "unfinished")
    first, second = processes.run(2, load_base_while_its_run_commits, run, unfinished)
    assert first == second in ([1], [2])


@forked
def test_an_adapters_base_needs_no_optimizer(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        items = dict(model_params=base(3), optimizer_state=dict(count=np.int32([1])))
        manager.save(
            1, args=ocp.args.Composite(**{name: ocp.args.PyTreeSave(tree) for name, tree in items.items()})
        )
    shutil.rmtree(tmp_path / "1/optimizer_state")
    loaded = tensorferry.load_state(adapted(), weights_path=tmp_path)
    assert own_values(loaded.state["params"]["layer"]["kernel"]) == [3]


@forked
def embedding_under_adapter(model, adapter, url):
    os.environ.pop("HF_HUB_OFFLINE", None)
    cli.convert(model, adapter.parent / "base")
    cli.convert(adapter, adapter.parent / "factors", "--to", "maxtext", "--config", model)
    base, factors = (tensorferry.restore(adapter.parent / name) for name in ("base", "factors"))
    factors = {name.removesuffix("/value"): factor for name, factor in flatten(factors).items()}
    target = dict(params=nest(flatten(base["params"]["params"]) | factors))
    state = tensorferry.load_state(target, hf_path=url, adapter_path=adapter).state
    return state["params"]["token_embedder"]["embedding"]


def test_a_peft_adapter_gets_the_weights_of_the_commit_whose_config_it_got(hub, tiny, tmp_path):
    model, name = tiny("llama2"), "model.embed_tokens.weight"
    hub.push_once_opened(model, edited(model, tmp_path / "new", lambda weights: weights[name].fill(0)))
    modules = [weight.removesuffix(".weight") for weight in read_weights(model) if "o_proj" in weight]
    embedding = embedding_under_adapter(model, adapter_of(model, tmp_path / "adapter", modules), hub.URL)
    np.testing.assert_array_equal(embedding, read_weights(model)[name])


@forked
def test_a_converted_base_is_recorded_whole_despite_a_mistyped_config(tiny, tmp_path):
    cli.convert(tiny("qwen3"), tmp_path / "base", "--to", "tunix")
    target = tensorferry.restore(tmp_path / "base") | dict(
        w_lora_a=np.zeros((4, 2)), w_lora_b=np.zeros((2, 4))
    )
    options = dict(weights_path=tmp_path / "base", lora=qwix.LoraRule(rank=2, alpha=4))
    expected = tensorferry.load_state(target, **options).lora["base"]
    assert expected["family"] == "qwen3"
    assert tensorferry.load_state(target, config=tmp_path / "nowhere", **options).lora["base"] == expected


def recorded_base(_, url):
    os.environ.pop("HF_HUB_OFFLINE", None)
    rule = qwix.LoraRule(rank=2, alpha=4)
    return tensorferry.load_state(adapted(), weights_path=url, lora=rule).lora["base"]["path"]


def test_an_adapter_records_the_commit_of_its_base(hub, tmp_path):
    tensorferry.save(tmp_path / "repository/base", base(1))
    hub.revisions["main"] = tmp_path / "repository"
    assert processes.run(2, recorded_base, f"{hub.URL}/base") == [f"{hub.URL}@{hub.commit('main')}/base"] * 2
