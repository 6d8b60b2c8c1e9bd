"""vLLM imports this package whatever the model, and conda-forge lacks the version that it needs."""
