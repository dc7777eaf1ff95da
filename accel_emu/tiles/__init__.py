"""TMA-style boxes, strided tiles and the tensor writer."""
