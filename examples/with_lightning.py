import lightning
import torch
from digits import build_model, counts, evaluate_model, train_set
from torch.utils.data import DataLoader

import tailwise


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build_model()
        self.criterion = tailwise.OLMLoss(alpha=2.0, class_counts=counts)  # was: torch.nn.CrossEntropyLoss()

    def training_step(self, batch):
        inputs, labels = batch
        return self.criterion(self.model(inputs), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


classifier = Classifier()
trainer = lightning.Trainer(max_epochs=15, devices=1, barebones=True)
trainer.fit(classifier, DataLoader(train_set, batch_size=32, shuffle=True))
score = evaluate_model(classifier.model)
