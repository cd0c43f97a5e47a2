"""TAB-VCR and R2C against the released code's outputs, and against a plain definition."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.vcr_helpers import SMALL, write_released

import vlfast
from vlfast.engine.optimizer import Adam
from vlfast.engine.task import Group
from vlfast.errors import InputError
from vlfast.ops import lstm
from vlfast.ops.lstm import Columns, Envelope, Packing
from vlfast.recipes import tabvcr_answer
from vlfast.vcr.checkpoint import new_model
from vlfast.vcr.model import Config, Recurrence
from vlfast.vcr.model_inputs import Inputs, Text
from vlfast.vcr.released import released_key, released_state


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


class Golden:
    def __init__(self, golden, head, folder):
        self.tensors = load_file(golden.parent / "vcr" / f"{head}_tiny.safetensors")
        self.path = folder / "best.th"
        torch.save(self.under("weights/"), self.path)
        self.model = vlfast.vcr.load_model(self.path, "cpu")
        self.given = self.under("input/")

    def under(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def inputs(self, filler):
        given, texts = self.given, []
        objects, real = given["det_features"], given["box_mask"].bool()
        rows = torch.arange(real.numel()).view(real.shape)

        def both(name, *more):  # [sequences, 12, ...]
            parts = [given[f"{side}_{name}"].flatten(0, 1) for side in ("question", "answer")]
            return torch.cat([F.pad(part, (*more, 0, 12 - part.shape[1])) for part in parts])

        tags = both("tags").clamp(min=0) + rows[:, :1].repeat_interleave(4, 0).repeat(2, 1)
        lengths = both("mask").sum(1).numpy()
        for numbers in np.arange(len(lengths)).reshape(self.model.config.texts, -1):
            own = lengths[numbers]
            packing, owners, positions = Packing.of(own, Envelope(own) if filler else None)
            words = torch.from_numpy(numbers[owners] * 12 + positions)
            texts.append(Text(packing, words, tags.flatten()[words]))
        embeddings = both("bert", 0, 0).flatten(0, 1)
        return Inputs(embeddings, objects.flatten(0, 1), texts, rows.where(real, -1))

    def run(self, filler=False):
        logits = self.model(self.inputs(filler)).view(-1, 4)
        return logits, F.cross_entropy(logits, self.given["label"])


@pytest.mark.parametrize("filler", [False, True])
@pytest.mark.parametrize("path", ["stepwise", "cpu_kernel", "cudnn's call"])
@pytest.mark.parametrize(
    ("head", "mode"), [("tabvcr", "eval"), ("tabvcr", "train"), ("r2c", "eval")]
)
def test_logits_gradients_and_buffers(golden, tmp_path, monkeypatch, head, mode, path, filler):
    if other := {"stepwise": lstm.lstm_reference, "cudnn's call": lstm._lstm_cudnn}.get(path):
        monkeypatch.setattr(lstm, "lstm_cpu", other)
    case = Golden(golden, head, tmp_path)
    model = case.model.train(mode == "train")
    logits, loss = case.run(filler)
    loss.backward()
    close(logits, case.tensors[f"{mode}/logits"])
    close(loss[None], case.tensors[f"{mode}/loss"])
    grads = {released_key(name, model.config): p.grad for name, p in model.named_parameters()}
    close(grads, case.under(f"{mode}/grad/"))
    if mode == "train":
        state, buffers = (
            released_state(model.state_dict(), model.config),
            case.under("train/buffer/"),
        )
        used = [key for key in buffers if not key.startswith("image_BN")]
        assert len(used) == 9
        close({key: state[key] for key in used}, {key: buffers[key] for key in used})


def test_five_clipped_steps(golden, tmp_path):
    case, recipe = Golden(golden, "tabvcr", tmp_path), tabvcr_answer()
    group = Group(recipe.lr, recipe.weight_decay)
    adam = Adam(case.model.train(), lambda _: group, rule=recipe.adam, clip_norm=recipe.clip_norm)
    for step in range(5):
        loss = case.run()[1]
        adam.accumulate(loss)
        norm = adam.step(step + 1, lambda peak: peak, loss.detach())
        close(loss, case.tensors["steps/loss"][step])
        close(norm, case.tensors["steps/grad_norm"][step])


@pytest.mark.parametrize("head", ["tabvcr", "r2c"])
def test_score(golden, tmp_path, head):
    case = Golden(golden, head, tmp_path)
    given, model = case.given, case.model.train()
    for number, expected in enumerate(case.tensors["eval/logits"]):
        objects = given["det_features"][number][given["box_mask"][number].bool()]
        lists = [
            [
                values[real.bool()]
                for values, real in zip(
                    given[f"{side}_{name}"][number], given[f"{side}_mask"][number], strict=True
                )
            ]
            for side in ("question", "answer")
            for name in ("bert", "tags")
        ]
        close(model.score(objects, *lists), expected)
        close(model.score(objects, *(values[2:3] for values in lists)), expected[2:3])
    assert model.training


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objects": torch.zeros(3, 4)}, r"objects has shape \[3, 4\]"),
        ({"queries": []}, "one entry for each choice"),
        ({"responses": [torch.zeros(0, 6)]}, r"responses\[0\] has shape"),
        ({"queries": [torch.full((2, 6), math.nan)]}, "NaN"),
        ({"query_tags": [[0]]}, r"query_tags\[0\] must hold 2 integers"),
        ({"response_tags": [[0, 3]]}, "rows 0 to 2"),
        ({"response_tags": [[0, -2]]}, "Leave out padding"),
    ],
)
def test_score_checks_its_arguments(change, message):
    words, tags = [torch.zeros(2, 6)], [[0, 1]]
    good = {"queries": words, "query_tags": tags, "responses": words, "response_tags": tags}
    with pytest.raises(InputError, match=message):
        new_model(SMALL).score(**{"objects": torch.zeros(3, 10)} | good | change)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("downsample", [True, False])
def test_variants_follow_the_definition(shared, downsample):
    torch.manual_seed(0)
    model = new_model(replace(SMALL, shared_encoder=shared, downsample=downsample)).eval()
    objects = torch.randn(4, 10)
    words = [torch.randn(length, 6) for length in (3, 1, 7, 2, 9, 1)]
    tags = [torch.randint(4, (len(each),)) for each in words]

    rows = model.downsample(objects).relu() if downsample else objects
    encoders = [model.encoder if shared else model.query_encoder] * 3 + [model.encoder] * 3
    means = [
        encoder.lstm(torch.cat([each, rows[pointed]], 1))[0].mean(0)
        for encoder, each, pointed in zip(encoders, words, tags, strict=True)
    ]
    pairs = torch.cat([torch.stack(means[3:]), torch.stack(means[:3])], 1) / math.sqrt(1 + 1e-5)
    expected = model.output(model.mlp_norm(model.mlp(pairs).relu()))[:, 0]
    close(model.score(objects, words[:3], tags[:3], words[3:], tags[3:]), expected)


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (Config(), 4_728_321),
        (Config("r2c", mlp_width=1024), 11_549_187),
        (Config(shared_encoder=False), 4_728_321 + 3_149_824),
        (Config(downsample=False), 4_728_321 - 1_049_088 + 2 * 1024 * (2816 - 1280)),
    ],
)
def test_parameter_counts(config, count):
    with torch.device("meta"):
        state = released_state(new_model(config).state_dict(), config)
    buffers = "running_mean", "running_var", "num_batches_tracked"
    assert sum(t.numel() for key, t in state.items() if not key.endswith(buffers)) == count


@pytest.mark.parametrize("head", ["tabvcr", "r2c"])
def test_initialisers(head):
    torch.manual_seed(0)
    config = Config(head, feature_width=400, embedding_width=50, object_width=300, hidden=40)
    for name, value in new_model(config).named_parameters():
        if "weight_hh" in name:
            close(value.T @ value, torch.eye(40))
        elif "bias_hh" in name:
            assert value.tolist() == [0] * 40 + [1] * 40 + [0] * 80
        elif name.startswith("downsample") or value.dim() == 2:
            bound = 1 / 20 if name.startswith("downsample") else math.sqrt(6 / sum(value.shape))
            assert 0.97 * bound < value.abs().max() <= bound, name
        else:
            assert (value == name.endswith("norm.weight")).all(), name


def test_dropout_draws_one_mask_a_sequence(monkeypatch):
    monkeypatch.setattr("vlfast.vcr.model.lstm", lambda inputs, *_: inputs[0].values)
    torch.manual_seed(0)
    packing = Packing.of(np.array([3, 5, 3]))[0]
    dropped = Recurrence(4000, 2, 0.3)([Columns(torch.ones(11, 4000))], packing)
    masks = packing.mean(dropped)
    close(masks[packing.sequences], dropped)
    close(dropped.unique(), torch.tensor([0, 1 / 0.7]))
    assert (masks == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert (masks[0] != masks[2]).float().mean().item() == pytest.approx(0.42, abs=0.03)


def test_an_envelope_covers_its_batches_with_few_shapes():
    rng = np.random.default_rng(0)
    lengths = 1 + rng.gamma(4, 4, (20_000, 8)).astype(np.int64)
    lengths[:, :4] = lengths[:, :1]
    envelope, layouts, rows = Envelope(lengths.ravel()), {}, 0
    for batch in lengths[: 200 * 96].reshape(200, -1):
        packing = Packing.of(batch, envelope)[0]
        assert packing.sequences.bincount()[: len(batch)].tolist() == batch.tolist()
        shapes = len(packing.firsts), len(packing.sequences)
        assert layouts.setdefault(shapes, packing.steps) == packing.steps
        rows += len(packing.sequences) / batch.sum() / 200
    assert len(layouts) < 20
    assert rows < 1.25


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s.pop("query_BN.0.running_var"), "query_BN.0.running_var is missing"),
        (lambda s: s.pop("final_mlp.0.weight"), "lacks the matrices final_mlp.0.weight"),
        (lambda s: s.update({"extra.weight": torch.zeros(1)}), "extra.weight has no place"),
        (lambda s: s.update({"final_mlp.0.bias": torch.zeros(2)}), r"bias is \[2\], not \[9\]"),
        (
            lambda s: s.update({"detector.backbone.0.weight": torch.zeros(4, 3, 7, 7)}),
            "lacks the matrices detector.obj_down",
        ),
        (lambda s: s.update({"code": SMALL}), "more than tensors"),
    ],
)
def test_a_released_file_loads_whole_or_not_at_all(tmp_path, spoil, message):
    state = torch.load(write_released(tmp_path / "best.th"))
    torch.save({f"module.{key}": value for key, value in state.items()}, tmp_path / "parallel.th")
    assert vlfast.vcr.load_model(str(tmp_path / "parallel.th")).config == SMALL
    spoil(state)
    torch.save(state, tmp_path / "best.th")
    with pytest.raises(InputError, match=message):
        vlfast.vcr.load_model(tmp_path / "best.th")
