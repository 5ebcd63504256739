"""What the Ascend executors need of torch_npu, which only they import."""
