"""The language model: loading, LoRA, the tiny model, sequence packing, the reference model and devices."""
