"""Checkpoints made ready to score."""

from collections.abc import Sequence

from vlfast.engine.device import choose_device, compute_dtype, quantised_format
from vlfast.engine.settings import Runtime
from vlfast.models.checkpoint import Checkpoint, load_checkpoint
from vlfast.models.model import Model
from vlfast.models.region_limit import with_max_regions
from vlfast.models.settings import Scoring
from vlfast.models.splitting import row_budget


def load_checkpoints(settings: Scoring) -> list[Checkpoint]:
    given = settings.model_config, settings.text_encoder, settings.recipe
    loaded = (load_checkpoint(path, *given) for path in settings.checkpoint)
    return [with_max_regions(checkpoint, settings.max_regions) for checkpoint in loaded]


def scoring_models(checkpoints: Sequence[Checkpoint], runtime: Runtime) -> tuple[list[Model], int]:
    """The models on the device, and how many rows a pass may have."""
    device = choose_device(runtime.device)
    dtype = compute_dtype(runtime.precision, device)
    quantised = quantised_format(runtime.precision, device)
    models = [one.scoring_model().compute_in(dtype, quantised).to(device) for one in checkpoints]
    return models, runtime.max_rows or min(row_budget(model, dtype, False) for model in models)
