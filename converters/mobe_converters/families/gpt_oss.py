"""gpt-oss."""

from mobe_converters.families.declaration import Decoder, Family, windows_by_type

GPT_OSS = Family(
    model_type="gpt_oss",
    router="router",
    experts=None,
    decoder=lambda config: Decoder(
        windows=windows_by_type(config), clamped_gating=(config.swiglu_alpha, config.swiglu_limit)
    ),
)
