"""The sharding switches that change what a model sees, which must stay as they were in training."""

from vlfast.errors import InputError, flag


def require_switch(
    name: str, trained: bool | None, given: bool, model: str, shards: object, remedy: str = ""
) -> None:
    """`trained` is None for a model that has seen no VCR shards."""
    if trained not in (None, given):
        ours, theirs = ("with", "without") if given else ("without", "with")
        raise InputError(
            f"{shards} is sharded {ours} {flag(name)}, but {model} was trained on shards made "
            f"{theirs} it. Shard it {theirs} that flag. {remedy}".strip()
        )
