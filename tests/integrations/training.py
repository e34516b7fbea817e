"""A Lightning run that records its batches, for one process and for two."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Recorder(lightning.LightningModule):
    def __init__(self, make_loader):
        super().__init__()
        self.make_loader, self.steps = make_loader, []
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, batch_index):
        self.steps.append((self.current_epoch, batch.tolist()))
        return (self.weight - batch[:, 1].float().mean() / (1 << 30)) ** 2

    def val_dataloader(self):
        return self.make_loader()

    def validation_step(self, batch, batch_index):
        self.log("first index", batch[0, 0].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(make_loader, folder=None, resume=None, in_hook=True, saving="step", **settings):
    """Three epochs. With a folder, checkpoints are saved there, named by their step."""
    model = Recorder(make_loader)
    when = {
        "step": {"every_n_train_steps": 1},
        "epoch": {"save_on_train_epoch_end": True},
        "validation": {"save_on_train_epoch_end": False},
    }[saving]
    savers = [ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)] if folder else []
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        logger=False,
        callbacks=savers,
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **{"limit_val_batches": 0, **settings},
    )
    trainer.fit(model, None if in_hook else make_loader(), ckpt_path=resume, weights_only=True)
    return {"steps": model.steps, "weight": model.weight.item()}


def epoch_rows(run, epoch):
    return [row for number, batch in run["steps"] if number == epoch for row in batch]
