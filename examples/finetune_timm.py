"""Fine-tune a timm model on a folder with one subfolder of images per class.

python examples/finetune_timm.py FOLDER --pretrained          # downloads the weights once
python examples/finetune_timm.py FOLDER --weights FILE        # offline, from your own weights
python examples/finetune_timm.py FOLDER                       # offline, from random weights
"""

import argparse

import timm
import torch
import torch.nn.functional as F

import threadloader


def main():
    args = parse_args()
    torch.manual_seed(0)
    dataset = timm.data.ImageDataset(args.folder)
    model = timm.create_model(
        args.model,
        pretrained=args.pretrained or bool(args.weights),
        pretrained_cfg_overlay={"file": args.weights} if args.weights else None,
        num_classes=len(dataset.reader.class_to_idx),
    ).to(args.device)
    config = timm.data.resolve_data_config({"img_size": args.image_size}, model=model)
    loader = timm.data.create_loader(
        dataset,
        config["input_size"],
        min(args.batch_size, len(dataset)),  # timm drops a last batch that is not full
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation=config["interpolation"],
        mean=config["mean"],
        std=config["std"],
        num_workers=args.workers,
        use_prefetcher=False,
    )

    print(threadloader.verify(loader, batches=10))  # Once: are the batches equal, and how fast?
    loader = threadloader.convert(loader)  # The one line that changes.

    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(loader))
    for epoch in range(1, args.epochs + 1):
        total_loss = correct = seen = 0
        for images, labels in loader:
            labels = labels.to(args.device)
            scores = model(images.to(args.device))
            loss = F.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            total_loss += loss.detach() * len(labels)
            correct += (scores.argmax(1) == labels).sum()
            seen += len(labels)
        print(f"epoch {epoch}: loss {total_loss / seen:.4f}, train accuracy {correct / seen:.1%}")
    if args.save:
        torch.save(model.state_dict(), args.save)


def parse_args():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--pretrained", action="store_true", help="start from timm's weights")
    parser.add_argument("--weights", metavar="FILE", help="start from the weights in this file")
    parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--image-size", type=int, help="(default: the model's)")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


if __name__ == "__main__":
    main()
