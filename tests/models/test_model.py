"""The packed model against the naive one, in both modes and with many layer schedules."""

from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from support import naive
from support.helpers import TINY, random_model

from vlfast.errors import InputError
from vlfast.models.config import EncoderConfig
from vlfast.models.examples import Example, Image, Piece
from vlfast.models.losses import ranking_score
from vlfast.models.model import Model
from vlfast.models.packing import pack
from vlfast.ops.dispatch import extension
from vlfast.visdial.scoring import ScoringBatch
from vlfast.visdial.settings import InputSettings


def schedule(text_layers, vision_layers, text_ids, vision_ids, **changes):
    return replace(
        TINY,
        num_hidden_layers=text_layers,
        v_num_hidden_layers=vision_layers,
        t_biattention_id=text_ids,
        v_biattention_id=vision_ids,
        **changes,
    )


CONFIGS = {
    "published order": schedule(3, 2, (1, 2), (0, 1)),
    "connection first and last": schedule(2, 1, (0, 2), (0, 1)),
    "adjacent connections": schedule(3, 3, (1, 1), (2, 2), fusion_method="sum"),
    "no vision layers": schedule(1, 0, (0,), (0,)),
    "language only": replace(TINY, two_stream=False),
    "the text's scorer": schedule(4, 2, (1, 3), (0, 1), fusion_method="scale"),
}
MODELS = [
    (name, shared, option_layers)
    for name, config in CONFIGS.items()
    for shared in (False, True)
    for option_layers in [None, *range(1, config.num_hidden_layers if shared else 0)]
]


def random_round(rng, options):
    def tokens(longest):
        return rng.integers(TINY.vocab_size, size=rng.integers(1, longest + 1)).tolist()

    context, regions = tokens(40), rng.integers(1, 8)
    distinct = list({tuple(tokens(9)): None for _ in range(options)})
    image = Image(rng.normal(size=(regions, 8)), rng.uniform(size=(regions, 5)))
    return context, rng.integers(2, size=len(context)).tolist(), [list(o) for o in distinct], image


def example(model, context, segments, options, image):
    return Example(
        extension.Round(context, segments, options), image if model.config.two_stream else None
    )


@pytest.mark.parametrize("bucketed", [False, True])
@pytest.mark.parametrize(("name", "shared", "option_layers"), MODELS)
def test_logits_and_gradients_equal_a_pass_per_option(name, shared, option_layers, bucketed):
    rng = np.random.default_rng(len(name))
    model = random_model(CONFIGS[name]).double()
    rounds = [random_round(rng, options) for options in (1, 20, 4)]
    expected = torch.stack(
        [
            naive.logits(
                model,
                context,
                segments,
                option,
                *map(torch.tensor, (image.features, image.boxes)),
                shared,
                option_layers,
            )
            for context, segments, options, image in rounds
            for option in options
        ]
    )
    pieces = [Piece(example(model, *one), 0, len(one[2])) for one in rounds]
    actual = model(
        pack(pieces, shared, bucketed=bucketed, option_layers=option_layers).inputs
    ).match
    torch.testing.assert_close(actual, expected)

    weights = torch.randn_like(expected)
    parameters = [p for n, p in model.named_parameters() if "_head." not in n or "match" in n]
    grads = [torch.autograd.grad((out * weights).sum(), parameters) for out in (actual, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("settings", [("joint", None), ("shared", None), ("shared", 1)])
def test_a_score_depends_on_no_other_option_and_no_split(settings):
    inputs = InputSettings(attention=settings[0], option_layers=settings[1])
    rng = np.random.default_rng(0)
    model = random_model().double()
    context, segments, options, image = random_round(rng, 100)

    def scores(chosen, max_rows=10_000):
        one = example(model, context, segments, [options[i] for i in chosen], image)
        return ScoringBatch.of([one], inputs, max_rows).score(model)[0]

    everything = scores(range(len(options)))
    assert everything.std() > 0.001
    for count in len(options), 17, 1:
        chosen = rng.permutation(len(options))[:count]
        torch.testing.assert_close(scores(chosen), everything[chosen])
    torch.testing.assert_close(scores(range(len(options)), max_rows=70), everything)
    torch.testing.assert_close(scores([3, 5, 3]), everything[[3, 5, 3]])


def test_scores_are_float32_from_a_bf16_model():
    model = random_model()
    one = random_round(np.random.default_rng(1), 30)
    inputs = pack([Piece(example(model, *one), 0, len(one[2]))], shared=True).inputs
    precise = ranking_score(model(inputs).match)
    rough = ranking_score(model.compute_in(torch.bfloat16)(inputs).match)
    assert rough.dtype == torch.float32
    assert 0 < (rough - precise).abs().max() < 0.1 * precise.abs().max()


def test_the_published_size():
    live = sum(parameter.numel() for parameter in Model(EncoderConfig()).parameters())
    assert live == 250_090_109 - 11_059_200  # less the released tensors that nothing reads


def test_a_second_stream_suits_any_text_depth():
    assert EncoderConfig(two_stream=False).with_vision() == EncoderConfig()
    for layers, ids in (1, (0,)), (6, (3, 4, 5)), (24, tuple(range(18, 24))):
        text = EncoderConfig(two_stream=False, num_hidden_layers=layers)
        assert text.with_vision().t_biattention_id == ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"model_type": "roberta"}, "BERT's architecture"),
        ({"num_attention_heads": 5}, "multiple of"),
        ({"t_biattention_id": [6, 13, 8, 9, 10, 11]}, "ascend"),
        ({"t_biattention_id": [6]}, "same length"),
        ({"intermediate_size": "wide"}, "`int`.*intermediate_size"),
        ({"intermediate_size": 0}, "whole number"),
    ],
)
def test_bad_configs(change, message):
    with pytest.raises(InputError, match=f"sizes.json.*{message}"):
        EncoderConfig.from_json(asdict(EncoderConfig()) | change, "sizes.json")


def test_head_counts_are_never_assumed():
    with pytest.raises(InputError, match="lacks v_num_attention_heads"):
        EncoderConfig.from_json(
            {"hidden_size": 8, "num_attention_heads": 2, "v_hidden_size": 8}, ""
        )
