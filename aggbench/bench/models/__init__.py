"""The built-in workloads. Each factory returns a module and a function `loss(module, seed)`."""

#: Each model's factory, and a line about it.
BUILT_IN = {
    "mlp": ("mlp:mlp", "784-1024-1024-10 perceptron; batches of 32"),
    "resnet18": ("resnet:resnet18", "ResNet-18, 1,000 classes; batches of 4 images of 96 × 96"),
    "resnet50": ("resnet:resnet50", "ResNet-50, 1,000 classes; batches of 4 images of 96 × 96"),
    "gpt-small": ("gpt:gpt_small", "GPT-2's shapes, tied embeddings; batches of 128 tokens"),
}
