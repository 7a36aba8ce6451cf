"""A whole store as a folder of safetensors files, and back. Both are clients of the store."""
