"""Running a network on held-out examples, and scoring it."""

from dataclasses import replace

import numpy as np
import torch

from tailwise.models.devices import DistributedContext, disable_tf32
from tailwise.models.network import Network
from tailwise.training.examples import Examples
from tailwise.training.inputs import TrainingData, TrainingPlan

_FEATURE_BATCH_SIZE = 1024


@torch.no_grad()
def compute_network_outputs(
    network: Network, examples: Examples, plan: TrainingPlan, context: DistributedContext, approximate: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logits (N, classes) and embeddings (N, width) that the exported model gives. Ranks share the work.

    `approximate` allows half precision, and skips the averaging over flips.
    """
    network.to(context.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    is_image = examples.inputs.ndim == 4
    batch_size = context.select_batch_size(plan.input_size) if is_image else _FEATURE_BATCH_SIZE
    starts = range(0, max(len(examples), 1), batch_size)
    batches = {}
    with context.autocast(approximate and is_image and plan.recipe.precision == "auto"), disable_tf32():
        for start in starts[context.rank :: context.world_size]:
            # Without examples, a placeholder row gives the empty results their width.
            rows = examples.row_indices[start : start + batch_size] if len(examples) else [0]
            inputs = torch.from_numpy(examples.inputs[rows]).to(context.device)
            outputs = network.compute_logits(inputs, average_flips=not approximate)
            batches[start] = [output[: len(examples)].cpu().numpy() for output in outputs]
    batches = {start: batch for gathered in context.all_gather(batches) for start, batch in gathered.items()}
    logits, embeddings = (np.concatenate([batches[start][index] for start in starts]) for index in (0, 1))
    return logits, embeddings


def validate_epoch(
    network: Network, data: TrainingData, plan: TrainingPlan, context: DistributedContext
) -> dict[str, float]:
    """Return the validation "score" with the prior removed, its standard "error", and the "raw_score"."""
    assert data.validation is not None
    labels = data.validation.labels
    logits = compute_network_outputs(network, data.validation, plan, context, approximate=True)[0]
    residual_prior = replace(plan.method, tau_after=0, retrain_epochs=0, tau_norm=0).residual_prior
    adjusted = logits - residual_prior * data.train.prior_logits
    return {
        "raw_score": data.task.compute_validation_score(labels, logits),
        "score": data.task.compute_validation_score(labels, adjusted),
        "error": data.task.compute_score_error(labels, adjusted),
    }
