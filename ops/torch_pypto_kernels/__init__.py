"""Device kernels. Each subpackage imports its own kernel language and nothing of torch_pypto."""
