"""Class counts and drift for a batch of unlabelled images."""

from contextlib import closing
from typing import TYPE_CHECKING, Any

from tailwise.artifacts.outputs import StoredOutputs
from tailwise.artifacts.run_directory import VALIDATION_OUTPUTS
from tailwise.config.reader import ReaderOptions
from tailwise.inference.summary import BatchSummary, Summarizer

if TYPE_CHECKING:
    from tailwise.api.classifier import Classifier


def create_summarizer(classifier: "Classifier") -> Summarizer:
    """Return the summarizer for a run's held-out outputs."""
    return Summarizer(classifier.manifest, StoredOutputs.decode_safetensors(classifier.read_file(VALIDATION_OUTPUTS)))


def summarize_batch(classifier: "Classifier", inputs: Any, options: ReaderOptions) -> dict[str, Any]:
    """Return the dictionary that `Classifier.summarize_batch` describes."""
    sources = (item.source for item in classifier.iter_inputs(inputs, options))
    with closing(BatchSummary(create_summarizer(classifier))) as summary:
        for result in classifier.select_predictor(options).iter_results(sources):
            summary.add_result(result)
        return summary.create_summary()
