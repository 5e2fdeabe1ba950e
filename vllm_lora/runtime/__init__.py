"""What torch platforms share: the worker, the model runner, the KV cache and sampling."""
