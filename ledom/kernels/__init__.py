"""GPU kernels for training. `reference` defines each one in plain PyTorch; `fused` has the same signatures."""
