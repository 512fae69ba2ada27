"""A tiny random model of any of transformers' kinds, with rows and labels for it."""

import torch

N_LABELS, N_ROWS = 5, 6
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size", "dim"], 32),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "hidden_dim"], 32),
    **dict.fromkeys(["d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    "head_dim": 16,
    "vocab_size": 100,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def build(kind, family, shrinks=True, **settings):
    """Return a model of a kind such as "TOKEN_CLASSIFICATION", and a family's name."""
    import transformers
    from transformers.models.auto import modeling_auto

    names = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")[family]
    model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    default = model_class.config_class()
    small = {
        k: v
        for k, v in SMALL.items()
        if shrinks and type(getattr(default, k, 0.0)) in (int, type(None))
    }
    config = model_class.config_class(num_labels=N_LABELS, **small | settings)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 10**8
    torch.manual_seed(0)
    return model_class(config).eval()


def rows_for(kind, config):
    """Return X and y. There are as many tokens as labels, so that both axes fit."""
    size = getattr(config, "image_size", 64)
    size = [size] * 2 if isinstance(size, int) else list(size)
    ids = torch.randint(3, 90, (N_ROWS, N_LABELS))
    ids[:, -1] = 2
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    y = torch.arange(N_ROWS) % N_LABELS
    if kind == "MULTIPLE_CHOICE":
        choices = {
            k: torch.stack([v, v.roll(1, 0), v.roll(2, 0)], 1) for k, v in text.items()
        }
        return choices, y % 3
    if kind == "TOKEN_CLASSIFICATION":
        return text, (ids % N_LABELS).masked_fill(ids < 20, -100)
    if kind == "SEMANTIC_SEGMENTATION":
        masks = torch.randint(N_LABELS + 1, (N_ROWS, *size))
        return {"pixel_values": torch.randn(N_ROWS, 3, *size)}, masks.where(
            masks < N_LABELS, 255
        )
    if kind.startswith(("IMAGE", "VIDEO")):
        frames = [config.num_frames] if kind.startswith("VIDEO") else []
        return {"pixel_values": torch.randn(N_ROWS, *frames, 3, *size)}, y
    if kind.startswith("AUDIO"):
        frames = torch.randint(N_LABELS, (N_ROWS, 12))
        return {
            "input_values": torch.randn(N_ROWS, 4000)
        }, frames if "FRAME" in kind else y
    if kind.startswith("TIME"):
        return {"past_values": torch.randn(N_ROWS, config.context_length, 1)}, y
    return text, y % 2 if kind.startswith("NEXT") else y


def own_loss(model, kind, X, y):
    """Return the model's loss, with y in the form that it wants."""
    y = torch.nn.functional.one_hot(y, N_LABELS).float() if "FRAME" in kind else y
    with torch.no_grad():
        return model(
            **X, **{"target_values" if "TIME" in kind else "labels": y}
        ).loss.item()
