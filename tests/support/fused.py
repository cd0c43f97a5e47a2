"""A model sized for the kernels, and a stand-in for CUDA graphs."""

from dataclasses import replace

import torch

from support.helpers import TINY


def sized(head_width):
    return replace(
        TINY,
        hidden_size=128,
        intermediate_size=256,  # which the feed_forward kernel takes
        num_attention_heads=128 // head_width,
        v_hidden_size=128,
        v_num_attention_heads=128 // head_width,
        bi_hidden_size=128,
        bi_num_attention_heads=128 // head_width,
    )


class Rerun:
    """Stands in for CUDA's capture without a GPU: a replay runs the work on its static inputs."""

    def __init__(self, device):
        pass

    def warm_up(self, work):
        return work()

    def capture(self, work):
        output = torch.empty(0)
        return lambda: setattr(output, "data", work()), output


def error(actual, exact):
    return (actual.double().cpu() - exact).norm().item()
