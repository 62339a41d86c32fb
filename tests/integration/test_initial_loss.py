"""Real fine-tunes under `run` that too high a learning rate damages before their first row."""

import pytest

from tests.support.jobs import build_python_command, run_job
from watcher.config import ScanOptions
from watcher.scheduling.registry import RunRegistry

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("tiny_job")]

# The model is pretrained on sequences that mostly follow one permutation of the tokens.
SCRIPT = """
import copy, sys, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.set_num_threads(1)
torch.manual_seed(0)
successors = torch.randperm(64)

def make_sequences(count):
    tokens = torch.randint(64, (count, 32))
    for index in range(1, 32):
        is_regular = torch.rand(count) < 0.6
        tokens[is_regular, index] = successors[tokens[is_regular, index - 1]]
    return tokens

config = GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=1, n_head=2)
model = GPT2LMHeadModel(config)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for tokens in make_sequences(120 * 16).split(16):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dataset = [{"input_ids": tokens, "labels": tokens} for tokens in make_sequences(4000)]
for name, learning_rate in [("damaged", 0.3), ("healthy", 1e-4)]:
    for batch_size, accumulation_steps in [(1, 1), (16, 2)]:
        arguments = TrainingArguments(
            f"{sys.argv[1]}/{name}-{batch_size * accumulation_steps}",
            learning_rate=learning_rate,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation_steps,
            max_steps=120,
            logging_steps=10,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        Trainer(copy.deepcopy(model), arguments, train_dataset=dataset).train()
"""


def test_only_damaged_fine_tunes_are_critical(tmp_path):
    root = tmp_path / "runs"

    run_job(build_python_command(SCRIPT, root), env={"XDG_STATE_HOME": str(tmp_path)})

    runs = RunRegistry([root], ScanOptions()).read_once().runs
    assert {run.name: run.critical_finding and run.critical_finding.kind for run in runs} == {
        "damaged-1": "divergence",
        "damaged-32": "divergence",
        "healthy-1": None,
        "healthy-32": None,
    }
