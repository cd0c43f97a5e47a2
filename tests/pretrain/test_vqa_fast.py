"""Where `vqa_fast` starts."""

from dataclasses import replace

import torch
from support.helpers import TINY, recipe, write_checkpoint
from support.pretrain_helpers import ANSWERS, write_vqa

from vlfast.methods import make_task
from vlfast.models.checkpoint import load_checkpoint
from vlfast.train import train


def test_only_a_new_head_starts_at_the_answers_shares(tmp_path):
    data = write_vqa(tmp_path)
    text = write_checkpoint(tmp_path / "text", replace(TINY, two_stream=False))
    task = make_task(recipe("vqa_fast", data, text))
    votes = task.reader.table["votes"]
    shares = torch.tensor([(votes == label).mean() for label in range(len(ANSWERS))]).float()
    chances = task.model(task.reader.pack(torch.arange(8).numpy()).inputs).answers.sigmoid()
    torch.testing.assert_close(chances.mean(0), shares, atol=0.02, rtol=0)
    assert not make_task(recipe("vqa_pretrain", data, text)).model.answer_head.decoder.bias.any()

    train("vqa_fast", recipe("vqa_fast", data, text, steps=2, out=tmp_path / "run"))
    trained = load_checkpoint(tmp_path / "run").weights["answer_head.decoder.bias"]
    assert not torch.equal(trained, task.model.answer_head.decoder.bias)
    again = make_task(recipe("vqa_fast", data, tmp_path / "run"))
    assert torch.equal(again.model.answer_head.decoder.bias, trained)
