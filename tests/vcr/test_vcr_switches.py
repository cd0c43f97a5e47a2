"""A model refuses shards whose names or new tags were made the other way."""

from dataclasses import replace

import pytest
from support.helpers import TINY, write_checkpoint
from support.helpers import recipe as bert_recipe
from support.vcr_helpers import recipe
from support.vcr_released import GOLDEN, Released

from vlfast.errors import InputError
from vlfast.evaluate import Evaluation, run
from vlfast.methods import make_task

TEXT = replace(TINY, two_stream=False)
COMPUTED = dict.fromkeys(["answer_embeddings", "rationale_embeddings", "text_encoder"])


def save(task, folder):
    task.save(task.model.state_dict(), folder)
    return folder


@pytest.mark.parametrize("flag", ["--distinct-names", "--relaxed-matching"])
def test_tabvcr(tmp_path, flag, request):
    changes = COMPUTED | {"bert": write_checkpoint(tmp_path / "bert", TEXT), "device": "cpu"}
    if flag == "--relaxed-matching":
        request.getfixturevalue("nltk_data")
        changes = {"tag_pickles": None, "object_vocab": tmp_path / "vocabulary.txt"}
    released = Released(tmp_path, GOLDEN[:2])
    for name, flags in ("with", [flag]), ("without", []):
        details = released.shard(*flags, out=tmp_path / name, **changes).manifest.details
        assert details[flag[2:].replace("-", "_")] is bool(flags)

    def task(data, **settings):
        return make_task(recipe("tabvcr_answer", tmp_path / data, train_split="val", **settings))

    for own, other in ("with", "without"), ("without", "with"):
        model = save(task(own), tmp_path / f"model {own}")
        task(own, init=model)
        message = f"is sharded {other} {flag}, but .* made {own} it"
        with pytest.raises(InputError, match=f"{message}.*--adapt"):
            task(other, init=model)
        with pytest.raises(InputError, match=message):
            run(Evaluation(checkpoint=(model,), data=tmp_path / other, split="val", out=tmp_path))
        adapted = task(other, init=model, adapt=True).description
        assert adapted.described() == task(other).description.described()
    if flag == "--relaxed-matching":  # which a model that reads no new tags cannot see
        task("with", new_tags=False, init=save(task("without", new_tags=False), tmp_path / "plain"))


def test_bert(tmp_path):
    released = Released(tmp_path, GOLDEN[:2])
    text = {"answer_embeddings": None, "rationale_embeddings": None}
    released.shard("--distinct-names", out=tmp_path / "with", **text)
    released.shard(out=tmp_path / "without", **text)

    def task(data, init):
        return make_task(bert_recipe("vcr_bert", tmp_path / data, init, train_split="val"))

    model = save(task("with", write_checkpoint(tmp_path / "stock", TEXT)), tmp_path / "model")
    with pytest.raises(InputError, match="is sharded without --distinct-names"):
        task("without", model)
    with pytest.raises(SystemExit, match="Shard it with that flag"):
        released.shard(bert=model, device="cpu", **COMPUTED)
    released.shard("--distinct-names", bert=model, device="cpu", **COMPUTED)
