"""The reader of `config.json`."""

import json

import pytest

from watcher.sources.model_config import ModelConfig, ModelConfigCache, ModelTask, read_model_config
from watcher.storage.local import LocalStorage

STORAGE = LocalStorage()
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "vocab_size": 99}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"architectures": ["LlamaForCausalLM"], "vocab_size": 99}, ("language_modeling", 99)),
        (
            {"architectures": ["LlavaForConditionalGeneration"], "text_config": {"vocab_size": 99}},
            ("language_modeling", 99),
        ),
        (CLASSIFIER, ("classification", 2)),
        (CLASSIFIER | {"id2label": dict.fromkeys("012", "")}, ("classification", 3)),
        (CLASSIFIER | {"problem_type": "regression"}, ("classification", None)),
        ({"task_type": "SEQ_CLS"}, ("classification", None)),
        ({"architectures": ["GPT2LMHeadModel"], "vocab_size": -1}, ("language_modeling", None)),
        ({"architectures": ["BertModel"]}, (None, None)),
        ({"architectures": 7}, (None, None)),
        ([], (None, None)),
    ],
)
def test_read_model_config(tmp_path, document, expected):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(document))

    assert read_model_config(STORAGE, str(path)) == expected


def test_directory_is_no_config(tmp_path):
    assert read_model_config(STORAGE, str(tmp_path)) == ModelConfig()


def test_cache_finds_adapter_config(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"task_type": "CAUSAL_LM"}')
    (state_path := tmp_path / "trainer_state.json").write_text("{}")

    config = ModelConfigCache(STORAGE).get_config(STORAGE.stat(str(state_path)), str(tmp_path))

    assert config.task is ModelTask.LANGUAGE_MODELING
