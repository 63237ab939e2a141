"""The conformance suite behind `aggbench check`. Ranks play trials, and the parent judges them."""
