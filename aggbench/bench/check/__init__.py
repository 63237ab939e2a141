"""The conformance suite behind `aggbench check`. Ranks run trials, and the parent judges them."""
