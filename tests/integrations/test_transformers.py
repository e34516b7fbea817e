import pytest
import torch

from tests.integrations.checks import assert_same_as_forked, no_processes
from tests.loaders import assert_same, forked_loader
from threadloader import DataLoader, install

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
datasets = pytest.importorskip("datasets")
pytest.importorskip("accelerate")

WORDS = ["[PAD]", "[MASK]", "[UNK]", *(f"w{number}" for number in range(32))]


def masking_collator(**options):
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]", unk_token="[UNK]"
    )
    return transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=0.4, seed=11, **options
    )


def sentences(tokenizer):
    """Sentence i is word i, over and over."""
    return [dict(tokenizer(f"w{number} " * 24)) for number in range(16)]


def masks(batches):
    return [str((batch["labels"] != -100).tolist()) for batch in batches]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("use", ["fresh", "used before", "shared by a closure", "numpy"])
def test_each_worker_masks_as_its_process_would(use, persistent):
    def make(kind):
        collator = masking_collator(return_tensors="np" if use == "numpy" else "pt")
        samples = sentences(collator.tokenizer)
        if use == "used before":
            collator(samples[:2])
        collate = (lambda batch: collator(batch)) if "closure" in use else collator
        return kind(samples, 2, collate_fn=collate, num_workers=2, persistent_workers=persistent)

    first, _ = assert_same_as_forked(lambda: make(forked_loader), lambda: make(DataLoader))
    assert len(set(masks(first))) == 8


def test_the_collator_is_as_before_on_other_threads():
    collator = masking_collator()
    samples = sentences(collator.tokenizer)
    list(DataLoader(samples, 2, collate_fn=lambda batch: collator(batch), num_workers=2))
    collator.create_rng()
    assert collator.generator.initial_seed() == 11
    assert masks([collator(samples)]) == masks([masking_collator()(samples)])


def train(folder, streaming=False, resume=None):
    seen = []

    class Recording(transformers.Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            seen.append(dict(inputs))
            return super().training_step(model, inputs, *args, **kwargs)

    transformers.set_seed(0)
    collator = masking_collator()
    dataset = datasets.Dataset.from_list(sentences(collator.tokenizer))
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 24}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    model = transformers.BertForMaskedLM(config)
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        max_steps=8,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        dataloader_pin_memory=False,
        save_steps=5,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    dataset = dataset.to_iterable_dataset(num_shards=2) if streaming else dataset
    trainer = Recording(model, arguments, data_collator=collator, train_dataset=dataset)
    trainer.train(resume_from_checkpoint=resume)
    return seen, list(model.state_dict().values())


@pytest.mark.parametrize("streaming", [False, True])
def test_the_trainer_ends_with_the_weights_that_forked_workers_give(tmp_path, streaming):
    with install(), no_processes():
        batches, weights = train(tmp_path / "ours", streaming)
    assert_same((batches, weights), train(tmp_path / "torch", streaming))
    for epoch in (batches[:4], batches[4:]):
        words = torch.cat([batch["labels"].amax(dim=1) for batch in epoch])
        assert sorted(words.tolist()) == list(range(3, 19))
        assert len(set(masks(epoch))) == 4


def test_the_trainer_resumes_as_with_forked_workers(tmp_path):
    with install(), no_processes():
        train(tmp_path)
        ours = train(tmp_path / "ours", resume=str(tmp_path / "checkpoint-5"))
    assert len(ours[0]) == 3
    assert_same(ours, train(tmp_path / "torch", resume=str(tmp_path / "checkpoint-5")))
