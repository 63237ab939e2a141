"""From a model to the tensors that a strategy sees, and back."""
