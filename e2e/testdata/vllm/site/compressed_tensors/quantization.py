"""The names that vLLM imports. Only a model in the compressed-tensors format would use them."""

QuantizationArgs = QuantizationStrategy = QuantizationType = object
