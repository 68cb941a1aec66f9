"""The guide for a pod, rehearsed with two processes, a tiny model and an emulator of Cloud Storage."""

import os
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from support import cli, launched, processes, stock_transformers
from support.guides import Reader, losses_in
from support.stock_maxtext import LOCAL, parse
from support.weights import read_config

HOSTS = 2
SMALL = dict(max_target_length=16, checkpoint_period=2, grain_worker_count=0, sharding_tolerance=1.0)


def write_data(folder):
    folder.mkdir()
    for host in range(HOSTS):
        rows = [f"Ferry {host} makes crossing number {row} today." for row in range(200)]
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), folder / f"{host}.parquet")


def train(host, reader, entry, file, flags):
    os.chdir(reader.folder)
    if "local_checkpoint_directory" in flags:
        local = reader.home / f"local-{host}"
        flags = flags | dict(local_checkpoint_directory=local, local_checkpoint_period=1)
    log = os.open(reader.home / f"log-{host}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    words = [file, *(f"{key}={value}" for key, value in flags.items())]
    return launched.enter(entry, words, True, log, None)


@pytest.mark.full
def test_a_run_resumes_from_its_bucket_and_is_exported_there(gcs, tiny, smollm2, tmp_path):
    model = shutil.copytree(tiny("qwen3", vocab_size=read_config(smollm2)["vocab_size"]), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, model)
    reader = Reader(tmp_path, {gcs.url: "gs://my-bucket"})
    reader.environment["BUCKET"] = gcs.url
    reader.publish("Qwen/Qwen3-8B", model)
    write_data(reader.folder / "data")
    trained = []

    def on_every_host(words):
        assert words[:3] == ["python", "-m", "tensorferry.maxtext"]
        entry, file, *arguments = words[3:]
        flags = parse(arguments) | LOCAL | SMALL | dict(steps=3 * (len(trained) + 1))
        statuses = processes.run(HOSTS, train, reader, entry, file, flags)
        log = (tmp_path / "log-0").read_text()
        assert statuses == [0] * HOSTS, log
        trained.append(list(losses_in(log)))
        return log

    reader.follow("pod.md", on_every_host)
    assert trained == [[0, 1, 2], [3, 4, 5]]
    assert [step["step"] for step in cli.report("steps", gcs / "runs/pod")["steps"]] == [0, 2, 4, 5]
    assert all(any((tmp_path / f"local-{host}").iterdir()) for host in range(HOSTS))
    exported = gcs.download("qwen3-8b-tuned", tmp_path / "exported")
    assert not cli.report("diff", exported, model, status=1)["equal"]
    assert stock_transformers.logits(exported, [[1, 2, 3]]) == pytest.approx(
        stock_transformers.logits(model, [[1, 2, 3]]), abs=0.2
    )
