"""PyTorch's rules as pure functions: values go in, values come out, no memory is touched."""
