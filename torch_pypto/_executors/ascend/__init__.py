"""All that knows PyPTO or torch_npu: the `ascend`, `ascend-cann` and `sim` executors."""
