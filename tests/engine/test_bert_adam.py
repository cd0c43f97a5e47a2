"""ViLBERT's optimiser and schedules, and frozen parameters."""

from dataclasses import replace

import pytest
import torch
from support.helpers import TINY, random_model

from vlfast.engine.optimizer import Adam
from vlfast.engine.task import Group
from vlfast.models.released import released_keys
from vlfast.recipes import visdial_fast


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bert_adam_follows_its_formula_for_each_released_tensor(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    model = random_model(replace(TINY, answers=7)).to(device)
    rate, decay = 0.05, 0.3
    tensors = {
        name: [
            part.double().clone()
            for part in p.detach().flatten().chunk(len(released_keys(name, True)))
        ]
        for name, p in model.named_parameters()
        if not name.endswith("segments")  # two unequal tensors, of which one never has a gradient
    }
    moments = {id(part): [0, 0] for parts in tensors.values() for part in parts}
    optimizer = Adam(model, lambda _: Group(rate, decay), clip_norm=1.0, rule="bert")
    optimizer.reached = [True] * len(optimizer.names)
    clipped = []
    for step in range(1, 4):
        for name, parts in tensors.items():
            grads = [torch.randn_like(part) * 10 ** torch.randn(()).item() / 9 for part in parts]
            optimizer.gradients()[name].view(-1).copy_(torch.cat(grads))
            for part, grad in zip(parts, grads, strict=True):
                clipped.append(bool(grad.norm() > 1))
                grad = grad / max(grad.norm() + 1e-6, 1)
                mean, square = moments[id(part)]
                mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
                moments[id(part)] = mean, square
                part -= rate * (mean / (square.sqrt() + 1e-6) + decay * part)
        optimizer.step(step, lambda peak: peak, torch.zeros((), device=device))
    assert 0.2 < sum(clipped) / len(clipped) < 0.8
    for name, parts in tensors.items():
        torch.testing.assert_close(optimizer.weights()[name].flatten(), torch.cat(parts).float())


def test_the_rate_drops_after_12_and_16_of_20_epochs():
    settings = replace(visdial_fast(), schedule="drops", warmup=0.1)
    rates = [settings.rate(1.0, step, 20 * 7) for step in (7, 14, 84, 85, 112, 113, 140)]
    assert rates == pytest.approx([0.5, 1, 1, 0.1, 0.1, 0.01, 0.01])


def test_frozen_parameters_compute_in_bf16_and_are_saved_unchanged():
    model = random_model()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    model.encoder.requires_grad_(False)
    optimizer = Adam(model, lambda _: Group(0.1, 0.1), model.compute_parameters(), torch.bfloat16)
    loss = sum(parameter.float().sum() for parameter in model.parameters())
    optimizer.accumulate(loss)
    optimizer.step(1, lambda peak: peak, loss.detach())
    assert {parameter.dtype for parameter in model.compute_parameters()} == {torch.bfloat16}
    after = optimizer.weights()
    assert not any(".encoder." in key for key in optimizer.state())
    for name, weight in before.items():
        assert after[name].dtype == torch.float32
        assert torch.equal(after[name], weight) == name.startswith("encoder.")
