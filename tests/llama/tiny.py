"""Saves a model of 30 narrow layers with random weights as the GGUF file that is named.

It computes next to nothing, so its time is that of getting from die to die. It has no vocabulary.
"""

import sys
from pathlib import Path

import gguf
import numpy as np

BLOCKS = 30
WIDTH = 64
HEADS = 2
TOKENS = 256
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def main(target: Path) -> None:
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_block_count(BLOCKS)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(TOKENS)

    random = np.random.default_rng(0)

    def add(name: str, mean: float, *shape: int) -> None:
        writer.add_tensor(f"{name}.weight", random.normal(mean, 0.125, shape).astype("<f4"))

    add("token_embd", 0, TOKENS, WIDTH)
    for block in range(BLOCKS):
        for name in ("attn_norm", "ffn_norm"):
            add(f"blk.{block}.{name}", 1, WIDTH)
        for name in MATRICES:
            add(f"blk.{block}.{name}", 0, WIDTH, WIDTH)
    add("output_norm", 1, WIDTH)
    add("output", 0, TOKENS, WIDTH)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
