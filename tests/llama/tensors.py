"""Prints the name, offset and length of each tensor in the GGUF file that is named."""

import sys

import gguf

for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    print(tensor.name, tensor.data_offset, tensor.n_bytes)
