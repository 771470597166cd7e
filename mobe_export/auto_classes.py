"""Tells transformers' auto classes of MoBE checkpoints, whenever they are imported."""

from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from mobe_converters.checkpoints.names import MODEL_TYPE
from mobe_runtime.errors import MobeError


def _register_config(module: ModuleType) -> None:
    config = type("MobeConfig", (module.PreTrainedConfig,), {"model_type": MODEL_TYPE})
    module.AutoConfig.register(MODEL_TYPE, config, exist_ok=True)


def _register_model(module: ModuleType) -> None:
    class MobeForCausalLM:
        """Only a loader: what it gives is the family's own class."""

        config_class = _config_class()

        @staticmethod
        def from_pretrained(name: str, **options: Any) -> Any:
            from mobe_converters.pretrained import load_pretrained

            return load_pretrained(name, **options)

        @staticmethod
        def _from_config(*_: Any, **__: Any) -> Any:
            raise MobeError("A MoBE model needs its weights. Use from_pretrained.")

    module.AutoModelForCausalLM.register(_config_class(), MobeForCausalLM, exist_ok=True)


def _config_class() -> Any:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    return CONFIG_MAPPING[MODEL_TYPE]


def register() -> None:
    """Importing transformers here would slow every command by seconds."""
    register_post_import_hook(_register_config, "transformers.models.auto.configuration_auto")
    register_post_import_hook(_register_model, "transformers.models.auto.modeling_auto")
