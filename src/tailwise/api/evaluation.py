"""The result type of `Classifier.evaluate`."""

from typing import Any

_SUMMARY_KEYS = ("balanced_accuracy", "mean_average_precision", "macro_f1", "micro_f1", "accuracy")


class Evaluation(dict[str, Any]):
    """The scores that `evaluate --json` prints. Keys are also attributes: `scores.balanced_accuracy`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __repr__(self) -> str:
        scores = ", ".join(f"{name}={self[name]:.3f}" for name in _SUMMARY_KEYS if self.get(name) is not None)
        overlap = f", overlap_images={self['overlap_images']}" if self.get("overlap_images") else ""
        return f"Evaluation({scores}, images={self['images']}{overlap})"

    def _repr_html_(self) -> str:
        from tailwise.report.page import render_notebook_html

        return render_notebook_html(self)
