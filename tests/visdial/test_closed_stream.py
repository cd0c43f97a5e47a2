"""A second stream that is added closed leaves the text model as it was, and then learns."""

from dataclasses import asdict, replace

import pytest
import torch
from support.helpers import TINY, recipe, updates, write_checkpoint
from support.pretrain_helpers import write_json

from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.models.config import EncoderConfig
from vlfast.train import train
from vlfast.visdial.export import export
from vlfast.visdial.scoring import score_rounds

TEXT = replace(TINY, num_hidden_layers=4, two_stream=False)


def scores(task):
    return score_rounds(task.model.eval(), task.reader, task.items, 1000, 1)


@pytest.mark.parametrize("connections", [None, (0, 4), (2, 2)])
@pytest.mark.parametrize("attention", ["joint", "shared"])
def test_it_changes_no_score_and_can_be_dropped_again(shards, tmp_path, attention, connections):
    text, given = write_checkpoint(tmp_path / "text", TEXT), {"attention": attention}
    expected = scores(make_task(recipe("visdial_text_fast", shards, text, **given)))
    assert expected.std(1).min() > 1e-4
    if connections:
        sizes = replace(
            TEXT, two_stream=True, t_biattention_id=connections, v_biattention_id=(0, 1)
        )
        given["model_config"] = write_json(tmp_path / "sizes.json", asdict(sizes))
    both = recipe("visdial_fast", shards, text, max_steps=0, out=tmp_path / "both", **given)
    train("visdial_fast", both)
    for name in "visdial_fast", "visdial_text_fast":
        task = make_task(recipe(name, shards, tmp_path / "both", attention=attention))
        assert task.model.config.two_stream == (name == "visdial_fast")
        torch.testing.assert_close(scores(task), expected)


def test_training_opens_it_and_resuming_does_not_close_it_again(shards, tmp_path):
    text = write_checkpoint(tmp_path / "text", TEXT)
    settings = recipe("visdial_fast", shards, text, steps=4, lr=1e-2, weight_decay=0.0)
    before = make_task(settings).model.state_dict()
    train("visdial_fast", replace(settings, out=tmp_path / "whole"))
    for stop in 2, None:
        train("visdial_fast", replace(settings, out=tmp_path / "resumed", max_steps=stop))
    whole, resumed = (load_checkpoint(tmp_path / n / "last").weights for n in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    stream = "encoder.region_", "encoder.vision_", "encoder.connections", "vision_pooler"
    assert not [n for n in whole if n.startswith(stream) and torch.equal(whole[n], before[n])]


def test_the_papers_recipes_add_the_papers_stream(shards, tmp_path):
    task = updates(recipe("visdial_base", shards, write_checkpoint(tmp_path, TEXT))).task
    assert (task.model.config.v_hidden_size, task.model.config.fusion_method) == (1024, "mul")
    assert all(link.text.attended.linear.weight.any() for link in task.model.encoder.connections)


def test_it_is_sized_to_the_text_encoder():
    for text, width, head in (16, 64, 32), (384, 512, 64), (768, 1024, 128), (2048, 1024, 128):
        config = EncoderConfig(two_stream=False, hidden_size=text, num_attention_heads=1)
        both = config.with_vision(closed=True)
        assert both.v_hidden_size == both.bi_hidden_size == both.v_intermediate_size == width
        assert both.head_widths[1:] == [head, head]


def test_export_refuses_its_scorer(tmp_path):
    folder = write_checkpoint(tmp_path / "model", replace(TINY, fusion_method="scale"))
    with pytest.raises(InputError, match="started closed"):
        export(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
