"""A real training job that runs in seconds: a tiny GPT-2 on synthetic data, with fault injection.

python examples/tiny_job.py OUTPUT_DIR --steps 100 --nan-at 45 --callback
"""

import argparse
import time

import torch
import transformers

VOCABULARY_SIZE = 64
SEQUENCE_LENGTH = 32


class FaultInjector(transformers.TrainerCallback):
    """Injects faults into training.

    The weights become NaN at step `nan_at`, and the learning rate is multiplied by 100 at step
    `lr_jump_at`. Each step is delayed by `step_seconds`.
    """

    def __init__(self, nan_at=None, lr_jump_at=None, step_seconds=0):
        self.nan_at = nan_at
        self.lr_jump_at = lr_jump_at
        self.step_seconds = step_seconds

    def on_step_begin(self, args, state, control, model, lr_scheduler, **kwargs):
        time.sleep(self.step_seconds)
        step = state.global_step + 1
        if step == self.nan_at:
            next(model.parameters()).data.fill_(float("nan"))
        if step == self.lr_jump_at:
            lr_scheduler.base_lrs = [base_lr * 100 for base_lr in lr_scheduler.base_lrs]


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def generate_dataset(sample_count, seed):
    """Sample sequences from one fixed Markov chain, so the loss decreases to a positive minimum."""
    logits = 3 * torch.randn(VOCABULARY_SIZE, VOCABULARY_SIZE, generator=create_generator(0))
    transition_matrix = logits.softmax(dim=1)
    generator = create_generator(seed)
    columns = [torch.randint(VOCABULARY_SIZE, (sample_count,), generator=generator)]
    while len(columns) < SEQUENCE_LENGTH:
        probabilities = transition_matrix[columns[-1]]
        columns.append(torch.multinomial(probabilities, 1, generator=generator)[:, 0])
    return [{"input_ids": tokens, "labels": tokens} for tokens in torch.stack(columns, dim=1)]


def compute_accuracy(prediction):
    predicted_ids = prediction.predictions[:, :-1].argmax(axis=-1)
    return {"accuracy": float((predicted_ids == prediction.label_ids[:, 1:]).mean())}


def create_trainer(output_dir, callbacks=(), sample_count=8000, **overrides):
    """Create a `Trainer` with `sample_count` training samples. `overrides` are its arguments."""
    defaults = {
        "max_steps": 600,
        "learning_rate": 3e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 20,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 128,
        "logging_steps": 5,
        "eval_strategy": "steps",
        "eval_steps": 25,
        "save_steps": 50,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    training_args = transformers.TrainingArguments(str(output_dir), **(defaults | overrides))
    transformers.set_seed(training_args.seed)
    model_config = transformers.GPT2Config(
        vocab_size=VOCABULARY_SIZE,
        n_positions=SEQUENCE_LENGTH,
        n_embd=48,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(model_config),
        training_args,
        train_dataset=generate_dataset(sample_count, seed=1),
        eval_dataset=generate_dataset(128, seed=2),
        compute_metrics=compute_accuracy,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--nan-at", type=int, help="set the weights to NaN at this step")
    parser.add_argument(
        "--lr-jump-at", type=int, help="multiply the learning rate by 100 at this step"
    )
    parser.add_argument("--step-seconds", type=float, default=0, help="delay added to each step")
    parser.add_argument("--callback", action="store_true", help="write a live log")
    options = parser.parse_args()
    callbacks = [FaultInjector(options.nan_at, options.lr_jump_at, options.step_seconds)]
    if options.callback:
        # Imported here, because the job must also run where trainer-watcher is not installed.
        from watcher.callback import WatcherCallback

        callbacks.append(WatcherCallback())
    create_trainer(options.output_dir, callbacks, max_steps=options.steps).train()


if __name__ == "__main__":
    main()
