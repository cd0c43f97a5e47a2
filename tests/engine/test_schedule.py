"""A schedule fits its run, and is the paper's at the paper's length."""

from dataclasses import replace

import pytest
from support.helpers import read_log, recipe

from vlfast.arguments import parse_recipe
from vlfast.errors import InputError
from vlfast.recipes import RECIPES
from vlfast.train import train
from vlfast.visdial.task import VisDialTask


@pytest.mark.parametrize("name", RECIPES)
def test_every_run_reaches_its_rate_and_no_update_is_wasted(name):
    for settings in RECIPES[name](), RECIPES[name]().at_demo_scale():
        for length in *range(1, 40), 101, 997:
            rates = [settings.rate(settings.lr, step, length) for step in range(1, length + 1)]
            assert max(rates) == settings.lr and min(rates) > 0


@pytest.mark.parametrize(
    ("name", "length", "warmup", "horizon", "floor", "every"),
    [
        ("visdial_base", 200_000, 10_000, 200_000, 1e-5, 10_000),
        ("visdial_text", 200_000, 10_000, 200_000, 1e-5, 10_000),
        ("visdial_dense", 2_000, 1_000, 20_000, 1e-5, 200),
        ("visdial_dense_nsp", 30, 15, 300, 1e-5, 3),
        ("visdial_base", 1_000, 50, 1_000, 1e-5, 50),
        ("cc_pretrain", 60_550, 6_055, 60_550, 0, 77),
        ("vcr_bert", 53_230, 10_000, 53_230, 0, 77),
    ],
)
def test_the_papers_schedules_and_their_scaled_forms(name, length, warmup, horizon, floor, every):
    settings = RECIPES[name]()
    for step in *range(1, length, length // 500 + 1), warmup, length - 1:
        share = min(step / warmup, (horizon - step) / (horizon - warmup))
        assert settings.rate(settings.lr, step, length) == max(floor, settings.lr * share)
    assert settings.validation_interval(length, epoch=77) == every


def test_numbers_that_the_user_gives_do_not_scale():
    flags = "--recipe visdial_dense --data d --warmup 8 --horizon 24 --validate-every 50 --min-lr 0"
    _, settings = parse_recipe([*flags.split(), "--patience", "3"])
    rates = [settings.rate(1.0, step, 30) for step in (2, 8, 16, 23, 24, 30)]
    assert rates == [0.25, 1, 0.5, 1 / 16, 1 / 32, 1 / 32]
    assert settings.validation_interval(30, epoch=7) == 50

    flags = "--recipe visdial_dense --data d --warmup 20% --horizon None --validate-every None"
    _, settings = parse_recipe(flags.split())
    assert [settings.rate(1.0, step, 30) for step in (3, 18)] == [0.5, 0.5]
    assert settings.validation_interval(30, epoch=7) == 7


@pytest.mark.parametrize("span", ["5 %", "-5%", "%", "nan%", "soon", -1])
def test_a_span_is_a_number_or_a_percentage(span):
    with pytest.raises(InputError, match="--warmup must be"):
        replace(RECIPES["visdial_base"](), warmup=span)


@pytest.mark.parametrize("name", ["visdial_base", "visdial_dense", "visdial_fast"])
def test_patience_acts_in_a_short_run(shards, tiny, tmp_path, monkeypatch, name):
    monkeypatch.setattr(VisDialTask, "validate", lambda self: {"mrr": 0.5, "ndcg": 0.5})
    train(name, recipe(name, shards, tiny, out=tmp_path, steps=4, patience=2))
    assert len(read_log(tmp_path)) == 3


def test_a_warm_up_that_outlasts_the_run_is_pointed_out(shards, tiny, tmp_path, capsys):
    train("visdial_fast", recipe("visdial_fast", shards, tiny, out=tmp_path, steps=1, warmup=4))
    assert [record["lr"] for record in read_log(tmp_path)] == [2.5e-5]
    assert "never reaches --lr" in capsys.readouterr().err
