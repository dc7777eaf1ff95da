"""The chips: their memories, tensors, views and DMA engines."""
