from digits import counts, evaluate_model, train_set
from transformers import ResNetConfig, ResNetForImageClassification, Trainer, TrainingArguments

import tailwise

config = ResNetConfig(num_channels=1, num_labels=10, embedding_size=32, hidden_sizes=[64], depths=[1])
model = ResNetForImageClassification(config)
trainer = Trainer(
    model,
    TrainingArguments(
        "runs/trainer",
        num_train_epochs=12,
        learning_rate=5e-3,
        per_device_train_batch_size=32,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=[{"pixel_values": image.view(1, 8, 8), "labels": label} for image, label in train_set],
    # The one added argument. Dividing the sum by num_items_in_batch keeps gradient accumulation correct.
    compute_loss_func=lambda out, labels, num_items_in_batch: (
        tailwise.olm_cross_entropy(out.logits, labels, 2.0, class_counts=counts, reduction="sum") / num_items_in_batch
    ),
)
trainer.train()
score = evaluate_model(lambda inputs: model.cpu().eval()(inputs.view(-1, 1, 8, 8)).logits)
