"""The contribution of each feature view and of α to the linear probe, in cross-validation on a training directory.

python benchmarks/ingredients.py DIRECTORY

With TAILWISE_CACHE_DIR set to a cache that side_by_side.py has filled, no features are recomputed.
"""

import sys
from dataclasses import replace

from tailwise.config.reader import ReaderOptions
from tailwise.config.train import TrainConfig
from tailwise.data.audit import audit_dataset
from tailwise.data.readers.registry import read_with_test
from tailwise.models.devices import DistributedContext
from tailwise.tasks.registry import MULTICLASS
from tailwise.training.dataset import list_training_classes, select_examples
from tailwise.training.inputs import RuntimeOptions, TrainingData
from tailwise.training.linear_probe.head import fit_head
from tailwise.training.linear_probe.trainer import LinearProbeTrainer
from tailwise.training.linear_probe.transform import fit_feature_transform
from tailwise.training.registry import select_stored_size

if __name__ == "__main__":
    config, runtime = TrainConfig(mode="frozen"), RuntimeOptions(context=DistributedContext("auto"))
    images = read_with_test(sys.argv[1], None, ReaderOptions())
    audited = audit_dataset(images, lambda typical_size: select_stored_size(config, typical_size))
    train = select_examples(audited, "train", list_training_classes(audited))
    data = TrainingData(train=train, task=MULTICLASS, typical_size=audited.typical_size)
    plan = LinearProbeTrainer.create_plan(config, data)
    prepared = LinearProbeTrainer(data, runtime).prepare_features(plan)
    views = list(prepared.backbone.views.items())
    for count in (1, len(views) - 1, len(views)):
        transform, inputs = fit_feature_transform(prepared.features, dict(views[:count]), 0, runtime.context.device)
        trials = fit_head(replace(data, train=inputs), transform, plan, runtime).trials
        for trial in (trials[0], min(trials, key=lambda trial: trial.loss)):
            print(f"up to {views[count - 1][0]}, alpha {trial.alpha:g}: {trial.score:.1%}, log loss {trial.loss:.3f}")
