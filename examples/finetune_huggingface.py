"""Fine-tune a transformers model on a Hugging Face dataset, made from one subfolder per class.

python examples/finetune_huggingface.py FOLDER --model microsoft/resnet-50   # downloads it once
python examples/finetune_huggingface.py FOLDER --model DIR                   # offline, a saved one
python examples/finetune_huggingface.py FOLDER                               # offline, a new one
"""

import argparse
from functools import partial

import datasets
import torch
import transformers
from torchvision import transforms

import threadloader
from threadloader import DataLoader  # The one line that changes: it was torch.utils.data's.


def main():
    args = parse_args()
    torch.manual_seed(0)
    files = {"train": f"{args.folder}/**"}
    dataset = datasets.load_dataset("imagefolder", data_files=files, drop_labels=False)["train"]
    model, processor = load_model(args.model, dataset.features["label"].names)
    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(args.image_size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(processor.image_mean, processor.image_std),
        ]
    )
    dataset.set_transform(partial(prepare, recipe))
    loader = DataLoader(dataset, args.batch_size, shuffle=True, num_workers=args.workers)

    print(threadloader.verify(loader, batches=10))  # Once: are the batches equal, and how fast?

    model.to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(1, args.epochs + 1):
        total_loss = correct = 0
        for batch in loader:
            batch = {name: tensor.to(args.device) for name, tensor in batch.items()}
            output = model(**batch)
            optimizer.zero_grad()
            output.loss.backward()
            optimizer.step()
            total_loss += output.loss.detach() * len(batch["labels"])
            correct += (output.logits.argmax(1) == batch["labels"]).sum()
        loss, accuracy = total_loss / len(dataset), correct / len(dataset)
        print(f"epoch {epoch}: loss {loss:.4f}, train accuracy {accuracy:.1%}")
    if args.save:
        model.save_pretrained(args.save)
        processor.save_pretrained(args.save)


def prepare(recipe, rows):
    images = [recipe(image.convert("RGB")) for image in rows["image"]]
    return {"pixel_values": images, "labels": rows["label"]}


def load_model(name, classes):
    labels = {
        "id2label": dict(enumerate(classes)),
        "label2id": {label: number for number, label in enumerate(classes)},
    }
    models = transformers.AutoModelForImageClassification
    if name:
        model = models.from_pretrained(name, ignore_mismatched_sizes=True, **labels)
        return model, transformers.AutoImageProcessor.from_pretrained(name)
    small = transformers.ResNetConfig(hidden_sizes=[64, 128], depths=[1, 1], **labels)
    return models.from_config(small), transformers.ConvNextImageProcessor()


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--model", help="a name on the Hub or a folder (default: a small ResNet)")
    parser.add_argument("--save", metavar="DIR", help="where to write the trained model")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.0003)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


if __name__ == "__main__":
    main()
