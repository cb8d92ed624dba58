from digits import build_model, counts, evaluate_model, test_set, train_set
from fastai.basics import DataLoaders, Learner
from fastai.callback import schedule  # noqa: F401 (it adds fit_one_cycle)

import tailwise

loaders = DataLoaders.from_dsets(list(train_set), list(test_set), bs=32, num_workers=0)
criterion = tailwise.OLMLoss(alpha=2.0, class_counts=counts)  # was: CrossEntropyLossFlat()
learner = Learner(loaders, build_model(), loss_func=criterion)
learner.fit_one_cycle(12, 2e-2)
score = evaluate_model(learner.model.cpu())
