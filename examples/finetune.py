"""Teaches SmolLM2-135M a made-up task with LoRA, on Tileweld's device. It needs torch, transformers and peft.

python examples/finetune.py
python examples/finetune.py --short  # For a driver that runs on the CPU.

The task is to file an order under a code: "Order: 7 pears for Oslo." becomes "Oslo/pears/7".
Importing tileweld.torch is all that makes it use the device.
"""

import argparse
import itertools
import random
import tempfile
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers

import tileweld.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOODS = ("pears", "lamps", "boots", "nails", "books", "chairs", "ropes", "cups", "maps", "drums")
CITIES = ("Oslo", "Lima", "Cairo", "Paris", "Delhi", "Rome", "Quito", "Perth", "Seoul", "Bern")


def orders() -> list[tuple[str, str]]:
    """Each question with its answer, shuffled. No two are the same."""
    pairs = [
        (f"Order: {count} {goods} for {city}.\nCode:", f" {city}/{goods}/{count}")
        for count, goods, city in itertools.product(range(2, 10), GOODS, CITIES)
    ]
    random.Random(0).shuffle(pairs)
    return pairs


def tokenized(pairs: Sequence[tuple[str, str]], tokenizer: Any) -> list[dict[str, list[int]]]:
    """All have one length, so that every step has the same shapes. Only the answers count towards the loss."""
    tokens = [(tokenizer.encode(a), [*tokenizer.encode(b), tokenizer.eos_token_id]) for a, b in pairs]
    length, samples = max(len(question + answer) for question, answer in tokens), []
    for question, answer in tokens:
        padding = length - len(question + answer)
        inputs = question + answer + [tokenizer.eos_token_id] * padding
        samples.append({"input_ids": inputs, "labels": [-100] * len(question) + answer + [-100] * padding})
    return samples


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    """Gives the loss on the held-out samples, before and after."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--short", action="store_true", help="8 steps of 2 samples, in place of 100 of 16")
    parser.add_argument("--float16", action="store_true", help="train in mixed precision")
    parser.add_argument("--output", help="a folder to save the adapter in")
    options = parser.parse_args(arguments)
    steps, batch, held_out = (8, 2, 4) if options.short else (100, 16, 64)

    tileweld.torch.configure(fallback=False)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM"))
    samples = tokenized(orders(), tokenizer)

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            per_device_eval_batch_size=batch,
            learning_rate=2e-3,
            fp16=options.float16,
            dataloader_drop_last=True,
            logging_steps=steps // 4,
            save_strategy="no",
            report_to="none",
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=samples[held_out:], eval_dataset=samples[:held_out]
        )
        print(f"Training on {model.device}: {torch.tileweld.get_device_name()}")
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"The loss on {held_out} held-out samples went from {before:.3f} to {after:.3f}")
    if options.output:
        model.save_pretrained(options.output)
    return before, after


if __name__ == "__main__":
    main()
