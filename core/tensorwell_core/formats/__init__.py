"""The `.npy`, `.npz` and safetensors formats, read and written as streams."""
