"""What `verify` and `generate` need from other libraries: a reference from transformers, and a tokenizer."""

import os
from collections.abc import Sequence
from typing import Any

from tensorferry._errors import Error
from tensorferry._options import PathLike, checked, text_of

USUAL_TOKENS = 64


def load_tokenizer(content: bytes, name: str) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise Error("--prompt needs a tokenizer: pip install tokenizers") from None
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except Exception as error:  # The package raises nothing narrower.
        raise Error(f"cannot read {name}: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _layers_of(model: Any) -> Any:
    """Returns the decoder's layers. A PEFT model forwards the call to its base."""
    decoder = model.get_decoder()
    while not hasattr(decoder, "layers") and hasattr(decoder, "model"):
        decoder = decoder.model
    if not hasattr(decoder, "layers"):
        raise Error(f"a {type(model).__name__} has no decoder with `layers`")
    return decoder.layers


@checked
def record_logits(
    model: Any, path: PathLike, ids: Sequence[int] | Sequence[Sequence[int]] | None = None
) -> None:
    """Runs a transformers model, and saves its logits and hidden states as a reference for `verify`.

    It needs the packages transformers and torch.

    Args:
        model: A causal language model of transformers, which is run as it is. A folder or a Hub repo id is
            loaded in float32 first.
        path: The safetensors file to write.
        ids: One sequence of token ids, or several of equal length. The default is 64 fixed ids.
    """
    import safetensors.torch
    import torch
    import transformers

    if isinstance(model, str | os.PathLike):
        # The default attention leaves out Gemma 2's soft cap.
        model = transformers.AutoModelForCausalLM.from_pretrained(
            text_of(model), dtype=torch.float32, attn_implementation="eager"
        )
    table = model.get_input_embeddings().weight
    if ids is None:
        vocabulary = model.get_output_embeddings().weight.shape[0]
        tokens = torch.randint(vocabulary, (USUAL_TOKENS,), generator=torch.Generator().manual_seed(0))
    else:
        tokens = torch.as_tensor(ids)
    tokens = torch.atleast_2d(tokens)

    states: list[Any] = []

    # transformers' own `hidden_states` have the last norm applied to the last of them.
    def record(_: Any, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if not states:
            states.append((args[0] if args else keywords["hidden_states"]).cpu().clone())
        states.append((output[0] if isinstance(output, tuple) else output).cpu().clone())

    hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in _layers_of(model)]
    was_training = model.training
    try:
        with torch.no_grad():
            logits = model.eval()(input_ids=tokens.to(table.device), use_cache=False).logits
    finally:
        model.train(was_training)
        for hook in hooks:
            hook.remove()
    # The dtype of the logits tells verify in which precision they were computed.
    tensors = dict(input_ids=tokens, logits=logits.to(states[-1].dtype), layer_states=torch.stack(states))
    safetensors.torch.save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, text_of(path))
