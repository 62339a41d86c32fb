"""A real GRPO job that runs in seconds: a tiny policy learns to generate even digits.

python examples/tiny_grpo.py OUTPUT_DIR --steps 100 --reward-fails-at 45 --callback
"""

import argparse
import time

import datasets
import tokenizers
import transformers
import trl

from watcher.callback import WatcherCallback

DIGITS = [str(digit) for digit in range(10)]
COMPLETION_LENGTH = 6


class EvenDigitReward:
    """A reward function: the fraction of even digits in a completion.

    From step `fails_at`, every reward is `failure_reward`. Each call is delayed by `step_seconds`.
    """

    __name__ = "even_digits"  # TRL derives the log keys from this name.

    def __init__(self, fails_at=None, failure_reward=0.0, step_seconds=0):
        self.fails_at = fails_at
        self.failure_reward = failure_reward
        self.step_seconds = step_seconds

    def __call__(self, completions, trainer_state, **kwargs):
        time.sleep(self.step_seconds)
        if self.fails_at is not None and trainer_state.global_step + 1 >= self.fails_at:
            return [self.failure_reward] * len(completions)
        return [
            sum(map(completion.count, "02468")) / COMPLETION_LENGTH for completion in completions
        ]


def create_tokenizer():
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<end>", *DIGITS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    )


def create_trainer(output_dir, reward_function=None, callbacks=(), **overrides):
    """Create a `GRPOTrainer`. `overrides` are fields of its `GRPOConfig`."""
    defaults = {
        "max_steps": 100,
        "learning_rate": 1e-3,
        "per_device_train_batch_size": 16,
        "num_generations": 8,
        "max_completion_length": COMPLETION_LENGTH,
        "logging_steps": 2,
        "save_steps": 20,
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    training_args = trl.GRPOConfig(str(output_dir), **(defaults | overrides))
    transformers.set_seed(training_args.seed)
    model_config = transformers.GPT2Config(
        vocab_size=len(DIGITS) + 2,
        n_positions=16,
        n_embd=32,
        n_layer=1,
        n_head=2,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
    )
    prompts = [f"{first_digit} {second_digit}" for first_digit in DIGITS for second_digit in DIGITS]
    trainer = trl.GRPOTrainer(
        transformers.GPT2LMHeadModel(model_config),
        reward_funcs=reward_function or EvenDigitReward(),
        args=training_args,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=create_tokenizer(),
        callbacks=list(callbacks),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--reward-fails-at", type=int, help="set every reward to 0 from this step")
    parser.add_argument("--step-seconds", type=float, default=0, help="delay added to each step")
    parser.add_argument("--callback", action="store_true", help="write a live log")
    options = parser.parse_args()
    reward_function = EvenDigitReward(options.reward_fails_at, step_seconds=options.step_seconds)
    callbacks = [WatcherCallback()] if options.callback else []
    create_trainer(options.output_dir, reward_function, callbacks, max_steps=options.steps).train()


if __name__ == "__main__":
    main()
