"""`Trainer` and `peft`, with nothing changed for the device."""

import peft
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState

from support.architectures import _DECODER
from support.examples import example

pytestmark = pytest.mark.full


def test_the_example_learns_its_task(capsys):
    before, after = example("finetune").main(["--short"])
    assert "Training on tileweld" in capsys.readouterr().out
    assert after < before / 3


def trained(folder, dropout=0.0, resume=None, **options):
    hf.set_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_DECODER | {"num_hidden_layers": 1}, attention_dropout=dropout))
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_dropout=dropout, task_type="CAUSAL_LM"))
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(3, 211, (12, 9))]
    sizes = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    arguments = hf.TrainingArguments(folder, learning_rate=0.01, report_to="none", **sizes, **options)
    hf.Trainer(model, arguments, train_dataset=samples).train(resume)
    assert model.device.type == ("cpu" if options.get("use_cpu") else "tileweld")
    return {name: x.detach().cpu() for name, x in model.named_parameters() if x.requires_grad}


@pytest.fixture(autouse=True)
def _no_shared_state():
    """`accelerate` keeps its device and its precision for the whole process."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_it_follows_the_cpu(tmp_path):
    got = trained(tmp_path / "device", gradient_checkpointing=True)
    torch.testing.assert_close(got, trained(tmp_path / "cpu", use_cpu=True), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_resumed_run_with_dropout_ends_as_the_whole_one(precision, tmp_path):
    whole = trained(tmp_path, 0.2, **{precision: True})
    assert all(x.any() for x in whole.values())
    resumed = trained(tmp_path, 0.2, str(tmp_path / "checkpoint-2"), **{precision: True})
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
