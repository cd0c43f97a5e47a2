"""VCR's sharding command. Only parsed flags load the code that does the work."""

from typing import Annotated

import tyro

from vlfast.vcr.prepare.flags import VcrInputs


def vcr(inputs: Annotated[VcrInputs, tyro.conf.arg(name="")]) -> None:
    """Shards one split of Visual Commonsense Reasoning."""
    from vlfast.data.overlap import report_new_split
    from vlfast.vcr.prepare.sharding import shard_vcr

    shard_vcr(inputs)
    report_new_split(inputs.out, inputs.split)
