"""Each client trains a LightningModule with Lightning's own Trainer, on its own DataLoader.

pip install ".[torch]" lightning
"""

import logging

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import covey
from covey import learning

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)


def make_loader(client_id):
    """Points about a centre of the client's own, labelled by whether they lie in a circle."""
    number = int(client_id)
    points = torch.randn(60 + 20 * number, 2, generator=torch.Generator().manual_seed(number))
    points += torch.tensor([number / 2 - 0.5, 0])
    return DataLoader(TensorDataset(points, (points.norm(dim=1) < 1.2).long()), 16, shuffle=True)


def loaded(weights):
    module = Classifier()
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return module


def fit(weights, loader, info):
    module = loaded(weights)
    trainer = lightning.Trainer(max_epochs=info.settings["epochs"], **QUIET)
    trainer.fit(module, loader)
    return module.state_dict(), len(loader.dataset), trainer.callback_metrics


def evaluate(weights, loader, info):
    [metrics] = lightning.Trainer(**QUIET).validate(loaded(weights), loader, verbose=False)
    return len(loader.dataset), metrics


def main(rounds=5):
    torch.manual_seed(0)
    model = learning.from_functions(
        Classifier().state_dict(), fit=fit, evaluate=evaluate, settings={"epochs": 5}
    )
    run = covey.program.train(
        learning.build_fed_avg(model),
        covey.data.ClientData.from_function(["0", "1", "2"], make_loader),
        rounds=rounds,
        evaluate=learning.build_federated_evaluation(model),
        eval_data=covey.data.ClientData.from_function(["3"], make_loader),
    )
    print(f"Accuracy at a client that never trained: {run.history[-1]['eval']['accuracy']:.2f}")
    return run


if __name__ == "__main__":
    main()
