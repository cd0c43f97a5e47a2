"""What --init carries from stage to stage, and ViLBERT's own files."""

import json
import re
from dataclasses import asdict, replace

import pytest
import torch
from safetensors.torch import load_file
from support.helpers import TINY, TOKENIZER, recipe, write_checkpoint
from support.parity import close, inputs
from support.pretrain_helpers import ANSWERS, write_cc, write_json, write_vqa

from vlfast.errors import InputError
from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint, load_text_encoder
from vlfast.models.model import Model
from vlfast.models.released import released_keys
from vlfast.pretrain.vqa import head_answers
from vlfast.recipes import vqa_pretrain
from vlfast.train import train

SECOND_STREAM = [
    "encoder.region_embedding",
    "encoder.vision_layers",
    "encoder.connections",
    "text_pooler",
    "match_head",
    "vision_pooler",
    "region_head",
]


@pytest.fixture
def sizes(tmp_path):
    return write_json(tmp_path / "sizes.json", asdict(TINY))


@pytest.fixture
def stage(tmp_path, capsys):
    """Trains a step. Returns the result, and what it reported, having checked that."""

    def run(name, data, init, before=None, **changes):
        settings = recipe(name, data, init, steps=2, max_steps=1, out=tmp_path / name, **changes)
        capsys.readouterr()
        start = make_task(settings).model.state_dict()
        lines = re.findall(r"^  (Carried over|Dropped|New): (.*)\.$", capsys.readouterr().err, re.M)
        report = {kind: [] if text == "nothing" else text.split(", ") for kind, text in lines}

        def listed(kind, weight):
            return any(f"{weight}.".startswith(f"{part}.") for part in report[kind])

        before = before or load_checkpoint(init, settings.model_config).weights
        for weight in start.keys() | before.keys():
            kept = (
                weight in start and weight in before and torch.equal(start[weight], before[weight])
            )
            assert listed("Carried over", weight) == kept
            assert listed("Dropped", weight) == (weight in before and not kept)
            assert listed("New", weight) == (weight in start and not kept)
        train(name, replace(settings, validate_start=False))  # so that best/ is the trained step
        return tmp_path / name, report["Dropped"], report["New"]

    return run


@pytest.fixture
def folders(tmp_path):
    for name in "cc", "vqa":
        (tmp_path / name).mkdir()
    return write_cc(tmp_path / "cc"), write_vqa(tmp_path / "vqa")


def test_bert_to_cc_to_vqa_to_visdial_to_dense(stage, folders, shards, sizes, tmp_path):
    text = load_checkpoint(write_checkpoint(tmp_path / "text", replace(TINY, two_stream=False)))
    bert = tmp_path / "bert"
    TOKENIZER.save(bert)
    torch.save(released_state(text), bert / "pytorch_model.bin")
    write_json(bert / "config.json", {"model_type": "bert", **asdict(text.config)})

    given = {"before": load_text_encoder(str(bert)).weights, "text_encoder": str(bert)}
    cc, dropped, new = stage("cc_pretrain", folders[0], None, model_config=sizes, **given)
    assert (dropped, new) == (["match_head", "text_pooler"], SECOND_STREAM)
    vqa, *report = stage("vqa_pretrain", folders[1], cc)
    assert report == [[], ["answer_head"]]
    base, *report = stage("visdial_base", shards, vqa)
    assert report == [["answer_head"], []]
    dense, *report = stage("visdial_dense", shards, base)
    assert report == [[], []]
    limits = load_checkpoint(dense).inputs  # are not VQA's
    assert (limits["max_length"], limits["max_regions"]) == (256, None)


def test_language_only_to_two_stream(stage, shards, sizes, tiny):
    text, dropped, new = stage("visdial_text", shards, tiny)
    assert (sorted(dropped), new) == (sorted(SECOND_STREAM), ["text_pooler", "match_head"])
    _, dropped, new = stage("visdial_base", shards, text, model_config=sizes)
    assert (dropped, new) == (["match_head", "text_pooler"], SECOND_STREAM)


@pytest.mark.parametrize(("order", "changed"), [(1, []), (-1, ["answer_head"])])
def test_a_head_is_kept_only_for_the_same_answers(stage, folders, tmp_path, order, changed):
    config = replace(TINY, answers=len(ANSWERS))
    init = write_checkpoint(tmp_path / "init", config, answers=ANSWERS[::order])
    run, *report = stage("vqa_pretrain", folders[1], init, adapt=True)
    assert report == [changed, changed]
    assert load_checkpoint(run).inputs["answers"] == ANSWERS


def released_state(checkpoint):
    """As BERT and ViLBERT save it: with no prefix, and without the extra segments."""
    state = {}
    for name, weight in checkpoint.weights.items():
        keys = released_keys(name, checkpoint.config.two_stream)
        if name.endswith("segments"):
            state[keys[0]] = weight[:2]
        else:
            state |= dict(zip(keys, weight.chunk(3) if len(keys) == 3 else [weight], strict=True))
    return state


def test_vilberts_vqa_file_needs_its_list_of_answers(folders, sizes, tmp_path, capsys):
    ours = load_checkpoint(write_checkpoint(tmp_path / "init", replace(TINY, answers=len(ANSWERS))))
    torch.save(released_state(ours), tmp_path / "pytorch_model_19.bin")
    given = {"model_config": sizes, "text_encoder": str(tmp_path / "init"), "adapt": True}
    settings = recipe("vqa_pretrain", folders[1], tmp_path / "pytorch_model_19.bin", **given)
    head = make_task(settings).model.answer_head
    assert torch.equal(head.decoder.weight, ours.weights["answer_head.decoder.weight"])
    assert "Taking the classes of" in capsys.readouterr().err

    start = load_checkpoint(settings.init, sizes)
    split = make_task(settings).shard_source
    split.manifest.details["built_answers"] = True  # so in an order that the file cannot have
    with pytest.raises(InputError, match="does not say what its 6 answers are"):
        head_answers(start, split)


@pytest.mark.parametrize(("layout", "answers"), [("vilbert_cc", 0), ("vilbert_vqa", 3129)])
def test_vilberts_files_load_at_full_size(golden, tmp_path, capsys, layout, answers):
    shapes = json.loads((golden / "state_dict_keys.json").read_text())[layout]
    state = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}
    torch.save(state, tmp_path / "pytorch_model_9.bin")
    checkpoint = load_checkpoint(tmp_path / "pytorch_model_9.bin")
    assert checkpoint.config.answers == answers
    assert checkpoint.weights.keys() == Model(checkpoint.config).state_dict().keys()
    assert not capsys.readouterr().err


def test_the_answer_head_matches_vilberts(golden, tmp_path):
    head = load_file(golden / "vqa_head.safetensors")
    state = load_file(golden / "vilbert_weights.safetensors")
    state |= {key: value for key, value in head.items() if key.startswith("vil_prediction.")}
    torch.save(state, tmp_path / "vqa.bin")
    model = load_checkpoint(tmp_path / "vqa.bin", golden / "vilbert_config.json").scoring_model()
    io = load_file(golden / "vilbert_io.safetensors")
    logits = model(inputs(io, io["in.mlm_labels"] >= 0, io["in.region_labels"] == 1)).answers
    close(logits, head["out.logits"])
    close(vqa_pretrain().loss(logits, head["in.targets"]).mean(), head["out.loss"])
