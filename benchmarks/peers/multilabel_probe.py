"""An expert's script for several labels: DINOv2's class token under one tuned logistic regression for each label.

python multilabel_probe.py train TABLE.csv HEAD.npz
python multilabel_probe.py predict TABLE.csv HEAD.npz > labels.csv

The table has the column `image`, and one column of 0 and 1 for each label.
"""

import sys

import numpy as np
import pandas as pd
from probe import extract_features


def train_probe(inputs, targets, head_path):
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import average_precision_score, precision_recall_curve
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import StandardScaler
    from threadpoolctl import threadpool_limits

    scaler, heads = StandardScaler().fit(inputs), []
    inputs = scaler.transform(inputs)
    with threadpool_limits(1):
        for _, target in targets.items():
            models = [LogisticRegression(C=C, class_weight="balanced", max_iter=300) for C in (0.001, 0.01, 0.1, 1)]
            scores = [cross_val_predict(model, inputs, target, cv=3, method="decision_function") for model in models]
            best_index = np.argmax([average_precision_score(target, values) for values in scores])
            precision, recall, thresholds = precision_recall_curve(target, scores[best_index])
            threshold = thresholds[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]
            model = models[best_index].fit(inputs, target)
            weight = model.coef_[0] / scaler.scale_
            heads.append([*weight, model.intercept_[0] - weight @ scaler.mean_, threshold])
    np.savez(head_path, heads=heads)


def predict_labels(inputs, targets, head_path):
    heads = np.load(head_path)["heads"]
    logits = inputs @ heads[:, :-2].T + heads[:, -2]
    rows = pd.DataFrame(1 / (1 + np.exp(-logits)), columns=[f"p_{name}" for name in targets])
    rows["labels"] = [";".join(targets.columns[mask]) for mask in logits >= heads[:, -1]]
    rows.to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    action, table_path, head_path = sys.argv[1:]
    table = pd.read_csv(table_path)
    features = extract_features(list(table.pop("image")), 224)
    {"train": train_probe, "predict": predict_labels}[action](features, table, head_path)
