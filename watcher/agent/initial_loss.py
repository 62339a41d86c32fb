"""Record the loss before the first update, without an extra forward pass."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

_IGNORED_LABEL = -100


def is_grouped_by_length(args: Any) -> bool:
    return bool(getattr(args, "group_by_length", False)) or (
        getattr(args, "train_sampling_strategy", None) == "group_by_length"
    )


def can_record_initial_loss(args: Any, state: Any) -> bool:
    # Grouping by length puts the longest samples in the first batch, which is then atypical.
    return state.global_step == 0 and not is_grouped_by_length(args)


class InitialLossRecorder:
    """Replaces `training_step` for the first step, to sum the losses as the Trainer's log does."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training_step = trainer.training_step
        self._is_instance_attribute = "training_step" in vars(trainer)
        self._losses: list[Any] = []
        self._local_token_count: Any = 0
        self._global_token_count: Any = None
        trainer.training_step = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):  # Before the call, which can remove `labels` from the inputs.
            if self._trainer.args.world_size > 1:
                _, inputs, token_count = args
                self._local_token_count += inputs["labels"].ne(_IGNORED_LABEL).sum()
                self._global_token_count = token_count
        loss = self._training_step(*args, **kwargs)
        self._losses.append(loss)
        return loss

    def __reduce__(self) -> Any:
        return getattr, (self._trainer, "training_step")

    def finish_recording(self) -> dict[str, Any] | None:
        """Restore `training_step`, and return the fields of the `initial_loss` event, if known."""
        trainer = self._trainer
        if vars(trainer).get("training_step") is self:
            del trainer.training_step
            if self._is_instance_attribute:
                trainer.training_step = self._training_step
        with suppress(Exception):
            args, loss = trainer.args, sum(map(float, self._losses))
            if self._global_token_count is not None and args.average_tokens_across_devices:
                # Each rank's loss is weighted by its share of the tokens. Undo that locally: a
                # collective operation would hang if only some ranks had this callback.
                share = float(self._local_token_count) / float(self._global_token_count)
                loss /= share * args.world_size
            if self._losses and math.isfinite(loss):
                batch_size = trainer.state.train_batch_size or args.train_batch_size
                return {"loss": loss, "samples": batch_size * len(self._losses)}
        return None
