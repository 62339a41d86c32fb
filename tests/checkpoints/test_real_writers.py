"""Validate checkpoints that transformers, PEFT and torch wrote."""

import os

import pytest

from tests.support.checkpoints import validate_directory
from watcher.checkpoints.validation import ValidationResult

pytestmark = pytest.mark.integration

WEIGHTS_ONLY_RESULT = ValidationResult(
    has_weights=True, weights_are_finite=True, is_resumable=False
)


@pytest.fixture
def model(tiny_job, tmp_path):
    return tiny_job.create_trainer(tmp_path / "unused", sample_count=1).model


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_transformers_shards(model, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path / "finite", max_shard_size="40KB")
    assert validate_directory(tmp_path / "finite") == WEIGHTS_ONLY_RESULT

    shard = sorted((tmp_path / "finite").glob("*.safetensors"))[1]
    shard.unlink()
    assert validate_directory(tmp_path / "finite").corruption == f"{shard.name} is missing"

    model.transformer.h[1].ln_2.bias.data.fill_(float("nan"))
    model.save_pretrained(tmp_path / "nan", max_shard_size="40KB")
    assert validate_directory(tmp_path / "nan").weights_are_finite is False


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_peft_adapters(model, tmp_path):
    peft = pytest.importorskip("peft")
    peft_model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"]))
    peft_model.add_adapter("reference", peft.LoraConfig(target_modules=["c_attn"]))

    peft_model.save_pretrained(tmp_path / "valid")
    assert validate_directory(tmp_path / "valid") == WEIGHTS_ONLY_RESULT

    peft_model.save_pretrained(tmp_path / "empty", ["default"], state_dict={})
    corruption = validate_directory(tmp_path / "empty").corruption
    assert corruption == "adapter_model.safetensors contains no tensors"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torch_distributed_checkpoint(model, tmp_path):
    torch = pytest.importorskip("torch")
    distributed_checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    directory = tmp_path / "checkpoint"
    for name in ("pytorch_model_fsdp_0", "optimizer_0"):
        distributed_checkpoint.save(
            model.state_dict(), checkpoint_id=directory / name, no_dist=True
        )
    torch.save({}, directory / "scheduler.pt")
    assert validate_directory(directory) == ValidationResult(has_weights=True, is_resumable=True)

    shard = directory / "optimizer_0/__0_0.distcp"
    os.truncate(shard, shard.stat().st_size - 1)
    assert validate_directory(directory).corruption == "optimizer_0/__0_0.distcp is truncated"
